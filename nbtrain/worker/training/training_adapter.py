"""Apply the frozen LoRA under which a distilled model is trained. It is no part of any checkpoint or export."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nbtrain.loras.fitting import open_lora
from nbtrain.worker import meter
from nbtrain.worker.context import Context


class TrainingAdapter:
    """The base model's training adapter, if it has one, as a branch beside each of its layers.

    Merging it into the weights would be faster, but would quantise them anew, and could not be undone for previews.
    """

    def __init__(self, context: Context, parts: nn.Module) -> None:
        """Hook into the layers of `parts`. The trained adapter has to be attached already."""
        self.is_on = True
        base = context.family.base
        if base.training_adapter is None:
            return
        assert base.training_adapter.path
        lora = open_lora(base.training_adapter.path, base)
        dtype = torch.bfloat16 if base.is_full_size else torch.float32
        for name in lora.shapes:
            matrices = lora.matrices(name)
            matrices = matrices.with_alpha(matrices.rank)
            with meter.uncounted():
                on_host = [torch.from_numpy(matrix).to(dtype) for matrix in (matrices.down, matrices.up)]
            down, up = (meter.to_device(matrix, context.device) for matrix in on_host)
            parts.get_submodule(name).register_forward_hook(functools.partial(self._add_branch, down, up))

    @contextmanager
    def taken_out(self) -> Iterator[None]:
        """Run the model without the adapter inside a `with` block, as it will be used."""
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    def _add_branch(self, down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if not self.is_on:
            return output
        dtype = output.dtype
        return output + inputs[0].to(dtype) @ down.to(dtype).T @ up.to(dtype).T
