"""The torch build, a tiny step, the patches and the optional packages, each as a diagnosis."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from nbtrain.events import Diagnosis
from nbtrain.tasks import Channel, CheckInstallation
from nbtrain.worker.devices import DTYPES
from nbtrain.worker.families.sd import StableDiffusion
from nbtrain.worker.startup_check import advice, step_fault
from nbtrain.worker.torch_build import card_problem


def check_installation(request: CheckInstallation, channel: Channel) -> None:
    for diagnosis in _diagnoses(request, channel.broken):
        channel.emit(diagnosis)


def _diagnoses(request: CheckInstallation, broken: dict[str, str]) -> Iterator[Diagnosis]:
    setup, device = request.setup, torch.device(request.setup.device)
    if problem := card_problem(device):
        yield Diagnosis("torch build", "failed", problem)
        return
    yield Diagnosis("torch build", "ok", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}")
    if reason := step_fault(setup, device):
        yield Diagnosis("training step", "failed", f"{reason} {advice(reason)}")
    else:
        yield Diagnosis("training step", "ok", f"LoRA, batch 2, SDPA, AdamW, {setup.precision} on {setup.device}")
        for patch in StableDiffusion.patches:
            fault = patch.fault(device, DTYPES[setup.precision])
            detail = f"{patch.name}: {fault}. Jobs run without them." if fault else f"{patch.name} equal stock"
            yield Diagnosis("patches", "warning" if fault else "ok", detail)
    setups = {
        "bitsandbytes": replace(setup, optimizer="adamw8bit", quantize="nf4"),
        "xformers": replace(setup, attention="xformers"),
    }
    for package in sorted({*broken, *(() if reason else setups.keys() & request.installed)}):
        trouble = broken.get(package) or step_fault(setups[package], device)
        fix = "Jobs run without it; reinstall it to match torch, or uninstall it."
        yield Diagnosis(
            package, "warning" if trouble else "ok", f"{trouble}. {fix}" if trouble else "passed a tiny step"
        )
