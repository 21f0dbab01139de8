"""Name the trained weights, and fill adapters from a seed or a file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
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


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {stable_name(name): weight for name, weight in module.named_parameters() if weight.requires_grad}


def stable_name(name: str) -> str:
    """A weight's name without the level that some versions of transformers add."""
    return name.replace(".text_model.", ".")


def scaled_up(up: Tensor, job: Job) -> Tensor:
    """An up matrix with alpha and the layer's own rank folded in."""
    return up * (job.alpha / up.shape[1])


def file_key(family: Family, name: str) -> str:
    """The key in an exported file for a weight's stable name."""
    part, _, rest = name.partition(".")
    path, _, suffix = rest.rpartition(".lora_")
    return f"{family.adapter_name(part, path)}.{_FILE_SUFFIXES[family.base.spec.lora_layout][suffix]}"


@torch.no_grad()
def initialise(weights: Mapping[str, Tensor], family: Family, job: Job) -> None:
    for name, weight in weights.items():
        if name.endswith("lora_A.weight"):
            weight.copy_(torch.randn(weight.shape, generator=generator_for(job.seed, "adapter", name)) / len(weight))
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
            tensor = tensor * ((stored[alpha].item() if alpha in stored else tensor.shape[1]) / job.alpha)
        weight.copy_(tensor)
