"""Write a LoRA that was made from others. No file is ever replaced."""

from __future__ import annotations

import errno
import os
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from nbtrain.core.files import file_digest, files_under, flush, numbered, scratch_beside, sweep_abandoned, write_json
from nbtrain.loras import layouts
from nbtrain.loras.layouts import Arrays, LoraLayout
from nbtrain.loras.matrices import Adapters
from nbtrain.loras.privacy import without_private_metadata
from nbtrain.loras.starting import usual_shape
from nbtrain.loras.stored import PEFT_CONFIG, PEFT_METADATA, PEFT_WEIGHTS
from nbtrain.models.base import Base
from nbtrain.models.header import sort_metadata

# Metadata about the original file, which is no longer true of one that is made from it.
_OUTDATED_PREFIXES = ("sshs_", "modelspec.hash", "ss_network_", PEFT_METADATA)
_MAX_FP16 = float(np.finfo(np.float16).max)


def write_lora(
    adapters: Adapters, base: Base, layout: LoraLayout, path: Path, about: dict[str, str], half: bool
) -> Path:
    """Write a LoRA to `path`, or to the next free name if that holds something else, and return where it went.

    Its metadata is what is still true, and not private, of `about`. With `half`, the matrices are stored in fp16.
    """
    sweep_abandoned(path.parent)
    usual = usual_shape([adapter.shape for adapter in adapters.values()])
    metadata = dict(base.spec.lora_metadata)
    for key, text in without_private_metadata(about).items():
        if not key.startswith(_OUTDATED_PREFIXES):
            metadata[key] = text
    metadata["format"] = "pt"
    metadata["ss_network_dim"] = str(usual.rank)

    with scratch_beside(path) as scratch:
        if layout == "kohya":
            metadata["ss_network_module"] = "networks.lora"
            metadata["ss_network_alpha"] = str(usual.alpha)
            _save(layouts.in_kohyas(adapters, base), scratch, metadata, half)
        elif layout == "diffusers":
            arrays, layout_metadata = layouts.in_diffusers(adapters)
            _save(arrays, scratch, metadata | layout_metadata, half)
        else:
            for part, of_part in layouts.by_part(adapters).items():
                # In transformers 5, only SDXL's second encoder has a text_model module.
                if part == "text_encoder":
                    of_part = {name.removeprefix("text_model."): adapter for name, adapter in of_part.items()}
                write_json(scratch / part / PEFT_CONFIG, layouts.peft_config(of_part))
                _save(layouts.in_pefts(of_part, "base_model.model"), scratch / part / PEFT_WEIGHTS, metadata, half)

        for target in numbered(path):
            if not os.path.lexists(target) or _content(target) == _content(scratch):
                break
        if not target.exists():
            flush(scratch)
            scratch.replace(target)
    return target


def _save(arrays: Arrays, file: Path, metadata: dict[str, str], half: bool) -> None:
    tensors: Arrays = {}
    for key, values in arrays.items():
        is_matrix = key.endswith(".weight") and "magnitude" not in key
        if half and is_matrix and np.abs(values).max() < _MAX_FP16:
            tensors[key] = np.asarray(values, np.float16, order="C")
        else:
            tensors[key] = np.asarray(values, np.float32, order="C")
    try:
        save_file(tensors, file, metadata)
    except SafetensorError as error:  # its I/O errors are not OSErrors
        raise OSError(errno.EIO, str(error)) from None
    sort_metadata(file)
    file.chmod(0o666 & file.parent.stat().st_mode)  # as readable as its folder


def _content(path: Path) -> dict[Path, str]:
    return {file.relative_to(path): file_digest(file) for file in files_under(path)}
