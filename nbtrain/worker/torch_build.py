"""Whether this build of torch can use the device."""

from __future__ import annotations

import re

import torch

from nbtrain.core.errors import UserError

REINSTALL = "Install a build for this card from pytorch.org/get-started"


def require_usable_card(device: torch.device) -> None:
    if problem := card_problem(device):
        raise UserError(problem)


def card_problem(device: torch.device) -> str | None:
    if device.type == "mps" and not torch.backends.mps.is_available():
        return 'This build of torch cannot use the Apple GPU. Update macOS and torch, or set device = "cpu".'
    if device.type != "cuda":
        return None
    if torch.version.cuda is None:
        return f"There is an NVIDIA card, but torch {torch.__version__} is a CPU-only build. {REINSTALL}."
    if not torch.cuda.is_available():
        return (
            f"torch is built for CUDA {torch.version.cuda}, which the NVIDIA driver cannot run. Update the driver, or"
            " install torch for an older CUDA."
        )
    major, minor = torch.cuda.get_device_capability(device)
    built_for = torch.cuda.get_arch_list()
    # Machine code runs on later cards of its own generation, and PTX on any later card.
    builds = [
        (match[1], int(match[2]), int(match[3]))
        for name in built_for
        if (match := re.match(r"(sm|compute)_(\d+)(\d)", name))
    ]
    if not builds or any(
        (high, low) <= (major, minor) and (kind == "compute" or high == major) for kind, high, low in builds
    ):
        return None
    build = (
        "the CUDA 12.6 build (on Kaggle, choose the T4 instead)" if (major, minor) < (7, 5) else "the newest CUDA build"
    )
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)} (sm_{major}{minor}); "
        f"it was built for {', '.join(built_for)}. {REINSTALL}: {build}."
    )
