"""Attach LoRA adapters with peft, and name their weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from nbtrain.core.errors import UserError
from nbtrain.core.job import Job
from nbtrain.worker.families.family import Family
from nbtrain.worker.seeds import generator_for
from nbtrain.worker.tensorfiles import TensorFiles

_FILE_SUFFIXES = {
    "kohya": {"A.weight": "lora_down.weight", "B.weight": "lora_up.weight", "magnitude_vector.weight": "dora_scale"},
    "peft": {"A.weight": "lora_A.weight", "B.weight": "lora_B.weight", "magnitude_vector.weight": "dora_scale"},
}


def attach(module: nn.Module, paths: list[str], job: Job) -> None:
    """The adapter's weights are fp32, whatever the base's are. `Lora` runs them."""
    config = LoraConfig(r=job.rank, lora_alpha=job.alpha, target_modules=paths, use_dora=job.dora)  # type: ignore[arg-type]
    inject_adapter_in_model(config, module)
    for weight in trainable(module).values():
        weight.data = weight.data.float()


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {stable_name(name): weight for name, weight in module.named_parameters() if weight.requires_grad}


def stable_name(name: str) -> str:
    """A weight's name without the levels that peft and some versions of transformers add."""
    return re.sub(r"\.(text_model|default)(?=\.)", "", name)


def file_key(family: Family, name: str) -> str:
    """The key in an exported file for a weight's stable name."""
    part, _, rest = name.partition(".")
    path, _, suffix = rest.rpartition(".lora_")
    return f"{family.adapter_name(part, path)}.{_FILE_SUFFIXES[family.base.spec.lora_layout][suffix]}"


@torch.no_grad()
def initialise(weights: Mapping[str, Tensor], family: Family, job: Job) -> None:
    for name, weight in weights.items():
        if name.endswith("lora_A.weight"):
            weight.copy_(torch.randn(weight.shape, generator=generator_for(job.seed, "adapter", name)) / job.rank)
    if job.init_lora and Path(job.init_lora).exists():  # a resumed run may have left the file behind
        load_file(Path(job.init_lora), weights, family, job)


@torch.no_grad()
def load_file(file: Path, named_weights: Mapping[str, Tensor], family: Family, job: Job) -> None:
    """Fill adapters from a file in the family's layout, keeping its strength whatever the job's alpha."""
    stored = TensorFiles([file])
    weights = {file_key(family, name): weight for name, weight in named_weights.items()}
    if unmatched := [key for key in stored if key not in weights and not key.endswith(".alpha")]:
        raise UserError(
            f"{file.name} has {len(unmatched)} weights that this job has no place for, such as {unmatched[0]}. "
            "Match the job's model, targets and train_text_encoder to the file."
        )
    for key in weights.keys() & stored.keys():
        tensor, weight = stored[key].float(), weights[key]
        if key.endswith(".dora_scale") and tensor.numel() == weight.numel():
            tensor = tensor.reshape(weight.shape)
        if tensor.shape != weight.shape:
            raise UserError(
                f"{file.name}'s {key} is {list(tensor.shape)}, not {list(weight.shape)}. Match the job's model and rank"
                " to the file."
            )
        if key.endswith(("lora_up.weight", "lora_B.weight")):
            alpha = key.rpartition(".lora_")[0] + ".alpha"
            tensor = tensor * ((stored[alpha].item() if alpha in stored else job.rank) / job.alpha)
        weight.copy_(tensor)
