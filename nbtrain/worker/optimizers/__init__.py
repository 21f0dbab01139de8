"""The optimizers that a job can name. They work on any weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from nbtrain.worker.optimizers.adafactor import Adafactor
from nbtrain.worker.optimizers.muon import Muon


def optimizer_class(name: str) -> Callable[..., Any]:
    """Return the constructor for the value of a job's `optimizer` setting."""
    if name == "adamw":
        return functools.partial(torch.optim.AdamW, fused=True)
    if name == "adafactor":
        return Adafactor
    if name == "muon":
        return Muon
    if name == "prodigy":
        from prodigyopt import Prodigy

        return functools.partial(Prodigy, betas=(0.9, 0.99), use_bias_correction=True, safeguard_warmup=True)
    from nbtrain.worker.optimizers.eight_bit import AdamW8bit

    return functools.partial(AdamW8bit, is_paged=name == "paged_adamw8bit")
