"""Load one component at a time, straight into its dtype and device."""

from __future__ import annotations

import os
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from packaging.version import Version

from nbtrain.errors import UserError
from nbtrain.families import single_file
from nbtrain.families.catalog import Config
from nbtrain.memory import meter
from nbtrain.models.base import Base
from nbtrain.models.downloads import weight_files

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
HOST = torch.device("cpu")


def build(kind: Any, config: Config) -> Any:
    module = kind.from_config(config) if _is_diffusers(kind) else kind(kind.config_class(**config))
    return module.float().eval()


def load(kind: Any, base: Base, part: str, dtype: torch.dtype, device: torch.device) -> Any:
    with meter.uncounted():
        if base.single_file:
            with init_empty_weights():
                module = build(kind, base.configs[part])
            single_file.fill(module, base, part, dtype, device)
        else:
            module = _from_folder(kind, base, part, dtype, device)
    return meter.counted(module.to(device).eval().requires_grad_(False))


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
