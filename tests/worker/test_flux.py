"""FLUX.1 and FLUX.2 klein equal their stock pipelines, piece by piece."""

import itertools

import diffusers
import pytest
import torch
from support import tiny

from nbtrain.models.describe import describe
from nbtrain.settings.job import ModelJob
from nbtrain.worker.devices import HOST
from nbtrain.worker.families import flow, klein, open_family
from nbtrain.worker.families.values import Conditioning

pytestmark = [pytest.mark.parametrize("name", ["flux2-klein", "flux1"]), pytest.mark.usefixtures("inline")]
PROMPT = "a photo of sks ball, 犬!"


def opened(model):
    return open_family(describe(ModelJob(model=model)))


def conditioning(family, storage="plain"):
    encoders = {part: family.load(part, torch.float32, HOST, storage) for part in family.base.spec.text_encoders}
    return family.encode_text(encoders, family.tokenize([PROMPT]))


@pytest.mark.parametrize("storage", ["plain", "disk"])
def test_conditioning(name, models, storage):
    ours = conditioning(opened(models[name]), storage)
    pipe = tiny.stock(models[name])
    theirs = pipe.encode_prompt(prompt=PROMPT, device=HOST)
    torch.testing.assert_close(ours["states"], theirs[0])
    assert name != "flux1" or ours["pooled"].equal(theirs[1])


def test_latents_packing_and_prediction(name, models):
    family = opened(models[name])
    pipe = tiny.stock(models[name])
    calls = []
    pixels = torch.rand(1, 3, 48, 32) * 2 - 1
    vae = family.load("vae", torch.float32, HOST)
    latents, deviation = family.encode_images(vae, pixels)
    posterior = pipe.vae.encode(pixels).latent_dist
    if name == "flux1":
        packed = pipe._pack_latents((posterior.mean - 0.1) * 0.4, *latents.shape)
    else:
        packed = pipe._pack_latents(pipe._encode_vae_image(pixels, None))
    torch.testing.assert_close(flow.to_patches(latents), packed)
    torch.testing.assert_close(
        family.decode(vae, latents + deviation),
        pipe.vae.decode(posterior.mean + posterior.std).sample,
        atol=1e-4,
        rtol=0,
    )

    pipe.transformer.register_forward_hook(lambda _, __, given, out: calls.append((given, out[0])), with_kwargs=True)
    pipe(prompt=PROMPT, height=48, width=32, num_inference_steps=2, guidance_scale=1)
    given, expected = calls[-1]
    denoiser = family.load("transformer", torch.float32, HOST)
    noisy = flow.from_patches(given["hidden_states"], latents)
    prediction = family.predict(denoiser, noisy, given["timestep"], Conditioning(conditioning(family), None))
    torch.testing.assert_close(flow.to_patches(prediction), expected)


@pytest.mark.parametrize(("side", "shift"), [(256, 0.5), (1024, 1.15)])
def test_timesteps_are_logit_normal_with_the_schedulers_shift(name, side, shift):
    family = opened(name)
    levels = torch.tensor([0, 0.158655, 0.5, 0.841345])
    latents, noise = torch.randn(2, 4, 1, side // 8, side // 8)
    noised = family.add_noise(latents, noise, levels)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    scheduler.set_timesteps(sigmas=torch.tensor([-1.0, 0, 1]).sigmoid().tolist(), mu=shift)
    torch.testing.assert_close(noised.timesteps, torch.cat([torch.zeros(1), scheduler.sigmas[:3]]))
    torch.testing.assert_close(noised.latents[1:], scheduler.scale_noise(latents[1:], scheduler.timesteps, noise[1:]))
    assert noised.target.equal(noise - latents)
    assert family.min_snr_weights(torch.tensor([0.1, 0.5]), 5).tolist() == pytest.approx([0.05, 0.25])


def test_the_sampling_shift_is_the_stock_pipelines(name):
    from diffusers.pipelines.flux.pipeline_flux import calculate_shift
    from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

    for side, steps in itertools.product((8, 64, 128, 132, 256), (1, 4, 28, 300)):
        patches = (side // 2) ** 2
        if name == "flux1":
            assert opened(name).shift(torch.empty(1, 16, side, side)) == pytest.approx(calculate_shift(patches))
        else:
            assert klein.sampling_shift(patches, steps) == pytest.approx(compute_empirical_mu(patches, steps))
