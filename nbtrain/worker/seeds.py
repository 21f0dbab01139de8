"""Derive seeds from a key, so that random numbers never depend on what was drawn before them."""

from __future__ import annotations

import torch

from nbtrain.core.files import digest


def seed_for(*address: object) -> int:
    """Return a seed that depends only on `address`, as in `seed_for(job.seed, "subject", index)`."""
    return int(digest(*address)[:15], 16)


def generator_for(*address: object) -> torch.Generator:
    """Return a CPU generator that is seeded with `seed_for(*address)`."""
    return torch.Generator().manual_seed(seed_for(*address))
