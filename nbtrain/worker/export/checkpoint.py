"""Turn a checkpoint into the file that users take away. Nothing is reported until it has been read back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from nbtrain import events
from nbtrain.core.errors import DivergedError
from nbtrain.events import Stage
from nbtrain.loras import layouts
from nbtrain.publishing.caveats import caveats
from nbtrain.runs import manifest
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record, diffusers_twin, weights_name
from nbtrain.settings.methods import Layout
from nbtrain.tasks import Channel, Export
from nbtrain.worker import meter
from nbtrain.worker.adapters.weights import adapters_of
from nbtrain.worker.context import Context
from nbtrain.worker.export import metadata, whole_model
from nbtrain.worker.tensorfiles import TensorFiles, write_tensors


def export_step(request: Export, channel: Channel) -> None:
    export_checkpoint(Context.of(request, channel), request.record, request.checkpoint, request.run, request.layout)


def export_checkpoint(
    context: Context, record: Record, checkpoint: Checkpoint, run: Path, layout: Layout | None = None
) -> None:
    context.emit(events.Progress(Stage.EXPORTING))
    layout, step = layout or context.job.training_method.usual_layout, checkpoint.step
    weights = TensorFiles(checkpoint.files("ema") or checkpoint.files("weights"))
    writers: dict[Layout, Callable[[Path], None]] = {
        "lora": lambda file: _write_lora(context, weights, metadata.of_lora(context, record, step, run), file),
        "folder": lambda folder: whole_model.write_folder(context, weights, folder),
        "single_file": lambda file: whole_model.write_single_file(context, weights, file),
    }

    def write(path: Path) -> None:
        writers[layout](path)
        for file in path.parent.rglob("*.safetensors"):
            for name, tensor in TensorFiles([file]).items():
                if not tensor.isfinite().all():
                    raise DivergedError(f"{name} is not finite, so {path.name} was not written.", step)

    wanted = Entry(
        run=run, kind=layout, name=weights_name(record, step, layout), segment_id=checkpoint.segment_id, step=step
    )
    with meter.uncounted():
        entry = manifest.publish(wanted, write, context.say)
    for caveat in caveats(record, layout):
        context.say(caveat)
    context.emit(events.Exported(step, str(entry.path)))


def _write_lora(context: Context, weights: Mapping[str, Tensor], about: dict[str, str], file: Path) -> None:
    base = context.family.base
    adapters = adapters_of(weights, context.job, base)
    if base.spec.lora_layout == "kohya":
        _write(layouts.in_kohyas(adapters, base), about, file)
    else:
        arrays, own = layouts.in_diffusers(adapters, lengths_for_uis=True)
        is_renamed = base.spec.lora_layout == "original"
        _write(layouts.with_original_names(arrays, base) if is_renamed else arrays, about | own, file)
    if context.job.dora:  # diffusers drops the lengths from the usual file, so it gets one of its own
        arrays, own = layouts.in_diffusers(adapters)
        _write(arrays, {"format": "pt"} | own, diffusers_twin(file))


def _write(arrays: layouts.Arrays, metadata: dict[str, str], file: Path) -> None:
    write_tensors({key: torch.from_numpy(values) for key, values in arrays.items()}, file, metadata)
