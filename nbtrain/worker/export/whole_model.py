"""Write a fine-tuned model, or a base with a LoRA merged in. Only one component is in RAM at a time."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nbtrain.core.files import read_json, write_json
from nbtrain.models.downloads import component_files
from nbtrain.settings.private import config_without_paths, is_config
from nbtrain.worker.adapters.weights import stable_name
from nbtrain.worker.context import Context
from nbtrain.worker.devices import HOST
from nbtrain.worker.export import metadata
from nbtrain.worker.families import single_file
from nbtrain.worker.tensorfiles import stream_tensors


def write_folder(context: Context, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Write the trained model as a diffusers folder."""
    base = context.family.base
    assert base.folder
    index: dict[str, Any] = {
        **base.spec.pipeline_defaults,
        **base.configs.get("pipeline", {}),
        "_class_name": base.pipeline,
    }
    for part in base.spec.weighted_parts:
        module = _trained(context, weights, part)
        # diffusers corrects old configs as it loads them, but would take this one for a current config.
        if corrections := base.spec.corrections(base.configs).get(part):
            module.register_to_config(**corrections)
        module.save_pretrained(folder / part)
        index[part] = [type(module).__module__.partition(".")[0], type(module).__name__]
        del module
    for part in base.spec.tokenizers:
        _copy_part(base.folder / part, folder / part)
        index[part] = ["transformers", "CLIPTokenizer"]
    # A LoRA job that ran without the checker has not downloaded it.
    if base.has_safety_checker and (base.folder / "safety_checker").is_dir():
        for part in ("safety_checker", "feature_extractor"):
            _copy_part(base.folder / part, folder / part)
    else:
        index |= {key: value for key, value in base.spec.pipeline_defaults.items() if "force" not in key}
    write_json(folder / "scheduler" / "scheduler_config.json", base.configs["scheduler"])
    index["scheduler"] = ["diffusers", base.configs["scheduler"]["_class_name"]]
    write_json(folder / "model_index.json", index)
    for file in filter(is_config, sorted(folder.rglob("*.json"))):
        _make_portable(file)


def write_single_file(context: Context, weights: Mapping[str, Tensor], file: Path) -> None:
    """Write the trained model as one checkpoint file, with Stable Diffusion's original weight names."""
    base = context.family.base

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for part in base.spec.weighted_parts:
            yield from single_file.original_tensors(_trained(context, weights, part), base, part)
        # Image UIs look for these empty tensors.
        if base.prediction_type == "v_prediction":
            yield "v_pred", torch.empty(0)
        if base.configs["scheduler"].get("rescale_betas_zero_snr"):
            yield "ztsnr", torch.empty(0)

    stream_tensors(tensors(), file, metadata.of_model(context))


def _trained(context: Context, weights: Mapping[str, Tensor], part: str) -> Any:
    """Load one part on the host, and put the checkpoint's weights into it."""
    dtype = torch.float16
    if context.setup.precision == "fp32" and not context.family.base.is_full_size:
        dtype = torch.float32
    module = context.family.load(part, dtype, HOST)
    adapted = context.adapter.read_checkpoint(weights)
    for name, parameter in module.named_parameters(prefix=part):
        name = stable_name(name)
        layer = name.removesuffix(".weight")
        if name in weights:
            parameter.data = weights[name].to(parameter.dtype)
        elif layer in adapted:
            context.adapter.merge(parameter, adapted[layer])
    return module


def _copy_part(source: Path, target: Path) -> None:
    target.mkdir()
    for name in component_files([file.name for file in source.iterdir() if file.is_file()], with_weights=True):
        # Without its variant's tag, a file is found by a plain from_pretrained.
        shutil.copyfile(source / name, target / name.replace(".fp16.", "."))


def _make_portable(file: Path) -> None:
    """Drop this machine's paths, and the stored dtype, which transformers would follow and diffusers would not."""
    config = config_without_paths(read_json(file))
    config.pop("torch_dtype", None)
    if "model_type" in config:
        config["dtype"] = "float32"
    write_json(file, config)
