"""Classify an exception by what the kernel or the user can do about it."""

from __future__ import annotations

import traceback

from nbtrain.core.errors import FeatureError, Fp16OverflowError, NbtrainError, UserError, summary
from nbtrain.core.full_disk import DiskFullError, is_disk_full
from nbtrain.events import Failed

# Phrases in torch's error messages, in lower case.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "status_alloc_failed")
_CUDA_LIBRARY = ("cudnn_status_", "cublas_status_", "unable to find an engine", "valid cudnn algorithm")


def classify(error: BaseException) -> Failed:
    """Turn an exception into a `Failed` event, whose kind tells the kernel whether it can recover."""
    details = "".join(traceback.format_exception(error))[-3000:]
    text = str(error)
    if isinstance(error, FeatureError):
        return Failed("feature", text, details, error.package)
    if isinstance(error, Fp16OverflowError):
        return Failed("overflow", text, details, code=error.code)
    if isinstance(error, UserError):
        return Failed("user", text, details, code=error.code)
    if isinstance(error, NbtrainError):
        return Failed("crash", text, details, code=error.code)
    if is_out_of_memory(error):
        return Failed("memory", summary(error), details)
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton")):
        return classify(FeatureError("torch.compile", summary(error)))
    if any(phrase in text.lower() for phrase in _CUDA_LIBRARY):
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
    """Return whether an exception means that the device or the host ran out of memory."""
    if type(error).__name__ in ("OutOfMemoryError", "MemoryError"):
        return True
    return any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY)
