"""The layers that a spec works out from configs are those of the real modules."""

from dataclasses import replace

import pytest
import torch
from support.helpers import refused

import nbtrain
from nbtrain.core.families.catalog import ARCHITECTURES
from nbtrain.loras.shapes import shapes_for
from nbtrain.models.describe import describe
from nbtrain.settings.job import ModelJob
from nbtrain.worker.adapters.lora import layers_of
from nbtrain.worker.families import open_family

DISTILLED = {
    "ssd-1b": (
        "sdxl",
        {
            "transformer_layers_per_block": [[1], [2, 2], [4, 4]],
            "reverse_transformer_layers_per_block": [[4, 4, 10], [2, 1, 1], 1],
            "mid_block_type": "UNetMidBlock2D",
        },
    ),
    "tiny-sd": ("sd15", {"layers_per_block": 1, "mid_block_type": None}),
}


def job_for(model, **settings):
    return ModelJob(model=model, **settings)


@pytest.mark.parametrize("name", [*ARCHITECTURES, *DISTILLED])
def test_they_are_the_modules_own(name):
    preset, changes = DISTILLED.get(name, (name, {}))
    base = describe(job_for(preset))
    denoiser = base.spec.denoiser
    base = replace(base, configs=base.configs | {denoiser: base.configs[denoiser] | changes})
    with torch.device("meta"):
        parts = torch.nn.ModuleDict({part: open_family(base).build(part) for part in base.spec.kohya_prefixes})
    assert base.layers == {name: shape for name, shape in layers_of(parts).items() if "text_projection" not in name}
    stacked = [path for paths in base.spec.original_layers(base.configs).values() for path in paths]
    assert sorted(stacked) == sorted(base.spec.layers(base.configs)[denoiser])


@pytest.mark.parametrize(
    ("model", "settings", "count"),
    [
        # The counts that kohya's trainer prints for the denoiser and the text encoders.
        ("sd15", {"train_text_encoder": True}, 192 + 72),
        ("sd15", {"conv_rank": 4}, 278),
        ("sdxl", {"train_text_encoder": True}, 722 + 264),
        ("sdxl", {"conv_rank": 4}, 788),
        ("flux1", {}, 304 + 19 * 4 + 38 * 3),  # its joined layers count once
    ],
)
def test_kohya_targets_are_kohyas(model, settings, count):
    job = job_for(model, targets="kohya", **settings)
    assert len(shapes_for(job, describe(job))) == count


def test_flux_has_no_convolutions():
    with refused("no_convolutions", "conv_rank"):
        nbtrain.plan(job_for("flux1", conv_rank=4), "T4")
