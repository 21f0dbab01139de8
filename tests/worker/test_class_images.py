import itertools
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support.helpers import Log, identical, noise_png, press_stop, refused, train, write_files

import nbtrain
from nbtrain import events
from nbtrain.data.images.decode import is_blank
from nbtrain.worker.inference.generator import ImageGenerator

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def job(job):
    return job.replace(class_prompt="a photo of ball", steps=2)


def made(job, **changes):
    log = Log()
    pictures = nbtrain.cache_priors(job.replace(**changes), log)
    [event] = log.of(events.ClassImages)
    assert len(pictures) == event.generated + event.reused
    return event.generated, event.reused


def cached():
    return sorted(Path("cache/class-images").glob("*/*"))


def test_the_cache_is_topped_up_and_shared(job):
    assert made(job) == (3, 0)
    before = [file.read_bytes() for file in cached()]
    assert made(job, num_class_images=10, seed=5, micro_batch=1, rank=2, prompt="zwx ball", output="other") == (7, 3)
    assert [file.read_bytes() for file in cached()[:3]] == before
    assert len({file.read_bytes() for file in cached()}) == 10
    assert train(job).class_images == {"generated": 0, "reused": 3}
    assert not Path("other").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"class_prompt": "a box"},
        {"resolution": 32},
        {"sample_steps": 3},
        {"guidance": 4},
        {"prediction_type": "epsilon"},
    ],
)
def test_what_changes_the_pictures_changes_the_key(job, change):
    made(job)
    assert made(job, **change) == (3, 0)


def test_the_model_is_known_by_its_content_and_not_its_path(job):
    made(job)
    shutil.copytree(nbtrain.practice_model(), "copy")
    assert made(job, model="copy") == (0, 3)
    file = Path("copy/unet/diffusion_pytorch_model.safetensors")
    file.write_bytes(file.read_bytes()[:-2] + b"\1\1")
    assert made(job, model="copy") == (3, 0)


def test_an_interrupted_or_damaged_cache_ends_as_an_unbroken_one(job):
    job = job.replace(num_class_images=18)
    with pytest.raises(KeyboardInterrupt):
        nbtrain.cache_priors(job, lambda event: event == events.Progress("class images", 6, 18) and press_stop())
    files = cached()
    assert len(files) == 8
    files[0].write_bytes(files[0].read_bytes()[:-30])
    Image.new("RGB", (64, 64)).save(files[1])
    mended = train(job)
    assert mended.class_images == {"generated": 12, "reused": 6}
    pictures = [file.read_bytes() for file in cached()]
    shutil.rmtree("cache")
    assert identical(mended, train(job, output="unbroken"))
    assert [file.read_bytes() for file in cached()] == pictures


@pytest.mark.parametrize(("wanted", "expected"), [(4, (0, 4)), (6, (0, 6)), (8, (2, 6))])
def test_the_users_own_folder_is_used_and_never_written_to(job, wanted, expected):
    own = write_files(
        "own", {f"{seed}.png": noise_png(seed, (70 + 9 * seed, 80)) for seed in range(6)} | {".DS_Store": b"x"}
    )
    before = {file: file.read_bytes() for file in own.iterdir()}
    log = Log()
    assert made(job, class_images="own", num_class_images=wanted) == expected
    train(job, log, class_images="own", num_class_images=wanted)
    assert re.search(rf"own: 6 \D+{expected[1]} \D+{expected[0]} ", log.text)  # found, used, to generate
    assert {file: file.read_bytes() for file in own.iterdir()} == before
    assert made(job, class_images="own", num_class_images=8, generate_class_images=False) == (0, 6)


def test_blank_pictures_are_replaced(job, monkeypatch):
    decode = ImageGenerator._decode
    count = itertools.count()
    monkeypatch.setattr(
        ImageGenerator, "_decode", lambda *args: decode(*args) if next(count) % 3 else Image.new("RGB", (64, 64))
    )
    assert made(job, num_class_images=7) == (7, 0)
    assert [is_blank(Image.open(file)) for file in cached()] == [False] * 7


def test_the_safety_checker_is_on_by_default_and_can_be_switched_off(job, models):
    job = job.replace(model=models.with_checker(-2))
    with refused("faulty_class_images", "safety_checker = false"):
        made(job)
    assert cached() == []
    assert made(job, safety_checker=False) == (3, 0)
    assert made(job, model=models.with_checker(2)) == (3, 0)


def test_flagged_pictures_are_neither_shown_nor_pushed(job, models):
    log = Log()
    run = train(job, model=models.with_checker(-2), class_prompt=None, preview_every=2)
    [sample] = run.sample("a ball", 1, on_event=log)
    assert sample.info["fault"] == run.previews[0].info["fault"] == "hidden by the safety checker"
    assert sample.tobytes() == run.previews[0].tobytes()
    assert "safety checker" in log.text
    assert not [name for name in run.push("me/x", dry_run=True).files if name.endswith(".png")]
