"""Check the installation before any slow work, by running a tiny training step and testing each patch."""

from __future__ import annotations

from dataclasses import replace

import torch
from diffusers.models.attention import BasicTransformerBlock

from nbtrain import events
from nbtrain.core.errors import FeatureError, UserError, summary
from nbtrain.models.base import LoraShape
from nbtrain.planning.hardware import PAGING
from nbtrain.planning.setup import Setup
from nbtrain.tasks import Channel
from nbtrain.worker.adapters import lora
from nbtrain.worker.context import Context
from nbtrain.worker.devices import DTYPES
from nbtrain.worker.failures import is_out_of_memory
from nbtrain.worker.families.storage import Nf4Linear
from nbtrain.worker.optimizers import optimizer_class
from nbtrain.worker.patches.attention import SLICING, slicing_fault
from nbtrain.worker.torch_build import REINSTALL, require_usable_card

_PAGED_WEIGHTS = 2**17  # bitsandbytes pages the state of 100,000 or more


def require_working_setup(channel: Channel, setup: Setup, device: torch.device) -> None:
    """Run a tiny step with every feature that the job uses, and raise an error that names the one that fails."""
    needed = {"bitsandbytes": setup.needs_bitsandbytes, "xformers": setup.attention == "xformers"}
    for package, trouble in channel.broken.items():
        if not needed.get(package):
            channel.emit(events.Notice(f"{package} is installed but does not import ({trouble}), so it is left out."))
    require_usable_card(device)
    reason = tiny_step_error(setup, device)
    if reason is None:
        return

    # Find the cause: turn all optional features off, and then try them one at a time.
    plain = replace(setup, attention="sdpa", quantize="none")
    if "8bit" in setup.optimizer:
        plain = replace(plain, optimizer="adamw")
    if plain_reason := tiny_step_error(plain, device):
        raise UserError(f"A tiny training step failed: {plain_reason}\n{advice(plain_reason)}", code="tiny_step_failed")
    if needed["xformers"]:
        xformers_reason = tiny_step_error(replace(plain, attention="xformers"), device)
        if xformers_reason:
            raise FeatureError("xformers", channel.broken.get("xformers", xformers_reason))
    if setup.optimizer == "paged_adamw8bit" and not tiny_step_error(replace(setup, optimizer="adamw8bit"), device):
        raise FeatureError(PAGING, reason)
    raise FeatureError("bitsandbytes", channel.broken.get("bitsandbytes", reason))


def with_working_patches(context: Context) -> Context:
    """Return the context with every patch disabled whose results differ from the unpatched layers' here."""
    faults = {patch.name: patch.fault(context.device, context.dtype) for patch in context.family.patches}
    if context.setup.sliced_attention:
        faults[SLICING] = slicing_fault(context.device, context.dtype)
    for name, fault in faults.items():
        if fault:
            context.emit(
                events.Notice(
                    f"The stock layers are used in place of {name}, which fail here ({fault}).", code="stock_layers"
                )
            )
    return replace(context, disabled_patches=frozenset(name for name, fault in faults.items() if fault))


def tiny_step_error(setup: Setup, device: torch.device) -> str | None:
    """Run a tiny training step, and return why it failed, or None if it worked."""
    try:
        _tiny_step(setup, device)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {summary(error)}"
    return None


def advice(reason: str) -> str:
    """Return what the user should do about a tiny step that failed for `reason`."""
    if "no kernel image" in reason:
        return f"{REINSTALL}."
    return "Run `pip install -U diffusers transformers accelerate`, and then `nbtrain doctor`."


def _tiny_step(setup: Setup, device: torch.device) -> None:
    """Run two samples through a convolution, attention and a LoRA, and make one optimizer update."""
    dtype = DTYPES[setup.precision]
    block = BasicTransformerBlock(dim=64, num_attention_heads=2, attention_head_dim=32, cross_attention_dim=64)
    convolution = torch.nn.Conv2d(64, 64, 3, padding=1)
    model = torch.nn.ModuleList([block, convolution]).requires_grad_(False).to(device, dtype)
    if setup.quantize == "nf4":
        plain = block.attn1.to_q
        block.attn1.to_q = Nf4Linear(block.attn1.to_q, dtype)
        block.attn1.to_q.load_weight(lambda: plain.weight, device)
    # At this rank the weights are large enough for 8-bit state.
    lora.attach(block, dict.fromkeys(["attn1.to_q", "attn1.to_v"], LoraShape(rank=64, alpha=64)))
    if setup.attention == "xformers":
        block.attn1.set_use_memory_efficient_attention_xformers(True)
    adapters = [torch.nn.init.normal_(weight, std=0.02) for weight in model.parameters() if weight.requires_grad]
    large = torch.zeros(_PAGED_WEIGHTS, device=device, requires_grad=True)
    weights = [*adapters, large]
    before = [weight.detach().clone() for weight in weights]
    optimizer = optimizer_class(setup.optimizer)(weights, lr=1e-3)
    lora.LoraSwitch(model, dtype).switch_on()
    tokens, text = torch.randn(2, 2, 64, 64, device=device, dtype=dtype)
    output = convolution(block(tokens, encoder_hidden_states=text).view(2, 64, 8, 8))
    (output.float().square().sum() + large.sum()).backward()
    optimizer.step()
    changes = [weight.detach() - old for weight, old in zip(weights, before, strict=True)]
    if not all(change.isfinite().all() and change.any() for change in changes):
        raise RuntimeError("the weights did not change, or are not finite")
