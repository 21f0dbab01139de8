"""Turn a checkpoint into the file that users take away. Nothing is reported until it has been read back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from nbtrain import events
from nbtrain.core.errors import TrainingError, UserError
from nbtrain.core.files import publishing
from nbtrain.core.methods import Layout
from nbtrain.data.captions import trigger_word
from nbtrain.events import Stage
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.record import diffusers_twin, weights_name
from nbtrain.tasks import Channel, Export
from nbtrain.worker import meter
from nbtrain.worker.adapters.weights import file_key, scaled_up
from nbtrain.worker.context import Context
from nbtrain.worker.export import whole_model
from nbtrain.worker.tensorfiles import TensorFiles, write_tensors


def export_step(request: Export, channel: Channel) -> None:
    checkpoint = Checkpoint(request.run / "checkpoints" / f"step-{request.step}", request.step)
    if not checkpoint.is_intact():
        raise UserError(f"The checkpoint {checkpoint.folder} is missing or damaged. Choose another step.")
    export_checkpoint(Context.of(request, channel), checkpoint, request.run, request.layout)


def export_checkpoint(context: Context, checkpoint: Checkpoint, run: Path, layout: Layout | None = None) -> None:
    context.emit(events.Progress(Stage.EXPORTING))
    layout, step = layout or context.job.training_method.usual_layout, checkpoint.step
    path = run / weights_name(context.job, step, layout)
    weights = TensorFiles(checkpoint.files("ema") or checkpoint.files("weights"))
    if layout == "lora" and context.job.dora:
        _publish(diffusers_twin(path), lambda file: _write_diffusers_twin(context, weights, file))
    writers: dict[Layout, Callable[[Path], None]] = {
        "lora": lambda file: _write_lora(context, weights, step, file),
        "folder": lambda folder: whole_model.write_folder(context, weights, folder),
        "single_file": lambda file: whole_model.write_single_file(context, weights, file),
    }
    _publish(path, writers[layout])
    context.emit(events.Exported(step, str(path)))


def _publish(path: Path, write: Callable[[Path], None]) -> None:
    with meter.uncounted(), publishing(path) as aside:
        write(aside)
        for name, tensor in TensorFiles(aside.glob("*/*.safetensors") if aside.is_dir() else [aside]).items():
            if not tensor.isfinite().all():
                raise TrainingError(f"{name} is not finite, so {path.name} was not written. Try a lower learning_rate.")


def _write_lora(context: Context, weights: Mapping[str, Tensor], step: int, file: Path) -> None:
    job, base = context.job, context.family.base
    tensors = {file_key(context.family, name): weight for name, weight in weights.items()}
    for key, weight in tensors.items():
        if key.endswith(".dora_scale"):  # one length for each row of the layer's weight
            tensors[key] = weight.reshape(-1, *[1] * max(1, weight.ndim - 1))
        elif key.endswith(".lora_B.weight"):  # this layout has no place for alpha that every program reads
            tensors[key] = scaled_up(weight, job)
    metadata = base.spec.lora_metadata | {
        "format": "pt",
        "ss_network_dim": str(job.rank),
        "ss_steps": str(step),
        "ss_resolution": str((context.setup.resolution,) * 2),
        "modelspec.trigger_phrase": ", ".join(filter(None, map(trigger_word, job.all_concepts))),
    }
    if base.spec.lora_layout == "kohya":
        tensors |= {key.partition(".")[0] + ".alpha": torch.tensor(job.alpha) for key in tensors}
        metadata |= {
            "ss_network_module": "networks.lora",
            "ss_network_alpha": str(job.alpha),
            "ss_v_parameterization": str(base.prediction_type == "v_prediction"),
        }
    write_tensors(tensors, file, metadata)


def _write_diffusers_twin(context: Context, weights: Mapping[str, Tensor], file: Path) -> None:
    """diffusers drops a DoRA's lengths from the usual file, so it gets a file of its own, with alpha folded in."""
    tensors = {}
    for name, weight in weights.items():
        key = name.replace(".encoder.layers.", ".text_model.encoder.layers.")
        tensors[key] = scaled_up(weight, context.job) if name.endswith("lora_B.weight") else weight
    write_tensors(tensors, file, {"format": "pt"})
