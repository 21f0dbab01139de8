"""AdamW in each of its forms, and Prodigy, with the state on the device, in host RAM, or split between processes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nbtrain.planning.setup import OFFLOAD_CHUNK
from nbtrain.worker import meter
from nbtrain.worker.context import Context

_BLOCK = 256  # values that share one scale in bitsandbytes' 8-bit state
_PRODIGY_NUMBERS = ("d", "d_max", "d_numerator", "k")


def optimizer_class(name: str) -> Callable[..., Any]:
    if name == "adamw":
        return functools.partial(torch.optim.AdamW, fused=True)
    if name == "prodigy":
        from prodigyopt import Prodigy

        return functools.partial(Prodigy, betas=(0.9, 0.99), use_bias_correction=True, safeguard_warmup=True)
    import bitsandbytes

    return {"adamw8bit": bitsandbytes.optim.AdamW8bit, "paged_adamw8bit": bitsandbytes.optim.PagedAdamW8bit}[name]


class Optimizer:
    """All state exists from the start, so the first step needs as much memory as any other."""

    def __init__(self, weights: Mapping[str, nn.Parameter], context: Context) -> None:
        self.context, self.weights = context, weights
        self.updates = 0
        self.states: dict[Tensor, dict[str, Any]] = {}
        # Offloaded state visits the device one chunk at a time, and each chunk has an optimizer of its own.
        self.parts = [self._build(names) for names in _chunks(weights, context.setup.offload_optimizer)]

    def step(self, rate_factor: float) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = group["full_rate"] * rate_factor
            self._move(part, lambda tensor: meter.to_device(tensor, self.context.device))
            part.step()
            self._move(part, meter.to_host)
        self.updates += 1

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """The whole state, one weight at a time. If it is sharded, every process has to run through this."""
        for name, weight in self.weights.items():
            own = [(f"{name}.{key}", value) for key, value in self.states.get(weight, {}).items() if key != "step"]
            if self.context.setup.shard_optimizer:
                own = self.context.processes.gather([(key, meter.to_host(value)) for key, value in own])
            # The 8-bit code books are shared between weights, which a file does not allow.
            yield from ((key, value.clone() if ".qmap" in key else value) for key, value in own)

    def numbers(self) -> dict[str, Any]:
        """The state that is not tensors."""
        group = self.parts[0].param_groups[0]
        return {"updates": self.updates, **{key: group[key] for key in _PRODIGY_NUMBERS if key in group}}

    @torch.no_grad()
    def load(self, stored: Mapping[str, Tensor], numbers: Mapping[str, Any]) -> None:
        """Fill the state in place, converting between 32 and 8 bits if the checkpoint has the other kind."""
        self.updates = updates = numbers["updates"]
        self.parts[0].param_groups[0].update({key: numbers[key] for key in _PRODIGY_NUMBERS if key in numbers})
        for name, weight in self.weights.items():
            if not (state := self.states.get(weight)):
                continue
            state["step"] = state["step"].fill_(updates) if isinstance(state["step"], Tensor) else updates
            for key in state.keys() & {"s", "p0"}:
                state[key].copy_(stored[f"{name}.{key}"])
            for moment in (1, 2):
                with meter.uncounted():
                    _load_moment(state, moment, stored, name)

    def _build(self, names: list[str]) -> Any:
        job, setup = self.context.job, self.context.setup
        by_rate: dict[float, list[nn.Parameter]] = {}
        for name in names:
            rate = job.text_encoder_learning_rate if name.startswith("text_encoder") else None
            by_rate.setdefault(rate or job.learning_rate, []).append(self.weights[name])
        groups = [{"params": weights, "lr": rate, "full_rate": rate} for rate, weights in by_rate.items()]
        kind = optimizer_class(setup.optimizer)
        if setup.shard_optimizer:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            part = ZeroRedundancyOptimizer(groups, kind, lr=job.learning_rate, weight_decay=job.weight_decay)  # type: ignore[arg-type]
        else:
            part = kind(groups, weight_decay=job.weight_decay)
        local = part.optim if setup.shard_optimizer else part
        _allocate(local)
        self.states.update(local.state)
        self._move(part, meter.to_host)
        return part

    def _move(self, part: Any, move: Callable[[Tensor], Tensor]) -> None:
        if self.context.setup.offload_optimizer:
            for state in getattr(part, "optim", part).state.values():
                state.update({key: move(value) for key, value in state.items() if isinstance(value, Tensor)})


def _chunks(weights: Mapping[str, Tensor], small: bool) -> Iterator[list[str]]:
    limit = OFFLOAD_CHUNK * sum(weight.numel() for weight in weights.values()) if small else float("inf")
    names: list[str] = []
    size = 0
    for name, weight in weights.items():
        if names and size + weight.numel() > limit:
            yield names
            names, size = [], 0
        names.append(name)
        size += weight.numel()
    yield names


@torch.no_grad()
def _allocate(optimizer: Any) -> None:
    for group_index, group in enumerate(optimizer.param_groups):
        for index, weight in enumerate(group["params"]):
            if hasattr(optimizer, "init_state"):
                optimizer.init_state(group, weight, group_index, index)
            else:
                moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
                optimizer.state[weight] = {"step": weight.new_zeros(()), **moments}
            if "d0" in group:  # Prodigy also keeps where it began
                optimizer.state[weight] |= {
                    "s": torch.zeros_like(weight).flatten(),
                    "p0": weight.detach().flatten().clone(),
                }


def _load_moment(state: dict[str, Any], moment: int, stored: Mapping[str, Tensor], name: str) -> None:
    keys = (("exp_avg", "exp_avg_sq")[moment - 1], f"state{moment}")
    target = next(state[key] for key in keys if key in state)
    values = next(stored[f"{name}.{key}"] for key in keys if f"{name}.{key}" in stored)
    scale_key, book_key = f"absmax{moment}", f"qmap{moment}"
    if values.dtype == torch.uint8:
        scales = stored[f"{name}.{scale_key}"]
        if target.dtype == torch.uint8:
            state[scale_key].copy_(scales)
        else:
            values = (
                stored[f"{name}.{book_key}"][values.flatten().int()]
                * scales.repeat_interleave(_BLOCK)[: values.numel()]
            )
    elif target.dtype == torch.uint8:
        from bitsandbytes.functional import quantize_blockwise

        values, scaling = quantize_blockwise(values, code=state[book_key].cpu(), blocksize=_BLOCK)
        state[scale_key].copy_(scaling.absmax)
    target.copy_(values.view(target.shape))
