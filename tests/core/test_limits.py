"""Input past a limit is refused quickly, and ordinary mistakes get a sentence."""

import json
import shutil
import struct
import zipfile
from pathlib import Path

import pytest
from nbtrain_widgets import JobForm
from support.helpers import Log, noise_png, python, refused, train, write_files

import nbtrain
from nbtrain import Job, Run, UserError
from nbtrain.data import tokens
from nbtrain.models.header import read_header


@pytest.mark.parametrize(
    ("settings", "setting"),
    [
        ({"repeats": 10**10}, "repeats"),
        ({"concepts": [{"images": "more", "repeats": 10**400}]}, "repeats"),
        ({"batch_size": 300, "gradient_accumulation": 300}, "batch_size"),
        ({"micro_batch": 10**400}, "micro_batch"),
        ({"class_prompt": "a ball", "num_class_images": 10**9}, "num_class_images"),
        ({"steps": 10**400}, "steps"),
        ({"preview_prompts": "a " * 10**5}, "prompt"),
    ],
)
def test_a_setting_past_its_limit_is_refused_before_any_work(job, settings, setting):
    for function in (nbtrain.plan, nbtrain.check, train):
        with pytest.raises(UserError) as caught:
            function(job.replace(**settings))
        assert [(finding.code, finding.setting) for finding in caught.value.findings] == [("over_the_limit", setting)]
    assert not Path(job.output).exists()


def test_repeats_count_over_all_photos(job):
    assert len(nbtrain.check(job.replace(repeats=100_000)).photos) == 6
    with refused("invalid_setting", "5,000,000", setting="repeats"):
        nbtrain.check(job.replace(repeats=1_000_000))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"grass.txt": "a ball " * 200_000}, r"grass\.txt: is over the limit of 1 MiB"),
        ({"grass.txt": "a ball " * 20_000}, r"grass\.png: its caption is over the limit of 100,000"),
        ({"metadata.jsonl": json.dumps({"file_name": "grass.png", "text": "a " * 10**6})}, "its caption is over"),
        ({"metadata.csv": "a " * 100_000}, "no header with a file_name column"),
        ({"metadata.json": '{"file_name": ' + "[" * 100_000}, "too long or too deep"),
        ({"metadata.json": '{"file_name": ' + "1" * 10_000 + "}"}, "too long or too deep"),
    ],
    ids=range(6),
)
def test_an_outsized_caption_or_table_is_named_and_never_tokenised(job, monkeypatch, files, words):
    monkeypatch.delattr(tokens, "tokenizer_of")
    write_files(job.images, files)
    with pytest.raises(UserError, match=words):
        nbtrain.check(job)


def test_no_input_makes_a_reader_backtrack_without_end():
    # Each of these is linear now, and would take minutes or years otherwise. The time-out only ends a hang.
    code = r"""
import contextlib, pathlib, nbtrain
from nbtrain.data.captions.tables import TableError, read_table
assert read_table("#" * 400 + "\nfile_name,text\na.png,b", None).records == [("a.png", {"text": "b"})]
many = 500_000
for text in ("// " * many, '{"a": "' + '\\"' * many, "[" + ", " * many + "x", "file_name,text\n" + "a" + "," * many):
    with contextlib.suppress(TableError):
        read_table(text, None)
for text in ("a = b" + " " * many + "c", "a" * many, "a = “b" + "” " * many + "c", "a = [\n" + "1,\n" * 50_000):
    pathlib.Path("job.toml").write_text(text, encoding="utf-8")
    with contextlib.suppress(nbtrain.UserError):
        nbtrain.Job.load("job.toml")
from nbtrain.data.captions.caption_lines import from_cell
for text in ("a\n" * many, "on b\n" * many, "(" * many, "in the " * many):
    from_cell(text, "sks"), nbtrain.data.tokens._UI_SYNTAX.search(text[:100_000])
print("done")
"""
    assert python(code, timeout=120) == "done\n"


def test_half_an_emoji_is_dropped_from_a_caption(job):
    write_files(job.images, {"metadata.jsonl": r'{"file_name": "grass.png", "text": "sks \ud83d ball \ud83d\udc15"}'})
    assert "sks ball 🐕" in [photo.caption for photo in nbtrain.check(job).photos]


@pytest.mark.parametrize("method", [zipfile.ZIP_LZMA, zipfile.ZIP_BZIP2, zipfile.ZIP_DEFLATED])
def test_a_damaged_zip_names_its_member(job, method):
    with zipfile.ZipFile("a.zip", "w", method) as archive:
        archive.writestr("a.png", noise_png())
    data = Path("a.zip").read_bytes()
    Path("a.zip").write_bytes(data[:60] + b"\xff" * 30 + data[90:])
    with pytest.raises(UserError, match=r"a\.png: cannot be read"):
        nbtrain.check(job.replace(images="a.zip"))


@pytest.mark.parametrize("output", ["a" * 300, "new/" + "犬" * 100 + "/run"], ids=["here", "below"])
def test_an_output_name_that_the_disk_cannot_hold_is_refused_first(job, output):
    with refused("path_too_long"):
        train(job, log := Log(), output=output)
    assert log == []


def test_the_longest_output_name_still_gets_its_export(job, inline):
    run = train(job, output="犬" * 85, steps=1, dora=True)
    assert run.weights.name.endswith("犬-1.safetensors")
    assert Run(run.path).weights.with_suffix(".diffusers.safetensors").is_file()


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record["job"].pop("model"),
        lambda record: record["job"].update(rank="many"),
        lambda record: record["base"].update(family="other"),
        lambda record: record["exports"].update({"1": "../../elsewhere"}),
        lambda record: record.update(format=None),
    ],
)
def test_a_record_that_was_edited_is_called_damaged(job, inline, damage):
    file = train(job, steps=1).path / "run.json"
    shutil.rmtree("run/checkpoints")  # they hold copies of it
    damage(record := json.loads(file.read_text()))
    file.write_text(json.dumps(record))
    for attempt in (lambda: Run("run"), lambda: train(job)):
        with refused("damaged_record", "run.json"):
            attempt()


def test_a_size_can_be_typed_as_on_the_command_line(job, inline):
    run = train(job, steps=1)
    sizes = [run.sample("a ball", 1, size=size, on_event=Log())[0].size for size in ("48x32", "32", [32, 48])]
    assert sizes == [(48, 32), (32, 32), (32, 48)]
    for wrong in ({"size": "large"}, {"size": (8, 8, 8)}, {"size": 32.5}, {"prompt": None}):
        with pytest.raises(UserError, match=r"size|width|prompt"):
            run.sample(**{"prompt": "a ball"} | wrong)


@pytest.mark.parametrize("text", ['{"format": 1, "settings": null}', '{"name": 3}', "[]", "{"])
def test_a_form_file_that_was_edited_is_called_damaged(text):
    with refused("damaged_form_file", "form.json"):
        JobForm(write_files("project", {"form.json": text}))


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [10**6, 10**6], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [-1], "data_offsets": [4, 0]},
        {"dtype": "F32", "shape": [1], "data_offsets": ["0", "4"]},
        {"dtype": None, "shape": [1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1], "data_offsets": [4]},
        "text",
    ],
)
def test_a_header_that_does_not_add_up_is_refused(entry):
    table = json.dumps({"a": entry}).encode()
    write_files(".", {"a.safetensors": struct.pack("<Q", len(table)) + table + bytes(4)})
    with refused("damaged_header"):
        read_header(Path("a.safetensors"))


def test_a_model_given_as_the_job_file_is_not_read_whole():
    with open("model.safetensors", "wb") as file:
        file.truncate(2**30)
    with refused("over_the_limit", "64 MiB"):
        Job.load("model.safetensors")
