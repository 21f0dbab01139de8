"""Each family computes what the stock diffusers pipeline computes."""

import diffusers
import pytest
import torch
from diffusers.training_utils import compute_snr
from support import tiny
from support.helpers import Log, pixel_gap, train

from nbtrain.models.describe import describe
from nbtrain.settings.job import ModelJob
from nbtrain.worker.devices import HOST
from nbtrain.worker.families import open_family
from nbtrain.worker.families.values import Conditioning

pytestmark = pytest.mark.parametrize("name", ["sd15", "sd21", "sdxl"])
PROMPT = "a photo of sks ball, 犬!"


def opened(folder, **settings):
    return open_family(describe(ModelJob(model=folder, **settings)))


def conditioning(family):
    encoders = {part: family.load(part, torch.float32, HOST) for part in family.base.spec.text_encoders}
    return family.encode_text(encoders, family.tokenize([PROMPT]))


def test_conditioning(name, models):
    family = opened(models[name])
    ours = conditioning(family)
    theirs = tiny.stock(models[name]).encode_prompt(
        PROMPT, device=HOST, num_images_per_prompt=1, do_classifier_free_guidance=False
    )
    assert family.base.family == name
    assert ours["states"].equal(theirs[0])
    assert name != "sdxl" or ours["pooled"].equal(theirs[2])


def test_text_is_always_padded_to_one_length(name, models):
    family = opened(models[name])
    assert {ids.shape[1] for text in ("", "ball", "x " * 300) for ids in family.tokenize([text]).values()} == {77, 231}


def test_latents(name, models):
    family = opened(models[name])
    vae = tiny.stock(models[name]).vae
    pixels = torch.rand(2, 3, 32, 24) * 2 - 1
    mean, deviation = family.encode_images(family.load("vae", torch.float32, HOST), pixels)
    expected = vae.encode(pixels).latent_dist.sample(torch.Generator().manual_seed(1)) * vae.config.scaling_factor
    torch.testing.assert_close(
        mean + deviation * torch.randn(mean.shape, generator=torch.Generator().manual_seed(1)), expected
    )


def test_prediction(name, models):
    family = opened(models[name])
    pipe = tiny.stock(models[name])
    calls = []
    pipe.unet.register_forward_hook(lambda module, inputs, output: calls.append((*inputs, output[0])))
    sizes = (
        {"original_size": (300, 200), "crops_coords_top_left": (5, 7), "target_size": (32, 24)}
        if name == "sdxl"
        else {}
    )
    pipe(PROMPT, height=32, width=24, num_inference_steps=1, guidance_scale=1, **sizes)
    [(latents, timestep, expected)] = calls
    geometry = torch.tensor([[300.0, 200, 5, 7, 32, 24]])
    torch.testing.assert_close(
        family.predict(
            family.load("unet", torch.float32, HOST), latents, timestep, Conditioning(conditioning(family), geometry)
        ),
        expected,
    )


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
def test_target_and_min_snr(name, models, prediction_type):
    family = opened(models[name], prediction_type=prediction_type)
    scheduler = diffusers.DDPMScheduler.from_pretrained(models[name] / "scheduler")
    latents, noise = torch.randn(2, 4, 4, 8, 8)
    noised = family.add_noise(latents, noise, torch.tensor([0, 0.25, 0.5, 0.99999]))
    assert noised.timesteps.tolist() == [0, 250, 500, 999]
    torch.testing.assert_close(noised.latents, scheduler.add_noise(latents, noise, noised.timesteps))
    velocity = prediction_type == "v_prediction"
    torch.testing.assert_close(
        noised.target, scheduler.get_velocity(latents, noise, noised.timesteps) if velocity else noise
    )
    snr = compute_snr(scheduler, noised.timesteps)
    torch.testing.assert_close(family.min_snr_weights(noised.timesteps, 5), snr.clamp(max=5) / (snr + velocity))


def test_seeded_samples(name, models, inline, job):
    run = train(job, model=models[name], steps=1, sample_steps=5, guidance=7.5)
    pipe = tiny.stock(models[name])
    for index, picture in enumerate(run.sample(PROMPT, 2, seed=3, base=True, on_event=Log())):
        assert pixel_gap(picture, tiny.stock_picture(pipe, PROMPT, 3 + index, run.job)) <= 1
    [picture] = run.sample(
        PROMPT, 1, base=True, negative_prompt="a box", size=(48, 32), steps=3, guidance=2, on_event=Log()
    )
    options = {"negative_prompt": "a box", "width": 48, "height": 32, "num_inference_steps": 3, "guidance_scale": 2}
    assert pixel_gap(picture, tiny.stock_picture(pipe, PROMPT, 0, run.job, **options)) <= 1
