"""Build and load parts with their own libraries' loaders."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from nbtrain.core.errors import UserError
from nbtrain.core.families.spec import Config
from nbtrain.models.base import Base
from nbtrain.models.downloads import weight_files
from nbtrain.worker import meter


def from_config(kind: Any, config: Config) -> Any:
    """Build a diffusers or transformers model of class `kind`, in fp32 and in eval mode."""
    if issubclass(kind, diffusers.ModelMixin):
        return kind.from_config(config).float().eval()
    return kind(kind.config_class(**config)).float().eval()


def from_folder(kind: Any, base: Base, part: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Load a frozen part from a diffusers folder, straight into its dtype and device."""
    assert base.folder
    files, variant = weight_files(os.listdir(base.folder / part))
    with meter.uncounted():
        module, findings = kind.from_pretrained(
            base.folder / part,
            variant=variant,
            use_safetensors=".safetensors" in files[0],
            # The loaders upload without waiting, and an Apple GPU would read their temporaries after they are freed.
            device_map={"": device} if device.type == "cuda" else None,
            output_loading_info=True,
            dtype=dtype,
        )
    if missing := sorted(findings["missing_keys"]):
        raise UserError(
            f"{base.folder / part} lacks {len(missing)} weights, such as {missing[0]}. Download the model again."
        )
    return meter.counted(module.to(device).eval().requires_grad_(False))


def tokenizer(encoder: Any, folder: Path) -> Any:
    """Load the tokenizer in `folder` for a text encoder of the class `encoder`."""
    if encoder.__name__.startswith("CLIP"):  # old CLIP folders do not always name their tokenizer's class
        return transformers.CLIPTokenizer.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)
