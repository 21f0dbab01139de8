"""A mask and a source picture share their photo's crop and flip, all the way to the model."""

from dataclasses import replace

import pytest
from PIL import Image
from support.helpers import COLOURS, encoded, quadrants, refused, write_files

import nbtrain
from nbtrain.data.photos import Companion
from nbtrain.data.sources import content_digest
from nbtrain.models.describe import describe
from nbtrain.models.fetch import fetch
from nbtrain.planning.setup import Setup
from nbtrain.tasks import Channel, ModelRequest
from nbtrain.worker.cache import LatentCache, TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.training.batches import Batches
from nbtrain.worker.training.draws import Draw, into_passes
from nbtrain.worker.training.model import TrainingModel


def companion(name, image):
    data = encoded(image)
    return Companion(str(write_files(name, {"a.png": data}).absolute()), "a.png", content_digest(data))


@pytest.fixture
def example(job):
    """A wide photo that is cropped to its middle third. Its mask, at another scale, covers the left of that."""
    wide = Image.new("RGB", (192, 64))
    wide.paste(quadrants(COLOURS, (64, 64)), (64, 0))
    mask = Image.new("L", (384, 128))
    mask.paste(255, (0, 0, 192, 128))
    job = job.replace(images=write_files("wide", {"a.png": encoded(wide)}), buckets=False).anchored()
    [plain] = nbtrain.check(job).photos
    photo = replace(plain, mask=companion("masks", mask), source_picture=companion("sources", wide))
    context = Context.of(ModelRequest(Setup(64), job, fetch(describe(job), job)), Channel(lambda event: None))
    texts = TextCache(context)
    latents = LatentCache(context)
    texts.fill([job.prompt])
    latents.fill([(one, flipped) for one in (plain, photo) for flipped in (False, True)])
    return plain, photo, Batches(context, texts.read, latents.read)


def draw(photo, flipped=False):
    return Draw(photo, photo.caption, flipped, 1.0, seed=0)


@pytest.mark.parametrize("flipped", [False, True])
def test_companions_share_the_crop_and_the_flip(example, flipped):
    plain, photo, batches = example
    batch = batches([draw(photo, flipped)])
    assert batch.mask[0, 0].mean(0).round().tolist() == sorted([0] * 8 + [1] * 8, reverse=not flipped)
    assert batch.conditioning.source.equal(batches.latents_of(plain, flipped)["mean"])
    assert batch.latents.equal(batches([draw(plain, flipped)]).latents)


def test_the_mask_weighs_the_loss_and_the_family_is_given_the_source(example, monkeypatch):
    _, photo, batches = example
    context = batches.context
    seen = []
    model = TrainingModel(context, context.load)
    predict = context.family.predict

    def noting(*given):
        seen.append((given[3], prediction := predict(*given)))
        prediction.retain_grad()
        return prediction

    monkeypatch.setattr(context.family, "predict", noting)
    batch = batches([draw(photo)])
    model(batch).backward()
    [(given, prediction)] = seen
    assert given.source.equal(batch.conditioning.source)
    assert prediction.grad[..., :7].all()
    assert not prediction.grad[..., 9:].any()


def test_pictures_with_and_without_companions_can_share_a_step(example):
    plain, photo, batches = example
    masked = replace(photo, source_picture=None)
    batches.latents_of.__self__.fill([(masked, False)])
    together, alone = map(batches, into_passes([draw(masked), draw(photo), draw(plain)], micro_batch=4))
    assert together.mask.mean((1, 2, 3)).tolist() == pytest.approx([0.5, 1], abs=0.02)
    assert (together.conditioning.source, len(alone.conditioning.source)) == (None, 1)


def test_a_companion_that_changed_is_refused(example):
    _, photo, batches = example
    with refused("photo_changed"):
        batches.latents_of.__self__.fill([(replace(photo, mask=replace(photo.mask, digest="other")), False)])
