"""Check the torch build, a tiny training step, the patches and the optional packages."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from nbtrain.events import Diagnosis
from nbtrain.tasks import Channel, CheckInstallation
from nbtrain.worker.devices import DTYPES
from nbtrain.worker.families.sd import StableDiffusion
from nbtrain.worker.startup_check import advice, tiny_step_error
from nbtrain.worker.torch_build import card_problem


def check_installation(request: CheckInstallation, channel: Channel) -> None:
    """Answer a `CheckInstallation` request with one `Diagnosis` event for each check."""
    for diagnosis in _diagnoses(request, channel.broken):
        channel.emit(diagnosis)


def _diagnoses(request: CheckInstallation, broken: dict[str, str]) -> Iterator[Diagnosis]:
    setup = request.setup
    device = torch.device(request.setup.device)
    if problem := card_problem(device):
        yield Diagnosis("torch build", "failed", problem)
        return
    yield Diagnosis("torch build", "ok", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}")
    if reason := tiny_step_error(setup, device):
        yield Diagnosis("training step", "failed", f"{reason} {advice(reason)}")
    else:
        yield Diagnosis("training step", "ok", f"LoRA, batch 2, SDPA, AdamW, {setup.precision} on {setup.device}")
        for patch in StableDiffusion.patches:
            fault = patch.fault(device, DTYPES[setup.precision])
            if fault:
                yield Diagnosis("patches", "warning", f"{patch.name}: {fault}. Jobs run without them.")
            else:
                yield Diagnosis("patches", "ok", f"{patch.name} equal stock")
    setups = {
        "bitsandbytes": replace(setup, optimizer="adamw8bit", quantize="nf4"),
        "xformers": replace(setup, attention="xformers"),
    }
    packages = set(broken)
    if not reason:  # if the plain step fails, a failure with a package says nothing about that package
        packages |= setups.keys() & request.installed
    for package in sorted(packages):
        trouble = broken.get(package) or tiny_step_error(setups[package], device)
        if trouble:
            fix = "Jobs run without it; reinstall it to match torch, or uninstall it."
            yield Diagnosis(package, "warning", f"{trouble}. {fix}")
        else:
            yield Diagnosis(package, "ok", "passed a tiny step")
