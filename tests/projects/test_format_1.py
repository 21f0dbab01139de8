"""A project that was stored in format 1 keeps its job."""

import json
from pathlib import Path

import pytest
from support.helpers import noise_png, write_files

from nbtrain import Job
from nbtrain.projects.project import Project

USUAL = {"model": "sd15", "images": "./photos", "output": "./run"}
STYLE = {"prompt": "a picture in van Gogh style", "flip": True}
CAPTIONED = {"flip": True, "min_snr_gamma": 5.0, "caption_dropout": 0.05}
TAGGED = {"prompt": "van Gogh", "trigger": "van Gogh", "add_trigger": True, "shuffle_tags": True, "caption_model": "wd"}


@pytest.mark.parametrize(
    ("kind", "typed", "implied"),
    [
        ("subject", {"recipe": "fast"}, {"prompt": "a photo of van Gogh man", "class_prompt": "a photo of man"}),
        ("style", {"recipe": "fast"}, STYLE),
        ("style", {}, STYLE | {"steps": 1000, "rank": 16}),
        ("style", {"epochs": 3, "rank": 2, "flip": False}, STYLE),
        ("style", {"recipe": "fast", "method": "full"}, STYLE | {"steps": 1000, "rank": 16}),
        ("captioned", {"recipe": "classic"}, CAPTIONED | {"steps": 1500, "rank": 16}),
        ("character", {"recipe": "fast"}, TAGGED),
        ("edit", {"recipe": "fast"}, {"sources": "auto"}),
        ("restore", {}, {"degrade": 4}),
    ],
)
def test_it_keeps_its_recipe_and_what_its_kind_implied(kind, typed, implied):
    form = {"format": 1, "kind": kind, "name": "van Gogh", "category": "man", "settings": typed | {"reading": 2}}
    write_files("old", {"form.json": json.dumps(form), "photos/a.png": noise_png(1)})
    expected = Job(**USUAL | implied | typed).anchored(Path("old").absolute())
    assert Project("old").settings.job.given() == expected.given()

    Project("old").update(seed=3)
    assert json.loads(Path("old/form.json").read_text())["format"] == 2
    assert Project("old").settings.job.given() == Job.load("old/job.toml").given() == expected.given() | {"seed": 3}
