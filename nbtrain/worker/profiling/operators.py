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
    """A launch is an operator that computes or copies. One that handles a list of tensors counts once."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.waits = 0
        self.launches: Counter[str] = Counter()

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        before = self.flops, self.waits, self.launches.copy()
        yield
        self.flops, self.waits, self.launches = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        self.flops += operator_flops(func, args, kwargs or {}, result)
        self.waits += name in _WAITS
        if func.namespace not in ("prim", "profiler") and not func.is_view and name not in _FREE | _WAITS:
            self.launches[name] += 1
        return result


def operator_flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    # torch's counter knows neither the CPU's attention kernels nor a product in place.
    if func is aten._scaled_dot_product_flash_attention_for_cpu.default:
        return int(sdpa_flop_count(*(tensor.shape for tensor in args[:3])))
    if func is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        return int(sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4])))
    count = flop_registry.get(aten.addmm if func is aten.addmm_.default else func.overloadpacket)
    return int(count(*args, **kwargs, out_val=result)) if count else 0
