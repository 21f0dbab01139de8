"""Send a run's numbers to TensorBoard and other trackers, through accelerate."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nbtrain import events
from nbtrain.core.errors import UserError, summary
from nbtrain.worker.context import Context


@contextmanager
def tracked(context: Context, folder: Path) -> Iterator[Context]:
    """The context, with its events also going to the job's trackers. A tracker that fails is dropped."""
    names = context.job.trackers
    if not names or not context.processes.is_main:
        yield context
        return
    from accelerate import PartialState
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    if missing := sorted(set(names) - set(map(str, get_available_trackers()))):
        raise UserError(
            f"The tracker {missing[0]} is not installed. Run `pip install {missing[0]}`, or take it out of trackers."
        )
    PartialState(cpu=context.device.type == "cpu")  # trackers ask it whether this is the main process
    kinds = [LOGGER_TYPE_TO_CLASS[name] for name in names]
    run_name = Path(context.job.output).name
    trackers = [
        kind(run_name, folder / "logs") if kind.requires_logging_directory else kind(run_name) for kind in kinds
    ]
    for tracker in trackers:
        tracker.start()

    def emit(event: events.Event) -> None:
        context.emit(event)
        if isinstance(event, events.Step | events.Validation):
            values = (
                {"loss": event.loss, "learning_rate": event.learning_rate}
                if isinstance(event, events.Step)
                else {"validation_loss": event.loss}
            )
            for tracker in list(trackers):
                try:
                    tracker.log(values, step=event.step)
                except Exception as error:
                    trackers.remove(tracker)
                    context.emit(
                        events.Notice(
                            f"The tracker {tracker.name} failed ({summary(error)}). Training goes on without it."
                        )
                    )

    try:
        yield replace(context, channel=replace(context.channel, emit=emit))
    finally:
        for tracker in trackers:
            tracker.finish()
