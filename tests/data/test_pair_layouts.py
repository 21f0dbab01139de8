"""Pairs as people lay them out."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.helpers import codes, command, encoded, noise_png, pixel_gap, refusal, write_files

import nbtrain
from nbtrain import Job, UserError
from nbtrain.core.findings import Level, at_level

LAYOUTS = {
    "control beside target": ("control/{}.png", "target/{}.png"),
    "lr beside hr, in a split": ("train/LR/{}.jpg", "train/HR/{}.png"),
    "DIV2K": ("DIV2K_train_LR_bicubic/X4/{}x4.png", "DIV2K_train_HR/{}.png"),
    "ControlNet's": ("conditioning_images/{}.png", "images/{}.png"),
    "a folder inside the pictures'": ("control/{}.png", "{}.png"),
    "two endings": ("{}_before.png", "{}_after.png"),
    "one ending": ("{}-control.png", "{}.png"),
    "start and end": ("{}_start.png", "{}_end.png"),
    "beginnings": ("lr_{}.png", "hr_{}.png"),
    "folders and endings": ("input/{}_input.png", "output/{}_output.png"),
    "in a folder for both": ("before_after/before/{}.png", "before_after/after/{}.png"),
    "in the middle": ("room_before_{}.png", "room_after_{}.png"),
    "in brackets": ("{} (before).png", "{} (after).png"),
    "other padding": ("before/00{}.png", "after/{}.png"),
    "the original is the good one": ("lr/{}.png", "original/{}.png"),
    "a folder for each": ("{}/before.png", "{}/after.png"),
}
DOUBTFUL = {
    "original and edited": ("original/{}.png", "edited/{}.png"),
    "A and B": ("{}_A.png", "{}_B.png"),
    "OneTrainer's": ("{}-condlabel.png", "{}.png"),
}
NAMES = ("001", "002", "010")


def laid_out(before, after, folder="data", names=NAMES):
    files = {before.format(name): noise_png(100 + index, (16, 16)) for index, name in enumerate(names)}
    return write_files(folder, files | {after.format(name): noise_png(index) for index, name in enumerate(names)})


def job_for(images="data", **settings):
    return Job(
        **{"model": "practice", "images": images, "output": "run", "prompt": "edit it", "sources": "auto"} | settings
    )


def unsaid(images="data", **settings):
    """A job that says nothing about pairs."""
    return job_for(images, prompt="a photo of sks ball").without("sources").replace(**settings)


def pairs_of(job):
    return {photo.file: photo.source_picture and photo.source_picture.file for photo in nbtrain.check(job).photos}


def expected(before, after):
    return {after.format(name): before.format(name) for name in NAMES}


@pytest.mark.parametrize("layout", [*LAYOUTS, *DOUBTFUL])
def test_the_usual_layouts(layout):
    folder = laid_out(*(sides := (LAYOUTS | DOUBTFUL)[layout]))
    assert pairs_of(job_for(sources="auto")) == pairs_of(job_for(sources="data")) == expected(*sides)
    assert pairs_of(job_for(shutil.make_archive("packed", "zip", folder), sources="auto")) == expected(*sides)
    if layout in LAYOUTS:
        [question] = refusal(nbtrain.check, unsaid())
        assert (question.code, question.setting, question.answers) == ("pairs_in_doubt", "sources", ("auto", "off"))
    else:
        assert set(pairs_of(unsaid()).values()) == {None}


def test_the_question_about_pairs_comes_before_the_one_about_the_trigger():
    laid_out("before/{}.png", "after/{}.png")
    job = unsaid(prompt="make it red")
    assert codes(refusal(nbtrain.check, job)) == ["pairs_in_doubt"]
    assert codes(refusal(nbtrain.check, job.replace(sources="off"))) == ["trigger_in_doubt"]
    assert pairs_of(job.replace(sources="auto")) == expected("before/{}.png", "after/{}.png")


def test_numbered_sides_are_pairs_once_their_numbers_are_explained():
    laid_out(*(sides := ("1_before/{}.png", "2_after/{}.png")))
    assert codes(refusal(nbtrain.check, job_for())) == ["kohya_folders_in_doubt"]
    assert pairs_of(job_for(kohya_folders=False)) == expected(*sides)


@pytest.mark.parametrize(
    "sides", [("{}_before.png", "{}_after.png"), ("{}/before.png", "{}/after.png"), ("lr/{}/1.png", "hr/{}/1.png")]
)
@pytest.mark.parametrize("names", [["a"], ["a", "b", "c"], ["high street", "low tide", "edit 1"], ["room a", "room b"]])
def test_everyday_words_are_no_marks(sides, names):
    laid_out(*sides, names=names)
    assert pairs_of(job_for()) == {sides[1].format(name): sides[0].format(name) for name in names}


@pytest.mark.parametrize("strays", [("dogs/3", "birds/3"), ("room b/2", "room a/2"), ("a", "b")])
def test_two_strays_make_no_pair(strays):
    laid_out("before/{}.png", "after/{}.png", names=["cats/1", "cats/2"])
    write_files("data", {f"before/{strays[0]}.png": noise_png(), f"after/{strays[1]}.png": noise_png()})
    [finding] = refusal(nbtrain.check, job_for(sources="auto"))
    assert (finding.code, finding.file) == ("unusable_picture", f"after/{strays[1]}.png")


def test_sides_whose_names_do_not_match_are_pointed_out():
    write_files("data", {"before/cat.png": noise_png(1), "after/dog.png": noise_png(2)})
    [finding] = nbtrain.check(unsaid()).findings
    assert (finding.code, finding.file) == ("looks_like_a_source", "before/cat.png")


def test_a_job_about_a_subject_keeps_its_photos_and_is_told():
    laid_out("control/{}.png", "target/{}.png")
    report = nbtrain.check(unsaid(class_prompt="a photo of ball"))
    assert (len(report.photos), codes(report.findings).count("looks_like_a_source")) == (6, 1)
    assert "looks_like_a_source" not in codes(nbtrain.check(unsaid().replace(sources="off")).findings)
    laid_out("original/{}.png", "cropped/{}.png", "mine")
    assert set(pairs_of(unsaid("mine")).values()) == {None}


@pytest.mark.parametrize("sources", ["data/day", "day", "Day"])
def test_sources_names_a_folder_of_any_name(sources):
    laid_out("day/{}.jpg", "night/{}.png")
    for images in ("data", "data/night"):
        assert [Path(name).name for name in pairs_of(job_for(images, sources=sources)).values()] == [
            f"{name}.jpg" for name in NAMES
        ]


def test_sources_names_an_ending_and_auto_looks_beside_the_pictures():
    laid_out(*(sides := ("{}_day.png", "{}_night.png")))
    assert pairs_of(job_for(sources="_day")) == expected(*sides)
    laid_out("lr/{}.png", "hr/{}.png", "set")
    assert pairs_of(job_for("set/hr", sources="auto")) == expected("{}.png", "{}.png")
    assert set(pairs_of(unsaid("set/hr")).values()) == {None}


def test_captions_may_go_by_either_side_or_by_what_both_share():
    laid_out("{}_start.png", "{}_end.png")
    write_files("data", {"001.txt": "one", "002_start.txt": "two", "010_end.txt": "ten"})
    report = nbtrain.check(job_for())
    assert ([photo.caption for photo in report.photos], report.warnings) == (["one", "two", "ten"], [])
    write_files(laid_out("a/{}.png", "b/{}.png", "set"), {"a/001.txt": "one"})
    captions = [photo.caption for photo in nbtrain.check(job_for("set/b", sources="set/a", prompt=None)).photos]
    assert captions == ["one", "edit the picture", "edit the picture"]


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ("metadata.jsonl", ("input_image_file_name", "edited_image_file_name", "edit_prompt")),
        ("train.jsonl", ("control_path", "image_path", "caption")),
        ("pairs.csv", ("source", "target", "prompt")),
    ],
)
def test_a_table_can_pair_any_names(table, columns):
    laid_out("x{}.png", "pictures/{}y.png")
    rows = [(f"x{name}.png", f"pictures/{name}y.png", f"edit {name}") for name in NAMES]
    lines = (
        map(";".join, [["My pairs"], columns, *rows])
        if "csv" in table
        else (json.dumps(dict(zip(columns, row, strict=True))) for row in rows)
    )
    write_files("data", {table: "\ufeff" + "\r\n".join(lines)})
    assert "pairs_in_doubt" in codes(refusal(nbtrain.check, unsaid()))
    for sources in ("auto", columns[0].removesuffix("_file_name")):
        photos = nbtrain.check(job_for(sources=sources)).photos
        assert [(photo.source_picture.file, photo.file, photo.caption) for photo in photos] == rows
    Path("data/x001.png").unlink()
    [finding] = refusal(nbtrain.check, job_for())
    assert (finding.code, finding.file) == ("unusable_picture", "pictures/001y.png")


def test_of_several_sources_for_one_picture_the_unused_ones_are_named():
    laid_out("x{}.png", "y{}.png")
    rows = ["source,target", "w.png,y001.png", *(f"x{name}.png,y{name}.png" for name in NAMES)]
    write_files("data", {"w.png": noise_png(7), "pairs.csv": "\n".join(rows)})
    assert pairs_of(job_for()) == expected("x{}.png", "y{}.png")
    [finding] = at_level(nbtrain.check(job_for()).findings, Level.WARNING)
    assert (finding.code, finding.file) == ("second_source", "w.png")
    assert "y001.png" in finding.message


@pytest.mark.parametrize("name", ["lr/002.png", "hr/002.png"])
def test_a_pair_is_excluded_by_either_sides_name(name):
    write_files(laid_out("lr/{}.png", "hr/{}.png"), {"lr/002.png": b"cut"})
    assert list(pairs_of(job_for(excluded=[name]))) == ["hr/001.png", "hr/010.png"]


def test_a_data_sets_columns():
    datasets = pytest.importorskip("datasets")
    sides = {"input_image": [noise_png(9, (32, 32))] * 2, "edited_image": [noise_png(1), noise_png(2)]}
    rows = datasets.Dataset.from_dict(sides | {"edit_prompt": ["one", "two"], "original_prompt": ["a", "b"]})
    for name in sides:
        rows = rows.cast_column(name, datasets.Image())
    rows.to_parquet("set.parquet")
    for sources in ("auto", "input_image"):
        report = nbtrain.check(job_for("set.parquet", sources=sources))
        assert [(photo.caption, photo.size) for photo in report.photos] == [("one", (64, 64)), ("two", (64, 64))]
        assert pixel_gap(*map(report.source_crop, report.photos)) == 0 < pixel_gap(*map(report.crop, report.photos))
    with pytest.raises(UserError, match=r"lowres.*sources.*\['input_image'"):
        nbtrain.check(job_for("set.parquet", sources="lowres"))


def test_what_lacks_a_partner_or_has_another_shape_is_named():
    laid_out("control/{}.png", "target/{}.png", names=["a", "b", "c", "cat/1", "dog/1"])
    write_files("data", {"control/stray.png": noise_png()})
    findings = nbtrain.check(job_for()).findings
    assert ("stray_source", "control/stray.png") in [(finding.code, finding.file) for finding in findings]
    write_files("data", {"control/a.png": noise_png(1, (32, 16)), "control/b.png": b"cut"})
    Path("data/control/cat/1.png").unlink()
    with pytest.raises(UserError) as caught:
        nbtrain.check(job_for(sources="auto"))
    said = (
        "a.png is 32x16, and not of its shape, 64x64",
        "its source control/b.png",
        "cat/1.png: has no source",
        "stray",
    )
    assert all(words in str(caught.value) for words in said)


@pytest.mark.parametrize(
    ("sources", "words"),
    [("auto", "no pairs in"), ("./contrl", "does not exist"), ("contrl", "no folder here"), ("./others", "Rename")],
)
def test_sources_that_lead_nowhere(sources, words):
    write_files(".", {"data/a.png": noise_png(), "others/b.png": noise_png()})
    with pytest.raises(UserError, match=words):
        nbtrain.check(job_for(sources=sources))


@pytest.mark.parametrize("scale", [0.13, 0.25, 1, 3])
@pytest.mark.parametrize("buckets", [False, True])
def test_a_pair_shares_its_crop_at_any_scale_and_turn(scale, buckets):
    across, down = np.meshgrid(np.linspace(0, 255, 330), np.linspace(0, 255, 100))
    picture = Image.fromarray(np.stack([across, down, across], -1).astype(np.uint8))
    source, exif = picture.resize((round(330 * scale), round(100 * scale))), Image.Exif()
    exif[0x0112] = 3
    write_files("data", {"hr/a.png": encoded(picture), "lr/a.png": encoded(source.rotate(180), exif=exif)})
    report = nbtrain.check(job_for(buckets=buckets))
    assert pixel_gap(*(ImageOps.crop(side(report.photos[0]), 8) for side in (report.crop, report.source_crop))) <= 3


def test_degraded_sources_follow_from_the_seed():
    write_files("data", {f"{index}.png": noise_png(index) for index in range(2)})

    def source(**settings):
        report = nbtrain.check(job_for(**{"degrade": "4x", "sources": None} | settings))
        return report.source_crop(report.photos[0])

    small = Image.open("data/0.png").resize((16, 16), Image.Resampling.BICUBIC)
    assert pixel_gap(source(), small.resize((64, 64), Image.Resampling.LANCZOS)) == 0
    for harm in ({"degrade_blur": 4}, {"degrade_noise": 20}, {"degrade_jpeg": 10}):
        assert pixel_gap(source(**harm), source(**harm)) == 0
        assert min(pixel_gap(source(**harm), other) for other in (source(), source(seed=1, **harm))) > 0


def test_held_out_pairs_go_by_content_and_the_command_shows_both_sides(capsys):
    laid_out("lr/{}.png", "hr/{}.png", names=range(25))
    laid_out("{}_before.png", "{}_after.png", "renamed", range(100, 125))
    first, second = ([one.digest for one in nbtrain.check(job_for(folder)).held_out] for folder in ("data", "renamed"))
    assert (len(first), first) == (2, second)
    job_for().save("job.toml")
    images = command(capsys, "check", "job.toml", "--save", "seen")[1]["images"]
    assert (sum(image["held_out"] for image in images), images[0]["source"]) == (2, "lr/0.png")
    assert Image.open(images[0]["saved_source"]).size == Image.open(images[0]["saved"]).size == (64, 64)
    [finding] = refusal(nbtrain.check, job_for(sources="auto", held_out=25))
    assert (finding.code, finding.setting) == ("invalid_setting", "held_out")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"class_prompt": "a ball"}, "no source to be made from"),
        ({"degrade": 2}, "Give only one"),
        ({"concepts": [{"images": "more"}]}, "subfolders"),
        ({"sources": None, "degrade_noise": 3}, "needs degrade"),
        ({"sources": None, "degrade": 1}, "changes nothing"),
        ({"sources": None, "degrade": 0.25}, "degrade"),
        ({"method": "lora"}, "a LoRA cannot hold"),
        ({"quantize": "nf4"}, "trained whole"),
        ({"model": "sdxl"}, "Use sd15 or .*flux2-klein"),
        ({"model": "flux1"}, "Use sd15 or .*flux2-klein"),
        ({"model": "flux2-klein", "source_dropout": 0.1}, "no guidance by the source"),
    ],
)
def test_what_makes_no_sense_with_pairs_is_refused_with_the_reason(settings, words):
    with pytest.raises(UserError, match=words):
        nbtrain.plan(job_for(**{"sources": "auto"} | settings), "T4")
