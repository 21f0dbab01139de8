"""Try the installation for real, in the worker: the card, then a tiny step with everything that the job will use."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from nbtrain import events
from nbtrain.core.errors import FeatureError, UserError, summary
from nbtrain.core.job import Job
from nbtrain.planning.setup import Setup
from nbtrain.tasks import Channel
from nbtrain.worker.failures import is_out_of_memory

_REINSTALL = "Install a build for this card from pytorch.org/get-started"


def require_working_setup(channel: Channel, setup: Setup, device: torch.device) -> None:
    """The quick part of the doctor, which runs before every job."""
    for package, trouble in channel.broken.items():
        if package not in _needed(setup):
            channel.emit(events.Notice(f"{package} is installed but does not import ({trouble}), so it is left out."))
    require_usable_card(device)
    if (reason := _failure(setup, device)) is None:
        return
    plain = replace(setup, optimizer="adamw" if "8bit" in setup.optimizer else setup.optimizer, attention="sdpa")
    plain = replace(plain, quantize="none")
    if plain_reason := _failure(plain, device):
        raise UserError(f"A tiny trial step failed: {plain_reason}\n{_advice(plain_reason)}")
    xformers_alone = setup.attention == "xformers" and _failure(replace(plain, attention="xformers"), device)
    package = "xformers" if xformers_alone else "bitsandbytes"
    raise FeatureError(package, channel.broken.get(package, xformers_alone or reason))


def require_usable_card(device: torch.device) -> None:
    if problem := card_problem(device):
        raise UserError(problem)


def examine(channel: Channel, setup: Setup, installed: list[str]) -> None:
    """The worker's part of `nbtrain doctor`."""
    for diagnosis in _diagnoses(channel, setup, installed):
        channel.emit(diagnosis)


def card_problem(device: torch.device) -> str | None:
    if device.type == "mps" and not torch.backends.mps.is_available():
        return 'This build of torch cannot use the Apple GPU. Update macOS and torch, or set device = "cpu".'
    if device.type != "cuda":
        return None
    if torch.version.cuda is None:
        return f"There is an NVIDIA card, but torch {torch.__version__} is a CPU-only build. {_REINSTALL}."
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
        f"it was built for {', '.join(built_for)}. {_REINSTALL}: {build}."
    )


def tiny_step(setup: Setup, device: torch.device) -> None:
    """Batch 2 through convolutions, attention and an adapter, then an optimizer update."""
    from diffusers.models.attention import BasicTransformerBlock

    from nbtrain.worker.adapters import weights as adapters
    from nbtrain.worker.adapters.lora import Lora
    from nbtrain.worker.families.loading import DTYPES
    from nbtrain.worker.families.storage import Nf4Linear
    from nbtrain.worker.training.optimizer import optimizer_class

    dtype = DTYPES[setup.precision]
    block = BasicTransformerBlock(dim=64, num_attention_heads=2, attention_head_dim=32, cross_attention_dim=64)
    convolution = torch.nn.Conv2d(64, 64, 3, padding=1)
    model = torch.nn.ModuleList([block, convolution]).requires_grad_(False).to(device, dtype)
    if setup.quantize == "nf4":
        plain, block.attn1.to_q = block.attn1.to_q, Nf4Linear(block.attn1.to_q, dtype)
        block.attn1.to_q.take(lambda: plain.weight, device)
    # At this rank the weights are large enough for 8-bit state.
    adapters.attach(model, ["to_q", "to_v"], Job(model="practice", images="none", output="none", rank=64))
    if setup.attention == "xformers":
        block.attn1.set_use_memory_efficient_attention_xformers(True)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    before = torch.nn.utils.parameters_to_vector(weights).detach()
    optimizer = optimizer_class(setup.optimizer)(weights, lr=1e-3)
    Lora(model, dtype).switch_on()
    tokens, text = torch.randn(2, 2, 64, 64, device=device, dtype=dtype)
    output = convolution(block(tokens, encoder_hidden_states=text).view(2, 64, 8, 8))
    output.float().square().sum().backward()
    optimizer.step()
    change = torch.nn.utils.parameters_to_vector(weights).detach() - before
    if not (change.isfinite().all() and change.any()):
        raise RuntimeError("the weights did not change, or are not finite")


def _needed(setup: Setup) -> set[str]:
    return {*["bitsandbytes"] * setup.needs_bitsandbytes, *["xformers"] * (setup.attention == "xformers")}


def _failure(setup: Setup, device: torch.device) -> str | None:
    try:
        tiny_step(setup, device)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {summary(error)}"
    return None


def _advice(reason: str) -> str:
    if "torchao" in reason:
        return "peft and torchao do not go together. Run: pip install -U peft"
    if "no kernel image" in reason:
        return f"{_REINSTALL}."
    return "Run `pip install -U diffusers transformers peft accelerate`, and then `nbtrain doctor`."


def _diagnoses(channel: Channel, setup: Setup, installed: list[str]) -> Iterator[events.Diagnosis]:
    device = torch.device(setup.device)
    problem = card_problem(device)
    yield events.Diagnosis(
        "torch build",
        "failed" if problem else "ok",
        problem or f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}",
    )
    if problem:
        return
    reason = _failure(setup, device)
    detail = (
        f"{reason} {_advice(reason)}" if reason else f"LoRA, batch 2, SDPA, AdamW, {setup.precision} on {setup.device}"
    )
    yield events.Diagnosis("training step", "failed" if reason else "ok", detail)
    trials = {
        "bitsandbytes": replace(setup, optimizer="adamw8bit", quantize="nf4"),
        "xformers": replace(setup, attention="xformers"),
    }
    for package in sorted({*channel.broken, *(trials.keys() & installed if not reason else ())}):
        trouble = channel.broken.get(package) or _failure(trials[package], device)
        fix = "Jobs run without it; reinstall it to match torch, or uninstall it."
        yield events.Diagnosis(
            package, "warning" if trouble else "ok", f"{trouble}. {fix}" if trouble else "passed a trial step"
        )
