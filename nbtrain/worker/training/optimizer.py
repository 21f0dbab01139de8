"""Wrap a job's optimizer, whose state can be on the device, in host RAM, or sharded between processes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nbtrain.worker import meter
from nbtrain.worker.context import Context
from nbtrain.worker.devices import Offloaded, in_chunks, wait_for
from nbtrain.worker.optimizers import optimizer_class

_BLOCK = 256  # values that share one scale in bitsandbytes' 8-bit state
_PRODIGY_SCALARS = ("d", "d_max", "d_numerator", "k")


class Optimizer:
    """The optimizer of all trained weights. Its state is allocated up front, so every step needs the same memory."""

    def __init__(self, weights: Mapping[str, nn.Parameter], context: Context) -> None:
        self.context = context
        self.updates = 0
        if context.setup.offload_optimizer:
            self.chunks = [_Chunk(group, context) for group in in_chunks(weights)]
        else:
            self.chunks = [_Chunk(weights, context)]

    def step(self, rate_factor: float) -> None:
        """Update the weights, at `rate_factor` times the full learning rate."""
        for chunk in self.chunks:
            for group in chunk.optimizer.param_groups:
                group["lr"] = group["full_rate"] * rate_factor
            with chunk.on_device():
                chunk.optimizer.step()
        self.updates += 1

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the state's tensors, one weight at a time. If it is sharded, every process must exhaust this."""
        wait_for(self.context.device)  # the host reads paged state directly
        for chunk in self.chunks:
            states = chunk.read()
            for name in chunk.names:
                yield from self._state_of(name, states.get(name, {}))

    def scalar_state(self) -> dict[str, Any]:
        """Return the part of the state that is not tensors."""
        group = self.chunks[0].optimizer.param_groups[0]
        return {"updates": self.updates, **{key: group[key] for key in _PRODIGY_SCALARS if key in group}}

    @torch.no_grad()
    def load(self, stored: Mapping[str, Tensor], scalar_state: Mapping[str, Any]) -> None:
        """Fill the state in place, converting between 32 and 8 bits if the checkpoint has the other kind."""
        self.updates = scalar_state["updates"]
        group = self.chunks[0].optimizer.param_groups[0]
        group.update({key: scalar_state[key] for key in _PRODIGY_SCALARS if key in scalar_state})
        for chunk in self.chunks:
            with chunk.on_device(), meter.uncounted():
                for name in chunk.states:
                    _load_state(chunk.states[name], stored, name, self.updates)

    def _state_of(self, name: str, state: dict[str, Any]) -> list[tuple[str, Tensor]]:
        setup = self.context.setup
        own = []
        for key, value in state.items():
            if key == "step":
                continue
            # A file's tensors cannot share memory, as the 8-bit code books do.
            if setup.shard_optimizer or _is_code_book(key):
                value = meter.to_host(value)
            own.append((f"{name}.{key}", value))
        if setup.shard_optimizer:
            return self.context.processes.gather(own)
        return own


class _Chunk:
    """A group of weights with an optimizer of its own. Offloaded state moves to the device one chunk at a time."""

    def __init__(self, weights: Mapping[str, nn.Parameter], context: Context) -> None:
        self.names = list(weights)
        self.optimizer = _build(weights, context)
        local = self.optimizer
        if context.setup.shard_optimizer:
            local = self.optimizer.optim  # of this process's shard
        _allocate(local)
        self.states = {name: local.state[weight] for name, weight in weights.items() if weight in local.state}
        self.offloaded = None
        if context.setup.offload_optimizer:
            keys = [(name, key) for name, state in self.states.items() for key in state]
            large = [(name, key) for name, key in keys if key != "step" and not _is_code_book(key)]
            self.offloaded = Offloaded({(name, key): self.states[name].pop(key) for name, key in large}, context.device)

    def read(self) -> dict[str, dict[str, Any]]:
        """Return each weight's state, including any that is offloaded."""
        states = {name: dict(state) for name, state in self.states.items()}
        if self.offloaded:
            for (name, key), tensor in self.offloaded.read().items():
                states[name][key] = tensor
        return states

    @contextmanager
    def on_device(self) -> Iterator[None]:
        if self.offloaded is None:
            yield
            return
        with self.offloaded.on_device() as tensors:
            for name, key in tensors:
                self.states[name][key] = tensors[name, key]
            try:
                yield
            finally:
                for name, key in tensors:
                    del self.states[name][key]


def _build(weights: Mapping[str, nn.Parameter], context: Context) -> Any:
    job = context.job
    setup = context.setup
    by_rate: dict[float, list[nn.Parameter]] = {}
    for name, weight in weights.items():
        rate = job.learning_rate
        if name.startswith("text_encoder") and job.text_encoder_learning_rate:
            rate = job.text_encoder_learning_rate
        by_rate.setdefault(rate, []).append(weight)
    groups = [{"params": some, "lr": rate, "full_rate": rate} for rate, some in by_rate.items()]
    optimizer_name = setup.optimizer
    if setup.offload_optimizer:  # offloaded state has nothing left to page
        optimizer_name = optimizer_name.removeprefix("paged_")
    kind = optimizer_class(optimizer_name)
    if not setup.shard_optimizer:
        return kind(groups, weight_decay=job.weight_decay)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(groups, kind, lr=job.learning_rate, weight_decay=job.weight_decay)  # type: ignore[arg-type]


def _is_code_book(key: str) -> bool:
    return key.startswith("qmap")


@torch.no_grad()
def _allocate(optimizer: Any) -> None:
    """Create the state that the optimizer would otherwise create in its first step."""
    for group_index, group in enumerate(optimizer.param_groups):
        for index, weight in enumerate(group["params"]):
            if hasattr(optimizer, "init_state"):
                optimizer.init_state(group, weight, group_index, index)
            else:
                moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
                optimizer.state[weight] = {"step": weight.new_zeros(()), **moments}
            if "d0" in group:  # Prodigy also keeps the initial weights
                optimizer.state[weight] |= {
                    "s": torch.zeros_like(weight).flatten(),
                    "p0": weight.detach().flatten().clone(),
                }


def _load_state(state: dict[str, Any], stored: Mapping[str, Tensor], name: str, updates: int) -> None:
    if "step" not in state:  # Muon's or Adafactor's, which have one form
        for key, value in state.items():
            value.copy_(stored[f"{name}.{key}"])
        return
    if isinstance(state["step"], Tensor):
        state["step"].fill_(updates)
    else:
        state["step"] = updates
    for key in state.keys() & {"s", "p0"}:
        state[key].copy_(stored[f"{name}.{key}"])
    for moment in (1, 2):
        _load_moment(state, moment, stored, name)


def _load_moment(state: dict[str, Any], moment: int, stored: Mapping[str, Tensor], name: str) -> None:
    """Load Adam's first or second moment. torch and bitsandbytes name it differently, and either may have saved it."""
    torch_key = "exp_avg" if moment == 1 else "exp_avg_sq"
    keys = (torch_key, f"state{moment}")
    target = next(state[key] for key in keys if key in state)
    values = next(stored[f"{name}.{key}"] for key in keys if f"{name}.{key}" in stored)
    scale_key = f"absmax{moment}"
    book_key = f"qmap{moment}"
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
