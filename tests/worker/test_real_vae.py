"""Training's latents, held against the real Stable Diffusion VAE. A random VAE cannot show that they mean anything."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from PIL import ImageOps
from safetensors.torch import load_file
from support.helpers import train

import nbtrain
from nbtrain.core.files import cache_folder

DOWNLOAD = """
import shutil, sys
from huggingface_hub import hf_hub_download

for name in ("config.json", "diffusion_pytorch_model.safetensors"):
    shutil.copyfile(hf_hub_download("stabilityai/sd-vae-ft-mse", name), f"{sys.argv[1]}/{name}")
"""
SD1_LATENT_SCALE = 0.18215


@pytest.fixture
def model(models, tmp_path, outside_environment):
    """A tiny random SD1.x model with the real VAE."""
    folder = shutil.copytree(models["sd15"], tmp_path / "model")
    subprocess.run([sys.executable, "-c", DOWNLOAD, folder / "vae"], env=outside_environment, check=True)
    return folder


@torch.no_grad()
def decode_cache(vae_folder):
    """Decode every cached latent with stock diffusers, drawn from its distribution as in a training step."""
    vae = AutoencoderKL.from_pretrained(vae_folder)
    generator = torch.Generator().manual_seed(0)
    pictures = []
    for file in sorted((cache_folder() / "latents").rglob("*.safetensors")):
        cached = load_file(file)
        latents = cached["mean"] + cached["deviation"] * torch.randn(cached["mean"].shape, generator=generator)
        pixels = vae.decode(latents / SD1_LATENT_SCALE).sample
        pictures += VaeImageProcessor().postprocess(pixels)
    return pictures


def psnr(one, other):
    error = np.asarray(one, float) - np.asarray(other, float)
    return 10 * np.log10(255**2 / np.square(error).mean())


@pytest.mark.slow
def test_photos_encoded_for_training_decode_to_themselves(inline, job, model):
    for file in sorted(Path(job.images).glob("*.png"))[3:]:
        file.unlink()
    job = job.replace(model=model, resolution=128, flip=True, steps=1)
    assert train(job).finished

    report = nbtrain.check(job)
    crops = [report.crop(photo) for photo in report.photos]
    views = crops + [ImageOps.mirror(crop) for crop in crops]
    decoded = decode_cache(model / "vae")
    assert len(decoded) == len(views) == 6

    ratios = np.array([[psnr(view, picture) for picture in decoded] for view in views])
    # A view's own latent gives about 33 dB, and any other less than 15.
    assert ratios.max(axis=1).min() > 30
    # No latent stands for two views, as it would if a flip were lost.
    assert len(set(ratios.argmax(axis=1))) == len(views)
