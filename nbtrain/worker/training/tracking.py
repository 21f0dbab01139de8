"""Send a run's numbers to TensorBoard and other trackers, through accelerate."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core import credentials
from nbtrain.core.errors import summary
from nbtrain.worker.context import Context

# Left to themselves, these two also upload the command line, paths, the host's name, git's state and the console.
_WANDB_SETTINGS = {
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
    "console": "off",
    "host": "nbtrain",
}
_COMET_SWITCHES = ("ENV_DETAILS", "CLI_ARGUMENTS", "CODE", "GIT_METADATA", "GIT_PATCH")


@contextmanager
def tracked(context: Context, folder: Path) -> Iterator[Context]:
    """Yield a context whose events also go to the job's trackers. A tracker that fails is dropped."""
    names = context.job.trackers
    if not names or not context.processes.is_main:
        yield context
        return
    from accelerate import PartialState

    PartialState(cpu=context.device.type == "cpu")  # trackers ask it whether this is the main process
    started = [_start(name, context, folder) for name in names]
    trackers = [tracker for tracker in started if tracker]

    def emit(event: events.Event) -> None:
        context.emit(event)
        if isinstance(event, events.Step):
            values = {"loss": event.loss, "learning_rate": event.learning_rate}
        elif isinstance(event, events.Validation):
            values = {"validation_loss": event.loss}
        else:
            return
        for tracker in list(trackers):
            try:
                tracker.log(values, step=event.step)
            except Exception as error:
                trackers.remove(tracker)
                context.notify(f"The tracker {tracker.name} failed ({summary(error)}). Training goes on without it.")

    try:
        yield replace(context, channel=replace(context.channel, emit=emit))
    finally:
        for tracker in trackers:
            with suppress(Exception):  # the run is saved by now
                tracker.finish()


def _start(name: str, context: Context, folder: Path) -> Any:
    """Start a tracker and return it. If it fails, tell the user and return None."""
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    kind = LOGGER_TYPE_TO_CLASS[name]
    title = Path(context.job.output).name
    options: dict[str, Any] = {}
    if kind.requires_logging_directory:
        options["logging_dir"] = folder / "logs"
    if name == "wandb":
        options["settings"] = dict(_WANDB_SETTINGS)
    if name == "comet_ml":
        for switch in _COMET_SWITCHES:
            os.environ.setdefault(f"COMET_AUTO_LOG_{switch}", "false")
    try:
        tracker = kind(title, **options)
        tracker.start()
    except Exception as error:
        message = f"The tracker {name} did not start ({summary(error)}), so training goes on without it."
        if key := credentials.TRACKER_KEYS.get(name):
            message += f" To log in, it needs your key. {credentials.how_to_give(key)}"
        context.notify(message, code="tracker_not_started")
        return None
    return tracker
