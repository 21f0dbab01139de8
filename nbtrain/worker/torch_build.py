"""Check whether the installed build of torch can use the device."""

from __future__ import annotations

import re

import torch

from nbtrain.core.errors import UserError

# One of torch's CUDA targets: "sm_75" is machine code for capability 7.5, and "compute_90" is PTX for 9.0.
_TARGET = re.compile(r"(sm|compute)_(\d+)(\d)")
REINSTALL = "Install a build for this card from pytorch.org/get-started"


def require_usable_card(device: torch.device) -> None:
    """Raise a `UserError` if torch cannot use the device."""
    if problem := card_problem(device):
        raise UserError(problem)


def card_problem(device: torch.device) -> str | None:
    """Return why torch cannot use the device and what to do about it, or None if it can."""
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
    if _has_code_for((major, minor), built_for):
        return None
    build = "the newest CUDA build"
    if (major, minor) < (7, 5):
        build = "the CUDA 12.6 build (on Kaggle, choose the T4 instead)"
    return (
        f"torch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)} (sm_{major}{minor}); "
        f"it was built for {', '.join(built_for)}. {REINSTALL}: {build}."
    )


def _has_code_for(capability: tuple[int, int], target_names: list[str]) -> bool:
    targets = list(filter(None, map(_TARGET.match, target_names)))
    if not targets:  # the build does not say, so let it try
        return True
    for target in targets:
        kind, major, minor = target.groups()
        if (int(major), int(minor)) > capability:
            continue
        # PTX runs on any later card, and machine code only on later cards of its own generation.
        if kind == "compute" or int(major) == capability[0]:
            return True
    return False
