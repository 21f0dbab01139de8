"""Load one component at a time, straight into its dtype and device."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from packaging.version import Version

from nbtrain.core.errors import UserError
from nbtrain.models.base import Base
from nbtrain.models.downloads import weight_files
from nbtrain.worker import meter
from nbtrain.worker.families import streaming
from nbtrain.worker.families.family import Family, Storage, Tensors

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
HOST = torch.device("cpu")


class Parts(Family):
    """The start of every family: it builds and loads the parts in `classes`, and tokenizes in the usual way."""

    classes: Mapping[str, Any]

    def __init__(self, base: Base) -> None:
        self.base = base

    def build(self, part: str) -> Any:
        kind, config = self.classes[part], self.base.configs[part]
        module = kind.from_config(config) if _is_diffusers(kind) else kind(kind.config_class(**config))
        return module.float().eval()

    def load(self, part: str, dtype: torch.dtype, device: torch.device, storage: Storage = "plain") -> Any:
        base = self.base
        if not (base.single_file or storage == "nf4" or part in base.spec.large_parts):
            return load(self.classes[part], base, part, dtype, device)
        with meter.uncounted():
            module = streaming.empty(self, part, dtype, storage)
            self.trim(part, module)
            streaming.fill(module, base, part, device)
        return meter.counted(module.to(device))

    def trim(self, part: str, module: Any) -> None:
        """Drop what is never run from a part that is about to be streamed in."""

    @functools.cached_property
    def tokenizers(self) -> dict[str, Any]:
        assert self.base.folder
        names = zip(self.base.spec.text_encoders, self.base.spec.tokenizers, strict=True)
        return {part: _tokenizer(self.classes[part], self.base.folder / name) for part, name in names}

    def tokenize(self, captions: list[str]) -> Tensors:
        tokens = {}
        for part, tokenizer in self.tokenizers.items():
            fixed = self.base.spec.token_lengths.get(part)
            length = fixed or min(tokenizer.model_max_length, self.base.token_length(part))
            tokens[part] = tokenizer(
                captions, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            ).input_ids
        return tokens

    def unconditional(self, empty: Tensors) -> Tensors:
        return empty


def load(kind: Any, base: Base, part: str, dtype: torch.dtype, device: torch.device) -> Any:
    """With its library's own loader, from a diffusers folder."""
    with meter.uncounted():
        module = _from_folder(kind, base, part, dtype, device)
    return meter.counted(module.to(device).eval().requires_grad_(False))


def _tokenizer(encoder: Any, folder: Path) -> Any:
    # Old CLIP folders do not always name their tokenizer's class.
    kind = transformers.CLIPTokenizer if encoder.__name__.startswith("CLIP") else transformers.AutoTokenizer
    return kind.from_pretrained(folder)


def _from_folder(kind: Any, base: Base, part: str, dtype: torch.dtype, device: torch.device) -> Any:
    assert base.folder
    files, variant = weight_files(os.listdir(base.folder / part))
    # diffusers before 0.43 ignores `dtype`, and later versions warn about `torch_dtype`.
    older = _is_diffusers(kind) and Version(diffusers.__version__).release < (0, 43)
    module, findings = kind.from_pretrained(
        base.folder / part,
        variant=variant,
        use_safetensors=".safetensors" in files[0],
        device_map=None if device == HOST else {"": device},
        output_loading_info=True,
        **{"torch_dtype" if older else "dtype": dtype},
    )
    if missing := sorted(findings["missing_keys"]):
        raise UserError(
            f"{base.folder / part} lacks {len(missing)} weights, such as {missing[0]}. Download the model again."
        )
    return module


def _is_diffusers(kind: Any) -> bool:
    return issubclass(kind, diffusers.ModelMixin)


def set_tile(vae: Any, pixels: int) -> Any:
    vae.use_tiling = pixels > 0
    if pixels:
        vae.tile_sample_min_size = pixels
        vae.tile_latent_min_size = pixels >> (len(vae.config.block_out_channels) - 1)
    return vae
