"""Uploads, the pages of photos, and attempts."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.drive import contents
from support.helpers import Log, noise_png, refused, write_files
from support.uploading import upload, zipped

import nbtrain
from nbtrain.data.images import decode
from nbtrain.projects.pages import Pages
from nbtrain.projects.project import Project
from nbtrain.projects.upload_batch import Batch

PHOTOS = Path("my corgi/photos")


def caption_of(project, seed):
    [caption] = [
        one.caption
        for one in nbtrain.check(project.job()).photos
        if (PHOTOS / one.file).read_bytes() == noise_png(seed)
    ]
    return caption


@pytest.mark.parametrize(
    "batches",
    [
        [{"a.png": noise_png(7), "a.txt": "sks new"}],
        [{"b.jpg": noise_png(7), "b.txt": "sks new"}],
        [{"A.PNG": noise_png(7), "A.PNG.txt": "sks new"}],
        [{"a.png": noise_png(7)}, {"a-2.txt": "sks new"}],
        [{"s.zip": zipped({"1.png": noise_png(7), "1.txt": "sks first"})}, {"1.txt": "sks new"}],
        [{"c.txt": "sks new"}, {"c.png": noise_png(7)}],
        [{"c.png": noise_png(7), "c.txt": "sks first"}, {"c.txt": "sks new"}],
        [{"s.zip": zipped({"1.png": noise_png(7), "1.txt": text})} for text in ("sks first", "sks new")],
        [{"c.png": noise_png(7)}, *({"metadata.csv": f"file_name,text\nc.png,sks {text}"} for text in ("a", "new"))],
        [{"a.png": noise_png(7), "metadata.csv": "file_name,text\na.png,sks new"}],
        [{"s.zip": zipped({"1.png": noise_png(6)})}, {"s.zip": zipped({"1.png": noise_png(7), "1.txt": "sks new"})}],
    ],
)
def test_an_uploaded_caption_stays_with_its_picture_and_nothing_is_replaced(project, batches):
    before = contents(PHOTOS)
    for files in batches:
        upload(project, files)
    assert [caption_of(project, seed) for seed in (1, 2, 7)] == ["a photo of sks dog", "sks dog, asleep", "sks new"]
    assert before.items() <= contents(PHOTOS).items()


def test_a_new_picture_does_not_inherit_what_was_said_of_an_old_one(project):
    upload(project, {"c.png": noise_png(3), "c.txt": "sks old"})
    project.edit_captions({"a.png": "sks edited"})
    project.exclude("b.png")
    (PHOTOS / "b.png").rename(PHOTOS / "b.jpg")
    (PHOTOS / "c.png").unlink()
    (PHOTOS / "a.png").rename(PHOTOS / "renamed.png")
    upload(project, {"a.png": noise_png(7), "c.png": noise_png(8)})
    assert [caption_of(project, seed) for seed in (1, 7, 8)] == ["sks edited", *["a photo of sks dog"] * 2]
    assert project.job().excluded == ("b.jpg",)


def test_an_edit_outlasts_saving_the_picture_again_and_gives_way_to_a_newer_caption_file(project):
    project.edit_captions({"a.png": "sks first", "b.png": "sks second"})
    write_files(PHOTOS, {"a.png": noise_png(1) + b"\0", "b.txt": "sks, newer"})
    project.look()
    first, second = Pages(project).view()["tiles"]
    assert (first["caption"], second["caption"], "sks second" in second["warnings"][-1]) == (
        "sks first",
        "sks, newer",
        True,
    )


def test_files_of_one_name_in_two_concepts_are_told_apart(project):
    write_files("my corgi/cats", {"a.png": noise_png(5), "b.png": noise_png(6)})
    project.update(concepts=[{"images": "./cats", "prompt": "zwx cat"}], excluded="2:b.png")
    project.look()
    project.edit_captions({Pages(project).view()["tiles"][0]["file"]: "sks, edited"})
    assert [photo.caption for photo in nbtrain.check(project.job()).photos] == [
        "sks, edited",
        "sks dog, asleep",
        "zwx cat",
    ]
    project.update(steps="many")
    assert len(Pages(project).view()["tiles"]) == 3


def test_a_broken_upload_says_so_and_adds_nothing(project):
    before, batch = contents(PHOTOS), Batch([("c.png", 9)])
    batch.add(0, b"123")
    for attempt, code in ((lambda: batch.add(6, b"789"), "upload_piece_lost"), (batch.files, "upload_incomplete")):
        with refused(code):
            attempt()
    with refused("damaged_zip") as caught:
        upload(project, {"c.png": noise_png(3), "s.zip": b"PK cut off"})
    assert str(caught.value).startswith("s.zip ")
    assert contents(PHOTOS) == before


def test_an_upload_leaves_a_typed_folder_in_use_and_stays_inside_the_project(project):
    mine = write_files("mine", {"m.png": noise_png(5)}).absolute()
    project.update(images=mine)
    assert "still uses the photos that you named" in upload(project, {"../../c.png": noise_png(3)})
    assert (project.job().images, list(contents(mine)), (PHOTOS / "c.png").exists()) == (str(mine), ["m.png"], True)


def test_a_fault_shows_on_its_own_tile_and_removing_it_deletes_nothing(project):
    write_files(PHOTOS, {"c.png": b"\x89PNG cut off", "d.png": noise_png(1)})
    project.look()
    pages = Pages(project)
    assert [(bool(tile["picture"]), bool(tile["errors"])) for tile in pages.view()["tiles"]].count((True, False)) == 3
    assert "c.png" in project.problems()["images"]
    pages.remove("c.png")
    assert (project.problems(), (PHOTOS / "c.png").exists(), pages.view()["can_undo"]) == ({}, True, True)
    assert project.resolved.data.photos == nbtrain.check("my corgi/job.toml").photos
    pages.undo()
    assert "c.png" in project.problems()["images"]
    (PHOTOS / "c.png").unlink()
    project.look()
    pages.show()
    assert [tile["file"] for tile in pages.view()["tiles"]] == ["a.png", "b.png", "d.png"]
    assert any("a.png" in warning for warning in pages.view()["tiles"][2]["warnings"])


def test_pages_search_and_replace_decode_nothing_again(project, monkeypatch):
    def files():
        return [tile["file"] for tile in pages.view()["tiles"]]

    write_files(PHOTOS, {f"p{index:02}.png": noise_png(10 + index) for index in range(12)})
    write_files(PHOTOS, {f"{file.stem}.txt": "sks dog" for file in PHOTOS.glob("[ap]*.png")})
    project.look()
    monkeypatch.setattr(decode, "decode", None)
    pages = Pages(project)
    pages.show(number=9)
    assert (files(), pages.view()["number"]) == (["p10.png", "p11.png"], 2)
    pages.show(search="ASLEEP")
    assert files() == ["b.png"]
    pages.edit("p03.png", "a dog")
    pages.show(search="", filter="warnings")
    assert files() == ["p03.png"]
    pages.edit("p03.png", "sks dog again")
    assert files() == ["p03.png"]
    pages.show(filter="all")
    pages.replace("dog", "cat")
    assert (pages.message, project.job().captions["b.png"]) == ("Changed 14 captions.", "sks cat, asleep")
    pages.undo()
    assert project.job().captions == {"p03.png": "sks dog again"}


def test_train_continues_an_attempt_or_starts_the_next_as_the_project_said(project, inline):
    def train(expected):
        project.look()
        assert expected in project.outlook().text
        return nbtrain.train(project.begin(), Log())

    project.update(steps=1, class_prompt="none", preview_every=0, rank=1)
    first = train("starts attempt 1")
    project.edit_captions({"a.png": "sks dog, awake"})
    second = train("starts attempt 2. Attempt 1 is kept, and cannot go on with these changes: a.png: its caption")
    assert (first.weights.name, second.weights.name) == ("my-corgi-1.safetensors", "my-corgi-attempt2-1.safetensors")
    assert train("Attempt 2 has finished").path == second.path
    project.edit_captions({"a.png": ""})
    project.update(steps=2)
    assert train("continues attempt 1 from step 1").resumed_from == 1
    assert [run.path.name for run in second.attempts] == ["run", "run-2"]
    for change, reason in (({"learning_rate": 0.5}, "no steps left"), ({"resolution": 32}, "resolution: 64 -> 32")):
        project.update(**change)
        assert (project.job().output[-5:], reason in project.outlook().text) == ("run-3", True)


def test_on_a_fresh_machine_the_attempts_copy_stands_in_for_a_folder_that_is_gone(inline):
    def reopened(**settings):
        project = Project("drive/corgi")
        project.update(**settings)
        project.look()
        return project

    local = write_files("local/dog", {"a.png": noise_png(1), "b.png": noise_png(2), "b.txt": "sks dog, asleep"})
    brief = {"model": "practice", "steps": 1, "preview_every": 0, "rank": 1, "mirror": True}
    nbtrain.train(reopened(images=local.absolute(), **brief).begin(), Log())
    shutil.rmtree("local")

    for step in (1, 2):
        if step == 2:  # as a cell with mkdir leaves it
            local.mkdir(parents=True)
        project = reopened(steps=step + 1)
        assert (project.problems(), "own copy" in Pages(project).view()["others"][0]) == ({}, True)
        assert nbtrain.train(project.begin(), Log()).resumed_from == step
    project.edit_captions({"a.png": "sks dog, awake"})
    assert [photo.caption for photo in nbtrain.check(project.valid_job).photos] == ["sks dog, awake", "sks dog, asleep"]
    assert nbtrain.train(project.begin(), Log()).path.name == "run-2"
    assert (reopened().problems(), reopened().settings.job.images) == ({}, str(local.absolute()))

    assert "masks is" in reopened(masks=Path("local/msks").absolute()).problems()["images"]
    assert "does not exist" in reopened(masks=None, images=Path("local/cat").absolute()).problems()["images"]
    namesake = reopened(images=Path("elsewhere/dog").absolute(), rank=2)
    assert (namesake.problems().keys(), namesake.items) == ({"images"}, [])
    for copy in Path("drive").rglob("b.png"):
        copy.write_bytes(b"cut")
    assert "damaged or has not all arrived" in reopened(images=local.absolute()).problems()["images"]


def test_pairs_are_uploaded_side_by_side_and_the_form_settles_their_method():
    project = Project("edits")
    project.settings.take_arguments({"model": "practice", "kind": "edit"})
    upload(project, {"before.zip": zipped({f"{index}.png": noise_png(index) for index in range(5)})})
    assert "no pairs" in project.problems()["images"]
    upload(project, {"after.zip": zipped({f"{index}.png": noise_png(10 + index) for index in range(6)})})
    assert "after/5.png: has no source" in project.problems()["images"]
    pages = Pages(project)
    pages.remove("after/5.png")
    pages.edit("after/0.png", "make it blue")
    view = pages.view()
    assert (project.problems(), view["heading"].split(",")[0], list(view["offers"])) == ({}, "5 pairs", ["audit"])
    assert [tile["note"] for tile in view["tiles"]].count("Held out, for previews and scores") == 1
    assert project.resolved.job.method == "full"
    assert nbtrain.check(project.job()).photos == project.resolved.data.photos

    project.update(method="lora")
    project.look()
    assert "a LoRA cannot hold" in project.problems()["method"]
    project.update(model="flux2-klein", sources="before")
    project.answer("kind", "restore")
    assert (project.job().sources, project.job().degrade, project.problems()) == (None, 4, {})


def test_each_kind_keeps_what_was_typed_for_it(project):
    typed = {"subject": {"prompt": "my sks dog"}, "edit": {"sources": "day", "prompt": "make it night"}}
    typed["restore"], usual = {"degrade": 2, "preview_prompts": ["sharpen"]}, {"model": "practice"}
    for kind, settings in typed.items():
        project.answer("kind", kind)
        assert project.settings.draft.settings == usual
        project.update(**settings)
    for kind in ("edit", "style", "subject", "restore", "subject", "style", "edit"):
        Project(project.folder).answer("kind", kind)
        assert project.settings.draft.settings == usual | typed.get(kind, typed["subject"])


def test_a_cell_that_gains_its_kind_keeps_its_instruction(project):
    for arguments in ({"prompt": "make it night"}, {"prompt": "make it night", "kind": "edit"}):
        project.settings.take_arguments(arguments)
    assert project.settings.draft.settings["prompt"] == "make it night"


def test_a_new_seed_scans_the_photos_again_only_if_it_makes_their_sources(project):
    for settings, rescans in (({}, False), ({"degrade": 2, "class_prompt": "none"}, True)):
        project.update(seed=1, **settings)
        project.look()
        before = project.resolved.data.reader
        project.update(seed=2)
        project.look()
        assert (project.resolved.data.reader is not before) == rescans


def test_what_an_upload_leaves_out_is_named_and_names_that_differ_stay_apart(project):
    odd = {"c?.png": noise_png(3), "c?.txt": "sks three", "c*.png": noise_png(4), "c*.txt": "sks four"}
    archive = zipped(odd | {".d.png": noise_png(5), "__MACOSX/._c.png": b"litter"})
    said = upload(project, {"s.zip": archive, "./dropped/.e.png": b"", ".f.png": noise_png(6)})
    assert ("s.zip/.d.png" in said, "dropped/.e.png" in said, "MACOSX" in said) == (True, True, False)
    assert [caption_of(project, seed) for seed in (3, 4, 6)] == ["sks three", "sks four", "a photo of sks dog"]


def test_a_picture_that_takes_a_removed_ones_name_is_pointed_out(project):
    project.exclude("a.png")
    write_files(PHOTOS, {"a.png": noise_png(7)})
    project.look()
    assert [tile["file"] for tile in Pages(project, filter="warnings").view()["tiles"]] == ["a.png"]
    assert project.settings.draft.readmitted == ["a.png"]
    project.exclude("a.png")
    assert (project.job().excluded, project.settings.draft.readmitted) == (("a.png",), [])


def test_a_file_name_that_is_not_utf8_is_shown_edited_and_removed(project):
    for name, seed in ((b"caf\xe9.png", 3), (b"caf\xe8.png", 4)):
        (PHOTOS / os.fsdecode(name)).write_bytes(noise_png(seed))
    said = upload(project, {os.fsdecode(b"th\xe9.pn\xe9"): noise_png(5), "c.png": noise_png(6)})
    pages = Pages(project)
    pages.edit("caf%E9.png", "sks dog, in a cafe")
    pages.remove("caf%E8.png")
    json.dumps([said, pages.view()], ensure_ascii=False).encode()
    captions = {photo.file: photo.caption for photo in nbtrain.check("my corgi/job.toml").photos}
    assert (len(captions), captions["caf%E9.png"], "caf%E8.png" in captions) == (5, "sks dog, in a cafe", False)


def test_a_setting_that_a_full_fine_tune_ignores_is_shown_as_unused_and_starts_no_attempt(project, inline):
    project.update(method="full", steps=1, class_prompt="none", preview_every=0)
    nbtrain.train(project.begin(), Log())
    project.update(rank=32, dora=True, recipe="fast")
    assert Path(project.job().output).name == "run"
    assert project.unused_settings().keys() == {"rank", "dora", "recipe"}
    project.update(steps=2)
    assert nbtrain.train(project.begin(), Log()).resumed_from == 1


def test_a_look_at_another_folder_leaves_no_warning_and_keeps_a_removal(project):
    project.exclude("b.png")
    other = write_files("other", {"a.png": (PHOTOS / "b.png").read_bytes()}).absolute()
    for images in (other, None):
        project.update(images=images)
        project.look()
    assert (project.job().excluded, project.settings.draft.readmitted) == (("b.png",), [])


def test_a_renamed_picture_that_is_uploaded_again_is_not_called_stored(project):
    first, second = (upload(project, {"a.png": noise_png(7)}) for _ in range(2))
    assert ("a-2.png" in first, "a-2.png" in second, "Stored" in second) == (True, True, False)
