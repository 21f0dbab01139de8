"""Randomness by address: the same address gives the same numbers, whatever was drawn before."""

from __future__ import annotations

import torch

from nbtrain.core.files import digest


def seed_for(*address: object) -> int:
    return int(digest(*address)[:15], 16)


def generator_for(*address: object) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(*address))
