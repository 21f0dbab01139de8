"""Export a checkpoint as a LoRA file or a whole model. An export is reported only after it was read back."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from nbtrain import events
from nbtrain.core.errors import DivergedError
from nbtrain.events import Stage
from nbtrain.publishing.caveats import caveats
from nbtrain.runs import manifest
from nbtrain.runs.checkpoints import Checkpoint
from nbtrain.runs.manifest import Entry
from nbtrain.runs.record import Record, weights_name
from nbtrain.settings.methods import Layout
from nbtrain.tasks import Channel, Export
from nbtrain.worker import meter
from nbtrain.worker.context import Context
from nbtrain.worker.export import merged_transformer, metadata, whole_model
from nbtrain.worker.tensorfiles import TensorFiles


def export_step(request: Export, channel: Channel) -> None:
    """Answer an `Export` request."""
    export_checkpoint(Context.of(request, channel), request.record, request.checkpoint, request.run, request.layout)


def export_checkpoint(
    context: Context, record: Record, checkpoint: Checkpoint, run: Path, layout: Layout | None = None
) -> None:
    """Write a checkpoint into the run's folder in `layout`, or in its method's usual one.

    The averaged weights are exported if the checkpoint has them.
    """
    context.emit(events.Progress(Stage.EXPORTING))
    layout = layout or context.job.training_method.usual_layout
    step = checkpoint.step
    weights = TensorFiles(checkpoint.files("ema") or checkpoint.files("weights"))
    model = merged_transformer if context.family.base.spec.streamed_parts else whole_model
    writers: dict[Layout, Callable[[Path], None]] = {
        "lora": lambda file: context.adapter.write_file(weights, metadata.of_adapter(context, record, step, run), file),
        "folder": lambda folder: model.write_folder(context, weights, folder),
        "single_file": lambda file: model.write_single_file(context, weights, file),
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
        entry = manifest.publish(wanted, write, context.notify)
    for caveat in caveats(record, layout):
        context.notify(caveat)
    context.emit(events.Exported(step, str(entry.path)))
