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

_OUTDATED = ("sshs_", "modelspec.hash", "ss_network_", PEFT_METADATA)
_LARGEST_HALF = float(np.finfo(np.float16).max)


def write_lora(
    adapters: Adapters, base: Base, layout: LoraLayout, path: Path, about: dict[str, str], half: bool
) -> Path:
    """Write a LoRA under `path`, or under the next free name if that holds anything but this very LoRA.

    Of `about`, its metadata gets what is still true and not private.
    """
    sweep_abandoned(path.parent)
    about = without_private_metadata(about)
    usual = usual_shape([one.shape for one in adapters.values()])
    about = base.spec.lora_metadata | {key: text for key, text in about.items() if not key.startswith(_OUTDATED)}
    about |= {"format": "pt", "ss_network_dim": str(usual.rank)}
    with scratch_beside(path) as aside:
        if layout == "kohya":
            own = {"ss_network_module": "networks.lora", "ss_network_alpha": str(usual.alpha)}
            _save(layouts.in_kohyas(adapters, base), aside, about | own, half)
        elif layout == "diffusers":
            arrays, own = layouts.in_diffusers(adapters)
            _save(arrays, aside, about | own, half)
        else:
            for part, of_part in layouts.by_part(adapters).items():
                # transformers 5 keeps that level only in SDXL's second encoder.
                if part == "text_encoder":
                    of_part = {name.removeprefix("text_model."): one for name, one in of_part.items()}
                write_json(aside / part / PEFT_CONFIG, layouts.peft_config(of_part))
                _save(layouts.in_pefts(of_part, "base_model.model"), aside / part / PEFT_WEIGHTS, about, half)
        path = next(name for name in numbered(path) if not os.path.lexists(name) or _content(name) == _content(aside))
        if not path.exists():
            flush(aside)
            aside.replace(path)
    return path


def _save(arrays: Arrays, file: Path, metadata: dict[str, str], half: bool) -> None:
    def stored(key: str, values: np.ndarray) -> np.ndarray:
        is_half = half and key.endswith(".weight") and "magnitude" not in key and np.abs(values).max() < _LARGEST_HALF
        return np.asarray(values, np.float16 if is_half else np.float32, order="C")

    try:
        save_file({key: stored(key, values) for key, values in arrays.items()}, file, metadata)
    except SafetensorError as error:  # its I/O errors are no OSError
        raise OSError(errno.EIO, str(error)) from None
    sort_metadata(file)
    file.chmod(0o666 & file.parent.stat().st_mode)


def _content(path: Path) -> dict[Path, str]:
    return {file.relative_to(path): file_digest(file) for file in files_under(path)}
