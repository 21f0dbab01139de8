"""Compute attention in slices of queries, for Apple GPUs and emulated bf16.

There torch has no fused kernel, and keeps every score for the backward pass. For an SD1.5 LoRA, the scores take more
memory than everything else together. Here each slice is recomputed in the backward pass instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nbtrain.planning.setup import ATTENTION_SLICE
from nbtrain.worker.patches.patch import fault_of

SLICING = "sliced attention"
_stock = functional.scaled_dot_product_attention


@contextmanager
def sliced_attention() -> Iterator[None]:
    """Replace torch's attention function inside a `with` block.

    diffusers and transformers look that function up at every call, so this reaches all their layers.
    """
    functional.scaled_dot_product_attention = functools.partial(_in_slices, ATTENTION_SLICE)  # type: ignore[assignment]
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = _stock


def slicing_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why sliced attention cannot be used on this device, or None if it matches torch's."""

    def results(attend: Any) -> list[Tensor]:
        inputs = torch.randn(3, 2, 2, 20, 8, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        with torch.enable_grad():
            output = attend(*inputs.requires_grad_())
            output.float().square().sum().backward()
        assert inputs.grad is not None
        return [output.detach(), inputs.grad]

    return fault_of(lambda: (results(_stock), results(functools.partial(_in_slices, 500))))


def _in_slices(
    max_scores: int, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    if options.get("is_causal") or (attn_mask is not None and attn_mask.shape[-2] > 1):
        return _stock(query, key, value, attn_mask, **options)  # a text encoder's, which is short
    attend: Callable[..., Tensor] = functools.partial(_stock, **options)
    if torch.is_grad_enabled():
        attend = functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    rows = max(1, max_scores // (query.shape[:-2].numel() * key.shape[-2]))
    return torch.cat([attend(some, key, value, attn_mask) for some in query.split(rows, dim=-2)], dim=-2)
