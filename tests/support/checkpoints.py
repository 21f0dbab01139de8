"""Models as single files."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from nbtrain.core.families import catalog
from nbtrain.models.describe import describe
from support.helpers import Log, train

FIRST_LAYER = "model.diffusion_model.input_blocks.0.0.weight"
VAE = ["first_stage_model.encoder.conv_in.weight", "first_stage_model.decoder.conv_out.weight"]


def single_file(job, folder):
    """The model as one file: a LoRA of no strength, merged."""
    run = train(job, model=folder, steps=1, learning_rate=1e-30, output="merging")
    return run.export(layout="single_file", on_event=Log()).rename(Path("model.safetensors").absolute())


def header_only(family, more=(), metadata=None, channels=4, vae=VAE):
    names = [prefix + "x" for prefix in catalog.FAMILIES[family].text_prefixes.values()]
    save_file(
        {FIRST_LAYER: torch.zeros(320, channels, 3, 3)} | {name: torch.zeros(1) for name in [*names, *vae, *more]},
        "a.safetensors",
        metadata,
    )
    return "a.safetensors"


def described(job, model, **settings):
    return describe(job.replace(model=model, **settings).anchored())
