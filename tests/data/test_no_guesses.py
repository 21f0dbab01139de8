"""What the user stated outranks what a name suggests, and a doubt ends in a question."""

import json
import shutil
import unicodedata

import pytest
from support.helpers import Log, codes, command, noise_png, refusal, train, write_files

import nbtrain
from nbtrain import Job, events

A, B, C = map(noise_png, range(3))
PROMPT = "a photo of sks dog"


def job_with(files, **settings):
    write_files("photos", files)
    return Job(**{"model": "practice", "images": "photos", "prompt": PROMPT, "output": "run"} | settings)


def trained_on(job):
    return [(photo.repeats, photo.caption) for photo in nbtrain.check(job).photos]


def question(job):
    """Return the one question that the job ends in. Its message has to name the setting that answers it."""
    [finding] = refusal(nbtrain.check, job)
    assert finding.setting in finding.message
    for answer in finding.answers:
        answered = job.replace(**{finding.setting: answer})
        if finding.setting == "caption_column":  # its captions may lack the trigger, which is another question
            answered = answered.replace(add_trigger=True)
        assert nbtrain.check(answered).photos
    return finding


@pytest.mark.parametrize(
    "folders",
    [
        ("1_beach", "12_june"),
        ("3_paris", "4_rome"),
        ("10_oct", "10_nov"),
        ("5_best", "others"),
        ("img/2_may", "img/3_june"),
    ],
)
def test_numbered_folders_that_may_be_albums_are_asked_about(folders):
    job = job_with({f"{folders[0]}/a.png": A, f"{folders[1]}/b.png": B})
    [finding] = refusal(nbtrain.check, job)
    assert (finding.code, finding.setting) == ("kohya_folders_in_doubt", "kohya_folders")
    assert trained_on(job.replace(kohya_folders=False)) == [(1, PROMPT)] * 2


def test_kohyas_own_folders_give_repeats_and_captions():
    files = {"10_sks dog/a.png": A, "2_zwx cat/b.png": B, "2_zwx cat/c.png": C, "2_zwx cat/c.txt": "zwx asleep"}
    job = job_with(files, prompt=None, repeats=2)
    assert trained_on(job) == [(20, "sks dog"), (4, "zwx cat"), (4, "zwx asleep")]
    assert nbtrain.check(job).triggers == ["sks", "zwx"]
    assert trained_on(job.replace(images="photos/10_sks dog", prompt=PROMPT)) == [(20, PROMPT)]


def test_a_prompt_is_never_replaced_by_a_folders_words_nor_given_to_another_subject():
    job = job_with({"3_beach/a.png": A, "5_park/b.png": B}, kohya_folders=True)
    assert trained_on(job) == [(3, PROMPT), (5, PROMPT)]
    shutil.rmtree("photos")
    job = job_with({"10_sks dog/a.png": A, "2_zwx cat/b.png": B})
    assert codes(refusal(nbtrain.check, job)) == ["folder_names_other_subject"]


@pytest.mark.parametrize(
    ("folders", "settings"),
    [
        (("img/10_sks dog", "img/10_mia cat"), {}),
        (("img/10_sks dog", "img/10_sks cat"), {}),
        (("img/10_anna woman", "img/10_ben man"), {}),
        (("3_rex dog", "5_mia cat"), {"prompt": "rex dog", "trigger": "rex", "kohya_folders": True}),
        (("img/10_sks dog", "img/10_mia cat"), {"prompt": None, "trigger": "sks"}),
    ],
)
def test_a_folder_with_an_ordinary_name_may_be_another_subject_too(folders, settings):
    job = job_with({f"{folders[0]}/a.png": A, f"{folders[1]}/b.png": B}, **settings)
    assert set(codes(refusal(nbtrain.check, job))) == {"folder_names_other_subject"}
    captions = {caption for _, caption in trained_on(job.replace(prompt=None, trigger=None))}
    assert captions == {folder.partition("_")[2] for folder in folders}


def test_folders_of_one_subject_share_its_prompt():
    job = job_with({"img/10_sks dog/a.png": A, "img/5_sks dog asleep/b.png": B})
    assert trained_on(job) == [(10, PROMPT), (5, PROMPT)]


@pytest.mark.parametrize(
    "files",
    [
        {"512_cropped/a.png": A, "512_cropped/a.txt": "sks dog"},
        {"img/512_cropped/a.png": A, "img/512_cropped/a.txt": "sks dog"},
        {"10_images/a.png": A, "10_images/a.txt": "sks dog"},
        {"img/30_birthday/a.png": A},
    ],
)
def test_one_numbered_folder_is_no_sign_of_kohya(files):
    assert question(job_with(files)).code == "kohya_folders_in_doubt"


@pytest.mark.parametrize(
    ("files", "expected", "trigger"),
    [
        ({"img/10_sks dog/a.png": A, "reg/1_dog/b.png": B}, (10, "sks dog"), "sks"),
        ({"img/10_mia cat/a.png": A, "reg/1_cat/b.png": B}, (10, "mia cat"), None),
        ({"img/100_mia/a.png": A, "img/100_mia/a.txt": "mia asleep"}, (100, "mia asleep"), None),
        ({"10_sks_dog/a.png": A}, (10, "sks_dog"), "sks"),
        ({"img/100_CANON/a.png": A, "img/100_CANON/a.txt": "a dog"}, (1, "a dog"), None),
    ],
)
def test_a_plain_tree_needs_no_question(files, expected, trigger):
    job = job_with(files, prompt=None)
    assert (trained_on(job), nbtrain.check(job).trigger) == ([expected], trigger)


def test_a_trigger_reaches_every_photo_without_a_caption_and_add_trigger_every_caption():
    files = {"2_beach/a.png": A, "3_park/b.png": B, "3_park/b.txt": "{zwx|a dog} asleep"}
    job = job_with(files, prompt=None, trigger="zwx", kohya_folders=True, add_trigger=True)
    captions = [caption for photo in nbtrain.check(job).photos for caption in photo.captions]
    assert captions == ["zwx, beach", "zwx, zwx asleep", "zwx, a dog asleep"]
    assert trained_on(job.replace(kohya_folders=False, add_trigger=False))[0] == (1, "zwx")


@pytest.mark.parametrize(
    ("prompt", "class_prompt", "trigger"),
    [
        ("a photo of my sks dog", None, "sks"),
        ("a cute fluffy ohwx dog", "a dog", "ohwx"),
        ("a photo of Bruno the dog", "a photo of a dog", "Bruno"),
        ("in the style of p3rson", None, "p3rson"),
        ("a photo of <my-cat> on grass", None, "<my-cat>"),
        ("a [V] dog", None, "[V]"),
        ("a photo of O'Malley's dog", "a dog", "O'Malley"),
    ],
)
def test_a_trigger_that_the_prompts_leave_no_doubt_about(prompt, class_prompt, trigger):
    assert nbtrain.check(job_with({"a.png": A}, prompt=prompt, class_prompt=class_prompt)).trigger == trigger


@pytest.mark.parametrize("class_prompt", [None, "a photo of a dog"])
def test_any_other_trigger_is_asked_for(class_prompt):
    job = job_with({"a.png": A}, prompt="a photo of my fluffy Bruno", class_prompt=class_prompt)
    assert question(job).answers == ("fluffy", "Bruno", "off")
    assert nbtrain.check(job.replace(trigger="Bruno")).trigger == "Bruno"
    assert nbtrain.check(job.replace(trigger="off")).trigger is None


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("rpg portrait of Bruno", ("rpg", "Bruno")),
        ("bmw coupe", ("bmw", "coupe")),
        ("y2k outfit", ("y2k", "outfit")),
        ("John's dog", ("John", "dog")),
    ],
)
def test_an_abbreviation_is_not_taken_for_a_made_up_word(prompt, words):
    assert question(job_with({"a.png": A}, prompt=prompt)).answers == (*words, "off")


@pytest.mark.parametrize(("typed", "trigger"), [("none", None), ("False", None), (False, None), ("auto", "sks")])
def test_a_word_for_a_switch_is_no_trigger(typed, trigger):
    for job in (job_with({"a.png": A}, trigger=typed), job_with({}, images=None, concepts=[{"images": "photos"}])):
        report = nbtrain.check(job.replace(trigger=typed))
        assert (report.trigger, report.photos[0].caption) == (trigger, PROMPT)


@pytest.mark.parametrize(
    ("folder", "triggers"),
    [("10_images", []), ("img/5_Linden birthday", []), ("img/5_dnd night", []), ("img/5_p3rson man", ["p3rson"])],
)
def test_only_a_made_up_word_of_a_folder_is_a_trigger(folder, triggers):
    files = {f"{folder}/a.png": A, f"{folder}/a.txt": "images of p3rson at Linden, playing dnd"}
    assert nbtrain.check(job_with(files, prompt=None, kohya_folders=True)).triggers == triggers


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file_name,licence\na.png,CC BY 4.0"},
        {"metadata.jsonl": json.dumps({"file_name": "a.png", "author": "Ann Lee"})},
        {"metadata.csv": "file_name,text,caption\na.png,one,two"},
        {"metadata.csv": "file_name,tags\na.png,holiday"},
        {"credits.json": json.dumps({"a.png": "Ann Lee"})},
        {"a.json": json.dumps({"description": "Uploaded from my phone"})},
        {"licences/a.txt": "CC BY 4.0"},
        {"licenses.csv": "file_name,text\na.png,CC BY 4.0"},
        {"ocr.json": json.dumps({"a.png": {"text": "NO PARKING"}})},
    ],
)
def test_words_that_may_not_be_captions_are_asked_about(files):
    job = job_with({"pictures/a.png" if "licences/a.txt" in files else "a.png": A} | files)
    assert question(job).code == "caption_column_in_doubt"
    assert trained_on(job.replace(caption_column="off")) == [(1, PROMPT)]


@pytest.mark.parametrize("table", ["metadata.csv", "mine.csv"])
@pytest.mark.parametrize(
    "rows", ["a.png,sks dog, on grass", "a.png,sks dog, on grass,flickr", "a.png,sks,grass\nb.png,sks"]
)
def test_a_caption_that_may_have_spilt_into_the_next_column_stops_the_job(table, rows):
    job = job_with({"a.png": A, "b.png": B, table: f"file_name,text,source\n{rows}"})
    assert codes(refusal(nbtrain.check, job)) == ["unreadable_table"]


@pytest.mark.parametrize(
    "table",
    [
        'file_name,text,source\na.png,"sks dog, on grass", flickr\nb.png,sks dog',
        'file_name,text,source\na.png,"sks dog, on grass",\nb.png,sks dog,flickr',
        'file_name, text, source\na.png, "sks dog, on grass", me\nb.png, sks dog, flickr',
    ],
)
def test_a_column_after_the_captions_is_no_spill(table):
    job = job_with({"a.png": A, "b.png": B, "metadata.csv": table})
    assert trained_on(job) == [(1, "sks dog, on grass"), (1, "sks dog")]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": '{"file_name": "a.png", "text": NaN}\n{"file_name": "b.png", "text": ["sks", NaN]}'},
        {"metadata.csv": "file_name,text\na.png,nan\nb.png,sks"},
        {"a.json": '{"caption": NaN}', "b.txt": "sks"},
    ],
)
def test_an_empty_cell_is_no_caption(files):
    assert trained_on(job_with({"a.png": A, "b.png": B} | files)) == [(1, PROMPT), (1, "sks")]


@pytest.mark.parametrize("settings", [{}, {"caption_column": "text"}])
def test_another_tables_text_never_fills_the_gaps_in_the_captions(settings):
    tables = {"metadata.csv": "file_name,text\na.png,sks dog", "licenses.csv": "file_name,text\na.png,CC0\nb.png,CC0"}
    assert trained_on(job_with({"a.png": A, "b.png": B} | tables, **settings)) == [(1, "sks dog"), (1, PROMPT)]


@pytest.mark.parametrize(
    ("files", "settings", "code", "setting"),
    [
        ({}, {"caption_column": "text"}, "unknown_name", "caption_column"),
        ({"a.txt": "sks"}, {"image_column": "file"}, "unknown_name", "image_column"),
        ({"labels.csv": "id,text\na.png,sks"}, {"caption_column": "text"}, "unreadable_table", "image_column"),
        ({"labels.csv": "file,text\n7.png,sks"}, {"caption_column": "text"}, "unknown_name", "caption_column"),
        ({"labels.csv": "pic,text\na.png,sks"}, {"image_column": "pci"}, "unreadable_table", "image_column"),
    ],
)
def test_a_stated_column_is_never_ignored(files, settings, code, setting):
    [finding] = refusal(nbtrain.check, job_with({"a.png": A} | files, **settings))
    assert (finding.code, finding.setting) == (code, setting)


def test_one_concept_with_the_stated_columns_is_enough():
    files = {"dog/a.png": A, "dog/labels.csv": "pic,says\na.png,sks dog", "cat/b.png": B}
    cat = {"images": "photos/cat", "prompt": "zwx cat"}
    job = job_with(files, images="photos/dog", concepts=[cat], image_column="pic", caption_column="says")
    assert trained_on(job) == [(1, "sks dog"), (1, "zwx cat")]


@pytest.mark.parametrize("row", ["images/a.png", "a.png"])
def test_a_table_just_outside_the_photos_folder_is_asked_about(row):
    job = job_with({"images/a.png": A, "metadata.csv": f"file_name,text\n{row},sks dog"}, images="photos/images")
    assert question(job).code == "table_outside"
    assert trained_on(job.replace(images="photos")) == [(1, "sks dog")]


def test_so_is_one_with_a_stray_comma():
    table = '{"file_name": "a.png", "text": "sks dog",}'
    assert (
        question(job_with({"images/a.png": A, "metadata.jsonl": table}, images="photos/images")).code == "table_outside"
    )


def test_but_not_one_about_other_photos():
    files = {"images/a.png": A, "a.png": B, "metadata.csv": "file_name,text\na.png,sks dog\nmore/a.png,sks"}
    assert trained_on(job_with(files, images="photos/images")) == [(1, PROMPT)]


def test_lines_that_may_be_one_caption_or_two_are_asked_about():
    job = job_with({"a.png": A, "a.txt": "a sks dog lies on a green lawn\nsoft evening light from the left side"})
    assert question(job).code == "caption_lines_in_doubt"
    counts = [len(nbtrain.check(job.replace(caption_lines=way)).photos[0].captions) for way in ("join", "separate")]
    assert counts == [1, 2]


def test_before_and_after_folders_do_not_make_pairs_or_a_full_fine_tune(inline):
    job = job_with({"before haircut/1.png": A, "after haircut/1.png": B}, steps=1, preview_every=0)
    assert question(job).code == "pairs_in_doubt"
    assert codes(refusal(train, job)) == ["pairs_in_doubt"]
    assert nbtrain.plan(job, "T4").job.method == "lora"
    run = train(job, sources="off")
    assert (run.job.method, len(run.record.photos)) == ("lora", 2)


@pytest.mark.parametrize(
    ("settings", "nearest"),
    [
        ({"excluded": ["beach.jpg"]}, "trip/beach.png"),
        ({"excluded": ["trip/baech.png"]}, "trip/beach.png"),
        ({"excluded": ["trip"]}, "trip/beach.png"),
        ({"excluded": ["./Trip/"]}, "trip/beach.png"),
        ({"captions": {"SOFA.png": "sks dog"}}, "sofa.png"),
    ],
)
def test_a_name_that_matches_nothing_stops_the_job_with_the_nearest(settings, nearest):
    with pytest.raises(nbtrain.UserError) as caught:
        nbtrain.check(job_with({"trip/beach.png": A, "sofa.png": B, "strip.png": C}, **settings))
    [finding] = caught.value.findings
    assert "?." not in str(caught.value)
    assert (finding.code, finding.setting) == ("unknown_name", *settings)
    assert f'"{nearest}"' in finding.message


def test_so_does_a_split():
    [finding] = refusal(nbtrain.check, job_with({"train/a.png": A, "test/b.png": B}, split="tset"))
    assert (finding.code, finding.setting, '"test"' in finding.message) == ("unknown_name", "split", True)


@pytest.mark.parametrize("settings", [{"split": "train"}, {}])
def test_train_is_no_exception(settings):
    job = job_with({"training/a.png": A, "test/b.png": B}, **settings)
    [finding] = refusal(nbtrain.check, job)
    assert (finding.code, finding.setting, '"training"' in finding.message) == ("unknown_name", "split", True)
    assert [photo.file for photo in nbtrain.check(job.replace(split="training")).photos] == ["training/a.png"]


@pytest.mark.parametrize(
    ("files", "count"), [(("train/a.png", "testing/b.png", "val_set/c.png"), 1), (("a.png", "park/b.png", "c.png"), 3)]
)
def test_the_train_split_is_its_folder_or_else_photos_without_splits(files, count):
    job = job_with(dict(zip(files, (A, B, C), strict=True)), split="train")
    assert len(trained_on(job)) == count


@pytest.mark.parametrize("folder", ["class", "class_photos", "class-imgs", "class_dog", "reg_dog", "more/DogClass"])
def test_a_folder_that_may_hold_class_images_is_asked_about(folder):
    job = job_with({"mine/a.png": A, f"{folder}/b.png": B}, class_prompt="a photo of dog")
    finding = question(job)
    assert (finding.code, finding.file) == ("class_folder_in_doubt", folder)
    report = nbtrain.check(job.replace(class_images=finding.answers[0]))
    assert [photo.file for photo in report.photos] == ["mine/a.png"]
    assert [photo.file for photo in report.own_class_images["a photo of dog"]] == ["b.png"]


def test_without_a_class_prompt_only_an_instance_folder_raises_that_doubt():
    job = job_with({"home/a.png": A, "class/b.png": B})
    assert len(trained_on(job)) == 2
    shutil.move("photos/home", "photos/instance")
    assert question(job).code == "class_folder_in_doubt"


@pytest.mark.parametrize(
    ("folder", "settings"), [("all", {}), ("all", {"prompt": None, "trigger": "sks"}), ("1_sks dog", {"prompt": None})]
)
def test_a_trigger_that_is_in_no_caption_stops_the_job(folder, settings):
    job = job_with({f"{folder}/a.png": A, f"{folder}/a.txt": "a dog asleep"}, **settings)
    finding = question(job)
    assert (finding.code, finding.setting) == ("trigger_in_no_caption", "add_trigger")
    assert trained_on(job.replace(add_trigger=True)) == [(1, "sks, a dog asleep")]
    assert trained_on(job.replace(trigger="off")) == [(1, "a dog asleep")]


def test_a_run_that_is_under_way_is_not_asked(inline):
    job = job_with({"a.png": A, "a.txt": "a dog asleep"}, preview_every=0)
    train(job, steps=1, trigger="off")
    assert train(job, steps=2).resumed_from == 1


def test_a_name_is_found_as_it_is_typed_whatever_form_the_disk_has():
    job = job_with({unicodedata.normalize("NFD", "café.png"): A, "b.png": B}, excluded=["café.png"])
    assert [photo.file for photo in nbtrain.check(job).photos] == ["b.png"]


def test_every_picture_that_is_left_out_has_a_line():
    left_out = ["b.png", ".hidden.png", "test/c.png", "model/sample/d.png", "reg/e.png", "run/f.png"]
    job = job_with(dict.fromkeys(left_out, B) | {"train/a.png": A}, excluded=["b.png"], output="photos/run")
    report = nbtrain.check(job)
    assert [photo.file for photo in report.photos] == ["train/a.png"]
    assert {finding.file for finding in report.findings} == set(left_out)


def test_nbtrains_own_pictures_are_never_photos(inline, capsys):
    job = job_with({"a.png": A}, steps=1, preview_every=1, sample_steps=2)
    job.save("job.toml")
    command(capsys, "check", "job.toml", "--save", "photos/seen")
    run = train(job)
    [sample] = run.sample(PROMPT, 1, on_event=Log())
    sheets = [run.compare(on_event=Log()), nbtrain.compare([run], count=1, score=False, on_event=Log())]
    for number, picture in enumerate([sample, *sheets, nbtrain.check(job).sheet()]):
        picture.save(f"photos/saved-{number}.png")
        picture.save(f"photos/saved-{number}.jpg")
    for folder in ("samples", "previews"):
        shutil.copytree(run.path / folder, f"photos/my {folder[0]}")
    report = nbtrain.check(job.replace(output="second"))
    assert [photo.file for photo in report.photos] == ["a.png"]
    assert codes(report.findings).count("made_by_nbtrain") >= 12


def test_kohyas_marks_never_reach_the_model():
    job = job_with({"a.png": A, "a.txt": "sks, dog ||| {red|blue} collar;;;leash, {{x}} ||| photo"})
    assert nbtrain.check(job).photos[0].captions == (
        "sks, dog, red collar, leash, {x}, photo",
        "sks, dog, blue collar, leash, {x}, photo",
    )


def test_train_shows_the_trigger_the_count_and_captions_before_its_first_step(inline):
    job = job_with({"a.png": A, "a.txt": "asleep", "b.png": B}, add_trigger=True, steps=1, preview_every=0)
    train(job, log := Log())
    before = log[: log.index(log.of(events.Step)[0])]
    [summary] = [event.text for event in before if isinstance(event, events.Notice) and "2 photos" in event.text]
    assert all(words in summary for words in ('"sks"', "sks, asleep", PROMPT))
