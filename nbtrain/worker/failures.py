"""Sort a worker's failure by what can be done about it."""

from __future__ import annotations

import re
import traceback

from nbtrain.core.errors import FeatureError, Fp16OverflowError, NbtrainError, UserError, summary
from nbtrain.core.full_disk import DiskFullError, is_disk_full
from nbtrain.events import Failed

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|STATUS_ALLOC_FAILED", re.IGNORECASE)
_LIBRARY = re.compile(r"CUDNN_STATUS_|CUBLAS_STATUS_|unable to find an engine|valid cuDNN algorithm", re.IGNORECASE)


def classify(error: BaseException) -> Failed:
    details = "".join(traceback.format_exception(error))[-3000:]
    text = str(error)
    if isinstance(error, FeatureError):
        return Failed("feature", text, details, error.package)
    if isinstance(error, Fp16OverflowError):
        return Failed("overflow", text, details)
    if isinstance(error, NbtrainError):
        return Failed("user" if isinstance(error, UserError) else "crash", text, details)
    if is_out_of_memory(error):
        return Failed("memory", summary(error), details)
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton")):
        return classify(FeatureError("torch.compile", summary(error)))
    if _LIBRARY.search(text):
        return Failed("library", summary(error), details)
    if "no kernel image is available" in text:
        return Failed(
            "user", "This build of torch has no code for this card. `nbtrain doctor` names a build that has.", details
        )
    if is_disk_full(error):
        return Failed("user", str(DiskFullError()), details)
    advice = "Run `nbtrain doctor`, and include its output if you report this."
    return Failed("crash", f"{type(error).__name__}: {summary(error)}\n{advice}", details)


def is_out_of_memory(error: BaseException) -> bool:
    return type(error).__name__ in ("OutOfMemoryError", "MemoryError") or _OUT_OF_MEMORY.search(str(error)) is not None
