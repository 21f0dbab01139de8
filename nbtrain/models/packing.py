"""Tell from a file's header how each of its matrices is quantised, if at all."""

from __future__ import annotations

import math
from collections import Counter
from enum import StrEnum

from nbtrain.core.errors import UserError
from nbtrain.core.families.small_files import Packing
from nbtrain.models import gguf_header
from nbtrain.models.header import Header

NF4_STATE = ".quant_state.bitsandbytes__nf4"
_FLOATS = ("F64", "F32", "F16", "BF16")
_FP8 = ("F8_E4M3", "F8_E5M2")
# Those that diffusers decodes.
_GGUF_KINDS = ("Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "Q3_K", "Q2_K", "IQ4_NL", "IQ4_XS")
# Tensors that only the formats which nbtrain does not read have beside a weight.
_OTHER_MARKS = ("pre_quant_scale", "weight_s_rel", "weight_s_channel", "weight_codebook", "SCB", "wscales", "qweight")
_EMBEDDINGS = ("embed_tokens", "token_embd", "shared.", "lm_head", "output.weight")


class Form(StrEnum):
    """A format of one matrix. The values appear in messages."""

    PLAIN = "16-bit"
    FP8 = "fp8"
    INT8 = "int8"
    NF4 = "NF4"
    NVFP4 = "NVFP4"
    GGUF = "GGUF"


_BITS = {Form.PLAIN: 16.0, Form.FP8: 8.0, Form.INT8: 8.0, Form.NF4: 4.5, Form.NVFP4: 6.0}


def scale_name(header: Header, name: str) -> str | None:
    """Return the name of the tensor that a weight is multiplied by, under ComfyUI's new mark or its old one."""
    if not name.endswith(".weight"):
        return None
    layer = name.removesuffix("weight")
    for scale in (f"{layer}weight_scale", f"{layer}scale_weight"):
        if scale in header.shapes:
            return scale
    return None


def form_of(header: Header, name: str) -> Form | None:
    """Return the format of a tensor, or None if nbtrain does not read it."""
    dtype = header.dtypes[name]
    layer = name.removesuffix("weight")
    if any(layer + mark in header.shapes for mark in _OTHER_MARKS):
        return None
    if dtype in _FLOATS:
        return Form.PLAIN
    if dtype in _GGUF_KINDS:
        return Form.GGUF
    if name + NF4_STATE in header.shapes:
        return Form.NF4
    scale = scale_name(header, name)
    if scale is None:
        return Form.FP8 if dtype in _FP8 else None
    if dtype == "U8" and f"{scale}_2" in header.shapes:
        return Form.NVFP4
    has_one_scale_a_row = math.prod(header.shapes[scale]) in (1, header.shapes[name][0])
    if not has_one_scale_a_row or header.dtypes[scale] not in _FLOATS:
        return None
    if dtype in _FP8:
        return Form.FP8
    if dtype == "I8":
        return Form.INT8
    return None


def value_count(header: Header, name: str) -> int:
    """Return the number of values that a tensor stands for."""
    count = math.prod(header.shapes[name])
    if form_of(header, name) in (Form.NF4, Form.NVFP4):
        return 2 * count  # two to a byte
    return count


def packing_of(header: Header, label: str) -> Packing:
    """Return how a file keeps its matrices. Raise `UserError` if any is in a format that nbtrain does not read."""
    values: Counter[Form] = Counter()
    bits = 0.0
    for name, shape in header.shapes.items():
        is_matrix = len(shape) == 2 and name.endswith((".weight", ".qweight"))
        if not is_matrix:
            continue
        form = form_of(header, name)
        if form is None:
            raise unknown_format(label, name, header.dtypes[name])
        if any(word in name for word in _EMBEDDINGS):  # they are loaded in 16 bits, or not at all
            continue
        count = value_count(header, name)
        values[form] += count
        bits += count * _bits_each(form, header.dtypes[name])
    total = values.total()
    del values[Form.PLAIN]
    if not values:
        return Packing()
    [(usual, _)] = values.most_common(1)
    return Packing(str(usual), bits / total)


def unknown_format(label: str, name: str, kind: str) -> UserError:
    """Return the error for a weight that is quantised in a way that nbtrain does not read."""
    return UserError(
        f"{label} keeps {name} in a quantised form that nbtrain does not read ({kind}). Use the model's bf16, fp8,"
        " int8, NF4 or GGUF file.",
        code="unknown_quantisation",
    )


def _bits_each(form: Form, dtype: str) -> float:
    if form is Form.GGUF:
        values, block_bytes = gguf_header.block_of(dtype)
        return 8 * block_bytes / values
    return _BITS[form]
