"""Copy a run from the local disk to a slow, lasting folder such as Drive, without ever holding up training."""

from __future__ import annotations

import queue
import threading
import time
from pathlib import Path

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import UserError, summary
from nbtrain.core.run_folder import PREVIEWS
from nbtrain.mirroring import transfer
from nbtrain.mirroring.class_images import ClassImageBackup
from nbtrain.runs import branches, log, safe_files
from nbtrain.runs.history import History
from nbtrain.runs.record import Record
from nbtrain.settings.job import Job

FULL_MIRROR_MINUTES = 30.0
RETRY_SECONDS = 5.0
LAST_TRIES = 6
"""How often the final copy is tried, once training has ended."""


def is_mirrored(job: Job) -> bool:
    """Return whether the job trains in a working copy. By default it does if its output is on a network mount."""
    if job.mirror == "auto":
        return hosts.mount_of(Path(job.output)) is not None
    return job.mirror


def mirror_minutes(is_large: bool) -> float:
    """Return the minutes between two copies of a full model. Drive is reported to upload about 3 GB in half an hour."""
    if is_large:
        return 2 * FULL_MIRROR_MINUTES
    return FULL_MIRROR_MINUTES


class Mirror:
    """Copies a working copy to the job's output folder, on a thread of its own.

    Its events are queued, since a listener may only be called on the cell's thread. `take_events` returns them.
    """

    def __init__(
        self, job: Job, working_copy: Path, record: Record, history: History, class_folders: list[Path]
    ) -> None:
        self.job = job
        self.working_copy = working_copy
        self.output = Path(job.output)
        self.record = record
        """The job's `RunWriter` keeps it current."""
        self.problem: str | None = None
        """Why the last attempt to copy failed. None if it worked."""
        self._newest_known_time = max(history.newest_time, record.segment.began)
        self._class_images = ClassImageBackup(job, class_folders, self._say)
        self._events: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self._sync_requested = threading.Event()
        self._is_closing = False
        self._checkpoint_copied_at = time.monotonic()
        self._copied_previews: set[Path] = set()
        self._thread = threading.Thread(target=self._sync_until_closed, daemon=True)

    def start(self) -> None:
        """Bring the run's class images back into the cache, and start the thread."""
        self._class_images.restore()
        self._thread.start()

    def request_sync(self) -> None:
        """Have the thread copy whatever is new. This returns at once."""
        self._sync_requested.set()

    def take_events(self) -> list[events.Event]:
        """Return the events since the last call."""
        return [self._events.get() for _ in range(self._events.qsize())]

    def stop(self) -> None:
        """Have the thread end, without a final copy and without waiting for it."""
        self._is_closing = True
        self._sync_requested.set()

    def finish(self) -> bool:
        """Move the working copy's content into the output folder, and return whether that worked."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
        for attempt in range(LAST_TRIES):
            if attempt:
                time.sleep(RETRY_SECONDS)
            if self._try_sync(final=True):
                return True
        return False

    def _sync_until_closed(self) -> None:
        while not self._is_closing:
            if self.problem:
                self._sync_requested.wait(RETRY_SECONDS)
            else:
                self._sync_requested.wait()
            self._sync_requested.clear()
            if not self._is_closing:
                self._try_sync(final=False)

    def _try_sync(self, final: bool) -> bool:
        try:
            self._sync(final)
        except (OSError, UserError) as error:
            if self.problem is None and not self._is_closing:
                self._say(
                    f"Copying to {self.output} is failing ({summary(error)}). Training goes on, and the copy is tried"
                    " again.",
                    code="mirror_failing",
                )
            self.problem = summary(error)
            return False
        if self.problem:
            self._say(f"Copying to {self.output} works again.", code="mirror_restored")
        self.problem = None
        return True

    def _sync(self, final: bool) -> None:
        # If the mount has dropped, writing would make a local folder that only looks like it.
        if not self.output.is_dir():
            raise OSError("the folder is gone")
        record = self.record  # the cell's thread may replace it meanwhile
        history = History([self.output, self.working_copy], record=record)
        if history.newest_time > self._newest_known_time:
            raise OSError("another machine has taken the run over")

        # An earlier machine's files may have arrived since the last time.
        for branch, steps in branches.set_aside_branches(history, self.output).items():
            self._say(branches.describe(branch, steps))

        self._sync_checkpoints(history, final)
        has_checkpoint = bool(history.checkpoints_in(self.working_copy))
        self._class_images.store(is_complete=final or has_checkpoint)
        for file in set(self.working_copy.glob(f"{PREVIEWS}/*.png")) - self._copied_previews:
            safe_files.copy_beside(file, self.output / PREVIEWS / file.name)
            self._copied_previews.add(file)
        if final:
            transfer.drop_old_large_checkpoints(history, self.job)
        copied = transfer.copy_entries(history, self.working_copy, self._say)
        record.save(self.output)
        if final:
            transfer.empty_working_copy(history, self.working_copy, self.job, copied, self._say)

    def _sync_checkpoints(self, history: History, final: bool) -> None:
        """Copy new checkpoints and the log: a LoRA's at once, and a full model's every `mirror_minutes`."""
        now = time.monotonic()
        is_large = any(transfer.is_large(checkpoint) for checkpoint in history.checkpoints_in(self.working_copy))
        # A minute's grace, so that a save which comes just on time is not left for the next one.
        is_due = now - self._checkpoint_copied_at >= 60 * (mirror_minutes(is_large) - 1)
        if not (final or is_due or self.job.training_method.has_small_state):
            return
        step = transfer.copy_checkpoints(history, self.working_copy, self.job, self._say)
        if step:
            self._checkpoint_copied_at = now
            log.merge(self.working_copy, self.output, self._say)
            self._events.put(events.Mirrored(step))

    def _say(self, text: str, code: str = "") -> None:
        self._events.put(events.Notice(text, code))
