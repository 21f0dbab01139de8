"""Copy a run from the local disk to a slow, lasting folder such as Drive, without ever holding up training."""

from __future__ import annotations

import queue
import shutil
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core import hosts
from nbtrain.core.errors import UserError, summary
from nbtrain.core.files import cache_folder, digest, is_partial, publishing, sweep_partials
from nbtrain.core.job import Job
from nbtrain.runs import checkpoints, record
from nbtrain.runs.checkpoints import Checkpoint

FULL_MIRROR_MINUTES = 30.0
RETRY_SECONDS = 5.0
LAST_TRIES = 6


def is_mirrored(job: Job) -> bool:
    return hosts.mount_of(Path(job.output)) is not None if job.mirror == "auto" else job.mirror


def working_folder(run_id: str, output: Path) -> Path:
    return cache_folder() / "runs" / digest(run_id, output)


def mirrored_class_folder(output: Path, cached: Path) -> Path:
    return output / "class-images" / cached.name


def copy_missing(files: Iterable[Path], target: Path) -> None:
    for file in files:
        if not is_partial(file) and not (target / file.name).exists():
            _copy(file, target / file.name)


class Mirror:
    """Copies on a thread of its own. What it has to say waits in `news` for the cell's thread."""

    def __init__(self, job: Job, work: Path, run_id: str, class_folders: list[Path]) -> None:
        self.job, self.work, self.output, self.run_id = job, work, Path(job.output), run_id
        self.class_folders = {folder: mirrored_class_folder(self.output, folder) for folder in class_folders}
        self.news: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self.wanted, self.closing = threading.Event(), False
        self.problem: str | None = None
        self.last_checkpoint = time.monotonic()
        self.thread = threading.Thread(target=self._keep_up, daemon=True)

    def start(self) -> None:
        for folder in (self.output, self.output / "checkpoints", self.output / "previews"):
            sweep_partials(folder)
        copy_missing(self.output.glob("log.jsonl"), self.work)
        for local, lasting in self.class_folders.items():
            copy_missing(lasting.glob("*.png"), local)
        self.thread.start()

    def abandon(self) -> None:
        self.closing = True
        self.wanted.set()

    def finish(self) -> bool:
        """Bring the mirror up to date, and say whether that worked."""
        self.abandon()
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
            if self.problem is None:
                self.news.put(
                    events.Notice(
                        f"Copying to {self.output} is failing ({summary(error)}). Training goes on, and the copy is"
                        " tried again."
                    )
                )
            self.problem = summary(error)
            return False
        if self.problem:
            self.news.put(events.Notice(f"Copying to {self.output} works again."))
        self.problem = None
        return True

    def _sync(self, final: bool) -> None:
        # If the mount has dropped, writing would make a local folder that only looks like it.
        there = record.read_record(self.output)
        if there is None or there.id != self.run_id:
            raise OSError("the folder is gone")
        here = record.read_record(self.work)
        self._sync_checkpoints(final)
        for local, lasting in self.class_folders.items():
            copy_missing(local.glob("*.png"), lasting)
        copy_missing(self.work.glob("previews/*.png"), self.output / "previews")
        if here:
            copy_missing(
                [file for name in here.exports.values() for file in self.work.glob(f"{Path(name).stem}*")], self.output
            )
            if here != there:
                here.save(self.output)
        # Files that keep growing never finish uploading, so logs go only at the end.
        if final:
            for log in [*self.work.glob("log.jsonl"), *self.work.glob("logs/*/*")]:
                _copy(log, self.output / log.relative_to(self.work))

    def _sync_checkpoints(self, final: bool) -> None:
        local, whole = checkpoints.list_checkpoints(self.work), self.job.training_method.has_small_state
        began = time.monotonic()
        # A minute's grace, so that a save which comes just on time is not left for the next one.
        due = final or began - self.last_checkpoint >= 60 * (FULL_MIRROR_MINUTES - 1)
        if not (whole or due):
            return
        for checkpoint in reversed(local if whole else local[-1:]):
            copy = Checkpoint(self.output / "checkpoints" / checkpoint.folder.name, checkpoint.step)
            if copy.folder.exists() and (checkpoint != local[-1] or copy.is_intact()):
                continue
            try:
                checkpoints.publish(self.output, checkpoint.step, lambda folder: _write(checkpoint, folder, whole))  # noqa: B023
            except (OSError, ValueError):
                if checkpoint.is_intact():
                    raise
                continue  # pruned while it was being copied
            if checkpoint == local[-1]:
                self.last_checkpoint = began
                self.news.put(events.Mirrored(checkpoint.step))
                checkpoints.prune(self.output, self.job, checkpoint.step)


def _write(checkpoint: Checkpoint, folder: Path, whole: bool) -> dict[str, Any]:
    """A full model's checkpoint is too large for Drive, so only its weights go, in half precision."""
    from safetensors import SafetensorError
    from safetensors.numpy import load, save

    stems = ("weights", "ema", "optimizer") if whole else ("weights", "ema")
    for file in [file for stem in stems for file in checkpoint.files(stem)]:
        data = checkpoint.verified_bytes(file)
        try:
            (folder / file.name).write_bytes(
                data if whole else save({name: value.astype("float16") for name, value in load(data).items()})
            )
        except SafetensorError as error:
            raise OSError(str(error)) from None
    return checkpoint.state | {"exact": whole}


def _copy(source: Path, target: Path) -> None:
    with publishing(target) as aside:
        if source.is_dir():
            shutil.copytree(source, aside, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source, aside)
