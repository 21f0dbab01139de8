import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from nbtrain_widgets import JobForm
from PIL import Image
from support.forms import ask
from support.helpers import Log, encoded, identical, refused, train, write_files

import nbtrain
from nbtrain import UserError
from nbtrain.practice import judge, world
from nbtrain.practice.demo import PHOTO_SCENES

pytestmark = pytest.mark.usefixtures("inline")
SUBJECT = world.SUBJECTS[0]


def square(size, box, mode="L", inside=255, outside=0):
    image = Image.new(mode, size, outside)
    image.paste(inside, box)
    return image


@pytest.fixture
def job(job):
    """One wide photo, with a small red subject near its left edge."""
    photo = square((512, 256), (20, 100, 70, 150), "RGB", (255, 0, 0), (0, 0, 255))
    return job.replace(images=write_files("wide", {"a.png": encoded(photo)}).absolute(), steps=2)


def test_every_form_of_a_mask_trains_alike_and_the_background_can_count(job):
    size = (512, 256)
    box = (0, 0, 256, 256)
    runs = []
    forms = [
        square(size, box),
        square(size, box, inside=1),
        square(size, box, "RGB", (128, 0, 0)),
        square(size, box, "RGBA", (0, 0, 0, 255), (0, 0, 0, 0)),
    ]
    for number, mask in enumerate(forms):
        runs.append(train(job, masks=write_files(f"masks-{number}", {"A.png": encoded(mask)}), output=f"run-{number}"))
    plain = train(job)
    write_files(job.images, {"a-masklabel.png": encoded(forms[0])})
    assert all(identical(run, train(job, output="beside")) for run in runs)
    assert not identical(runs[0], plain)
    assert identical(train(job, masks="off"), plain)
    assert identical(train(job, mask_background=1, output="even"), plain)
    with refused("photo_changed", "its mask", file="a.png"):
        train(job, steps=3)


def test_transparency_is_a_mask_when_asked(job):
    write_files(job.images, {"cut.png": encoded(square((64, 64), (0, 0, 16, 64), "RGBA", "red", (9, 9, 9, 0)))})
    assert [photo.mask for photo in nbtrain.check(job).photos] == [None, None]
    report = nbtrain.check(job.replace(masks="Alpha"))
    assert np.asarray(report.reader.mask(report.photos[1])).mean() == pytest.approx(255 / 4)
    assert report.remarks() == ["a.png: has nothing transparent, so all of it is trained on"]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (encoded(Image.new("L", (64, 64), 255)), "is 64x64, and not of its shape"),
        (encoded(Image.new("L", (64, 32))), "all black"),
        (b"<html>", "its mask a.png: not a picture"),
        (None, "masks is .*which does not exist"),
    ],
)
def test_a_wrong_mask_is_refused_first(job, mask, message):
    with pytest.raises(UserError, match=message):
        train(job, masks=write_files("masks", {"a.png": mask} if mask else {}))
    assert not Path("run").exists()


def test_the_grid_shows_the_mask_and_offers_a_crop_to_a_small_subject(job):
    form = JobForm("project", model="practice", images=job.images, buckets=False)
    [plain] = form.grid.pages.view()["tiles"]
    write_files(job.images, {"a-masklabel.png": encoded(square((256, 128), (10, 50, 35, 75)))})
    form.grid.act("show")
    [masked] = form.grid.pages.view()["tiles"]
    assert masked["picture"] != plain["picture"]
    assert masked["warnings"] == ["its subject fills only 0% of the frame; crop_to_subject = true crops closer"]
    ask(form.grid, "crop")
    assert (form.grid.pages.view()["offers"].keys(), form.job.crop_to_subject) == ({"audit", "caption"}, True)
    report = nbtrain.check(form.job)
    is_red = np.asarray(report.crop(report.photos[0]))[..., 0] > 127
    mask = np.asarray(report.reader.mask(report.photos[0])) > 127
    assert (is_red.mean(), (is_red == mask).mean()) == (pytest.approx(0.59, abs=0.05), pytest.approx(1, abs=0.05))
    assert train(form.job, steps=1, preview_every=0).finished
    form.grid.act("undo")
    assert not form.job.crop_to_subject


def test_a_mirrored_run_keeps_its_masks_for_a_fresh_machine(job):
    masks = write_files("masks", {"a.png": encoded(square((64, 32), (0, 0, 32, 32)))})
    job = job.replace(masks=masks, mirror=True)
    unbroken = train(job, output="unbroken")
    train(job, steps=1)
    masks.rename("gone")
    assert identical(train(job), unbroken)


def drawn(scene, seed, toy=SUBJECT):
    """A photo, and where its toy is."""
    photo, other = (
        world.draw(one, scene, random.Random(seed)) for one in (toy, world.Toy(toy.shape, "white", "plain", ""))
    )
    return photo, np.abs(np.asarray(photo, dtype=int) - np.asarray(other)).max(axis=2) > 8


@pytest.mark.slow
def test_automatic_masks_find_the_toy(job, outside_environment):
    photos = {f"{scene}.png": drawn(scene, seed) for seed, scene in enumerate(("grass", "night", "desert", "moon"))}
    job = job.replace(
        images=write_files("toys", {name: encoded(photo) for name, (photo, _) in photos.items()}), masks="auto"
    )
    job.save("job.toml")
    subprocess.run([sys.executable, "-m", "nbtrain", "train", "job.toml"], env=outside_environment, check=True)
    report = nbtrain.check(job)
    for photo in report.photos:
        found = np.asarray(report.reader.mask(photo)) > 127
        toy = photos[photo.file][1]
        assert (found[toy].mean() > 0.95, found[~toy].mean() < 0.25) == (True, True), photo.file
    assert train(job, steps=3).resumed_from == 2


BANNER = (0, 0, 64, 12)


@pytest.mark.slow(takes_minutes=True)
def test_a_mask_keeps_out_what_every_photo_has_beside_the_subject():
    job = nbtrain.practice_job("toy").replace(class_prompt=None, preview_every=0)
    for seed, scene in enumerate(PHOTO_SCENES):
        photo, toy = drawn(scene, seed)
        photo.paste(world.COLOURS["red"], BANNER)
        write_files("toy", {f"photos/{scene}.png": encoded(photo), f"masks/{scene}.png": encoded(Image.fromarray(toy))})

    def has_banner(picture):
        return np.abs(np.asarray(picture.crop(BANNER), dtype=int).mean((0, 1)) - world.COLOURS["red"]).max() < 70

    def share_alone(run):
        pictures = run.sample(job.prompt, 32, on_event=Log())
        return sum(judge.shows(one, SUBJECT) and not has_banner(one) for one in pictures) / 32

    shares = share_alone(train(job, masks="toy/masks")), share_alone(train(job, output="plain"))
    print(shares)
    assert (shares[0] >= 0.8, shares[1] <= 0.2) == (True, True)
