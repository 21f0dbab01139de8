"""Multiply by a frozen int8 weight without expanding it. The other factor is rounded to int8, one row at a time."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

ROW_MULTIPLE = 32
"""cuBLAS takes int8 rows in whole tiles. A product with fewer rows than this is not worth rounding."""
COLUMN_MULTIPLE = 8
_LARGEST = 127


def product(rows: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    """Return `rows @ (values * scales).T` in fp32. `scales` has one for each row of `values`."""
    return _rounded_product(rows, values).mul_(scales.T)


def input_gradient(gradient: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    """Return `gradient @ (values * scales)` in fp32."""
    # The fast kernels read both factors along the summed dimension, so the weight is transposed in memory.
    return _rounded_product(gradient * scales.T, values.T.contiguous())


def works_on(device: torch.device) -> bool:
    """Return whether torch can multiply int8 matrices on this device."""
    ones = torch.ones(ROW_MULTIPLE, ROW_MULTIPLE, dtype=torch.int8, device=device)
    try:
        torch._int_mm(ones, ones.T)
    except RuntimeError:
        return False
    return True


def _rounded_product(rows: Tensor, values: Tensor) -> Tensor:
    """Return `rows @ values.T`. A row that is not finite stays so, through its scale."""
    scale = vector_norm(rows, torch.inf, dim=1, keepdim=True).float().clamp(min=torch.finfo().tiny) / _LARGEST
    rounded = (rows / scale).round_().to(torch.int8)
    padded = functional.pad(rounded, (0, 0, 0, -len(rows) % ROW_MULTIPLE))
    return torch._int_mm(padded, values.T)[: len(rows)] * scale
