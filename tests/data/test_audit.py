"""The audit's measures and rules. `benchmarks/audit_accuracy.py` measures them on real photos."""

import io
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from nbtrain_widgets import JobForm
from PIL import Image, ImageFilter
from support import scenes
from support.helpers import Log, command, encoded, noise_png, refused, write_files

import nbtrain
from nbtrain import events
from nbtrain.auditing import pixels, single_photos
from nbtrain.auditing.measures import Measures, cached_file
from nbtrain.data.sources import content_digest

EVERYWHERE = np.ones((scenes.SIDE, scenes.SIDE), bool)


def unit(*parts):
    """A vector that shares a direction with all others that have the same part."""
    vector = sum(weight * np.random.default_rng(seed).normal(size=384) for seed, weight in parts)
    return (vector / np.linalg.norm(vector)).astype(np.float32)


def measures(number, subject=1, **changes):
    own = 100 + number
    shared = unit((subject, 1), (own, 0.6))
    vectors = (shared, unit((own, 1)), shared, unit((own, 1)), unit((own, 1)))
    return replace(Measures(*vectors, 0.4, 2.5, 240, 0, 1.1), **changes)


def measured_photos(all_measures, folder="mine"):
    """Write a photo for each of the measures, and put those in the cache."""
    for number, one in enumerate(all_measures):
        content = noise_png(number)
        write_files(folder, {f"{number}.png": content})
        one.save(cached_file(content_digest(content), 512))


def audit(all_measures, **settings):
    measured_photos(all_measures)
    job = nbtrain.Job(**{"model": "practice", "images": "mine", "prompt": "sks dog", "output": "run"} | settings)
    return [(finding.file, finding.code) for finding in nbtrain.audit(job, Log()).findings]


def test_a_sharp_subject_on_a_soft_background_is_sharp_and_a_shaken_one_is_not():
    sharp = scenes.face(2)
    shaken = Image.fromarray(np.mean([np.roll(sharp, shift, 1) for shift in range(14)], axis=0).astype(np.uint8))
    spoilt = [shaken, sharp.filter(ImageFilter.GaussianBlur(3))]
    assert pixels.sharpness(sharp, EVERYWHERE) > single_photos.LEAST_SHARPNESS
    assert max(pixels.sharpness(image, EVERYWHERE) for image in spoilt) < single_photos.LEAST_SHARPNESS


def test_blocks_are_seen_after_a_crop_and_a_turn():
    def blockiness(quality):
        image = Image.open(io.BytesIO(encoded(scenes.face(1), "JPEG", quality=quality)))
        return pixels.blockiness(image.crop((3, 5, 500, 500)).transpose(Image.Transpose.ROTATE_90))

    assert blockiness(85) < single_photos.MOST_BLOCKINESS < blockiness(8)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"sharpness": 1.1}, "blurry"),
        ({"layout": np.zeros(384, np.float32), "sharpness": 0}, "blank"),
        ({"highlights": 50}, "too_dark"),
        ({"blown_share": 0.6}, "too_bright"),
        ({"blockiness": 3}, "compressed"),
        ({"subject_share": 0.03}, "small_subject"),
        ({"subject": 2}, "odd_one_out"),
    ],
)
def test_each_fault_is_found_on_its_photo_alone(changes, code):
    assert audit([*map(measures, range(4)), measures(4, **changes)]) == [("4.png", code)]


def test_of_a_burst_the_sharpest_stays():
    burst = [measures(0, sharpness=sharpness) for sharpness in (2.0, 2.6, 2.2)]
    assert audit([*burst, *map(measures, range(3, 6))]) == [("0.png", "near_duplicate"), ("2.png", "near_duplicate")]


def test_three_teapots_among_five_dogs_are_odd_but_a_style_and_a_mixed_set_have_none():
    photos = [measures(number, subject=1 + (number > 4)) for number in range(8)]
    assert audit(photos) == [(f"{number}.png", "odd_one_out") for number in (5, 6, 7)]
    assert audit(photos, prompt="a picture in sks style") == []
    assert audit(photos, prompt=None, captions={f"{number}.png": f"thing {number}" for number in range(8)}) == []
    assert audit([measures(number, subject=1 + number % 3) for number in range(8)]) == []


@pytest.mark.parametrize("what", ["background", "pose"])
def test_too_little_variety_is_about_the_whole_set(what):
    photos = [measures(number, **{what: unit((5, 1), (number + 10, 0.2))}) for number in range(5)]
    assert audit(photos) == [("", f"same_{what}")]


def test_without_the_model_it_says_so(job, hub):
    with refused("no_audit_model", "dinov2-small"):
        nbtrain.audit(job, Log())


def test_the_grid_shows_the_findings_and_follows_a_removal():
    measured_photos([measures(0), measures(0, sharpness=2), measures(2, highlights=20), measures(3)], "project/photos")
    grid = JobForm("project", model="practice", category="dog").grid
    assert "audit" in grid.pages.view()["offers"]
    grid._run_model(grid._audit)

    def flagged():
        return {tile["file"]: len(tile["warnings"]) for tile in grid.pages.view()["tiles"]}

    assert (flagged(), "audit" in grid.pages.view()["offers"]) == ({"1.png": 1, "2.png": 1}, False)
    grid.act("remove", file="0.png")
    assert flagged() == {"2.png": 1}


@pytest.mark.slow
def test_with_dinov2_it_finds_the_bad_photos_once_and_changes_none(inline, dino, capsys):
    files = scenes.good_and_bad()
    write_files("mine", files)
    nbtrain.Job(model="practice", images="mine", prompt="a photo of sks cat", output="run").save("job.toml")
    code, result, _ = command(capsys, "audit", "job.toml")
    found = {(finding["file"], finding["code"]) for finding in result["findings"] if finding["file"]}
    assert (code, found >= set(scenes.BAD.items()), {file for file, _ in found}) == (0, True, set(scenes.BAD)), found
    assert {file.name: file.read_bytes() for file in Path("mine").iterdir()} == files

    Path("mine/1.png").rename("mine/renamed.png")
    min(Path(os.environ["NBTRAIN_CACHE"]).glob("audit/*")).write_bytes(b"damaged")
    again = nbtrain.audit("job.toml", log := Log())
    assert {event.total for event in log.of(events.Progress) if event.stage == events.Stage.AUDITING} == {1}
    assert again._repr_html_().count("<img") == len(scenes.BAD)
