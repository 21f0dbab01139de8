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
from nbtrain.mirroring.class_copies import ClassCopies
from nbtrain.runs import branches, log, placing
from nbtrain.runs.history import History
from nbtrain.runs.record import Record
from nbtrain.settings.job import Job

FULL_MIRROR_MINUTES = 30.0
RETRY_SECONDS = 5.0
LAST_TRIES = 6


def is_mirrored(job: Job) -> bool:
    return hosts.mount_of(Path(job.output)) is not None if job.mirror == "auto" else job.mirror


def mirror_minutes(is_large: bool) -> float:
    """Between the copies of a full model. Drive is reported to upload about 3 GB in half an hour."""
    return FULL_MIRROR_MINUTES * (2 if is_large else 1)


class Mirror:
    """Copies on a thread of its own. What it has to say waits in `news` for the cell's thread."""

    def __init__(self, job: Job, work: Path, record: Record, history: History, class_folders: list[Path]) -> None:
        self.job, self.work, self.output = job, work, Path(job.output)
        self.record = record
        """The supervisor keeps it current."""
        self.newest_time = max(history.newest_time, record.leg.began)
        self.class_copies = ClassCopies(job, class_folders, self._say)
        self.news: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self.wanted, self.closing = threading.Event(), False
        self.problem: str | None = None
        self.last_checkpoint = time.monotonic()
        self.previews: set[Path] = set()
        self.thread = threading.Thread(target=self._keep_up, daemon=True)

    def start(self) -> None:
        self.class_copies.fetch()
        self.thread.start()

    def take_news(self) -> list[events.Event]:
        return [self.news.get() for _ in range(self.news.qsize())]

    def abandon(self) -> None:
        self.closing = True
        self.wanted.set()

    def finish(self) -> bool:
        """Move the working copy's content into the run's folder, and say whether that worked."""
        self.abandon()
        if self.thread.is_alive():
            self.thread.join()
        for attempt in range(LAST_TRIES):
            time.sleep(RETRY_SECONDS if attempt else 0)
            if self._try(final=True):
                return True
        return False

    def _keep_up(self) -> None:
        while not self.closing:
            self.wanted.wait(RETRY_SECONDS if self.problem else None)
            self.wanted.clear()
            if not self.closing:
                self._try(final=False)

    def _try(self, final: bool) -> bool:
        try:
            self._sync(final)
        except (OSError, UserError) as error:
            if self.problem is None and not self.closing:
                self._say(
                    f"Copying to {self.output} is failing ({summary(error)}). Training goes on, and the copy is tried"
                    " again."
                )
            self.problem = summary(error)
            return False
        if self.problem:
            self._say(f"Copying to {self.output} works again.")
        self.problem = None
        return True

    def _sync(self, final: bool) -> None:
        # If the mount has dropped, writing would make a local folder that only looks like it.
        if not self.output.is_dir():
            raise OSError("the folder is gone")
        record = self.record
        history = History([self.output, self.work], record=record)
        if history.newest_time > self.newest_time:
            raise OSError("another machine has taken the run over")
        for branch, steps in branches.set_aside_other_lines(history, self.output).items():
            self._say(branches.describe(branch, steps))
        self._sync_checkpoints(history, final)
        self.class_copies.store(is_complete=final or bool(history.checkpoints_in(self.work)))
        for file in set(self.work.glob(f"{PREVIEWS}/*.png")) - self.previews:
            placing.copy_beside(file, self.output / PREVIEWS / file.name)
            self.previews.add(file)
        if final:
            transfer.make_room(history, self.job)
        carried = transfer.copy_entries(history, self.work, self._say)
        record.save(self.output)
        if final:
            transfer.empty(history, self.work, self.job, carried, self._say)

    def _sync_checkpoints(self, history: History, final: bool) -> None:
        began = time.monotonic()
        # A minute's grace, so that a save which comes just on time is not left for the next one.
        is_large = any(map(transfer.is_large, history.checkpoints_in(self.work)))
        due = final or began - self.last_checkpoint >= 60 * (mirror_minutes(is_large) - 1)
        if (due or self.job.training_method.has_small_state) and (
            step := transfer.copy_checkpoints(history, self.work, self.job, self._say)
        ):
            self.last_checkpoint = began
            log.merge(self.work, self.output, self._say)
            self.news.put(events.Mirrored(step))

    def _say(self, text: str) -> None:
        self.news.put(events.Notice(text))
