"""Count FLOPs, operator launches and waits for the device. It needs only torch, so that it can watch other trainers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

aten = torch.ops.aten
# These start no kernel, though their schemas do not call them views.
_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "scalar_tensor"}
_WAITS = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}


class OperatorCount(TorchDispatchMode):
    """A dispatch mode that counts operators. A launch computes or copies, and a foreach operator counts once."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.waits = 0
        self.launches: Counter[str] = Counter()

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """Leave the operators of a `with` block out of the counts."""
        before = self.flops, self.waits, self.launches.copy()
        yield
        self.flops, self.waits, self.launches = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        self.flops += operator_flops(func, args, kwargs or {}, result)
        if name in _WAITS:
            self.waits += 1
        if func.namespace not in ("prim", "profiler") and not func.is_view and name not in _FREE | _WAITS:
            self.launches[name] += 1
        return result


def operator_flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Return the FLOPs of one operator call, or 0 if torch has no formula for it."""
    # torch's counter knows neither the CPU's attention kernels nor a product in place.
    if func is aten._scaled_dot_product_flash_attention_for_cpu.default:
        return int(sdpa_flop_count(*(tensor.shape for tensor in args[:3])))
    if func is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        return int(sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4])))
    operator = aten.addmm if func is aten.addmm_.default else func.overloadpacket
    count = flop_registry.get(operator)
    if not count:
        return 0
    return int(count(*args, **kwargs, out_val=result))
