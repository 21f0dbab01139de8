"""Keep two jobs out of one run folder, without letting a job that has died block it."""

from __future__ import annotations

import json
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from nbtrain.core.errors import UserError
from nbtrain.core.files import digest, remove

OWNER = ".owner"
HEARTBEAT_SECONDS = 20.0
_MISSED_BEATS_UNTIL_DEAD = 3


class _Heartbeat(NamedTuple):
    machine: str
    time: float


@contextmanager
def locked(folder: Path, say: Callable[[str], object]) -> Iterator[None]:
    """Hold the folder for one job, and create it if needed. Raise `UserError` if another job holds it.

    On this machine the operating system holds the lock, and frees it when the process dies. Drive does not carry
    locks between machines, so other machines go by a heartbeat file in the folder.
    """
    busy = UserError(
        f"Another job is writing to {folder}. Stop it or wait for it, or choose another output.", code="run_is_busy"
    )
    lock_file = Path(tempfile.gettempdir(), f"nbtrain-{digest(folder.resolve())}.lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_file, timeout=0))
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_folder_lock(folder))
        except (Timeout, BlockingIOError):
            raise busy from None
        if _is_used_by_another_machine(folder / OWNER, say):
            raise busy
        done = threading.Event()
        heartbeat = threading.Thread(target=_write_heartbeats, args=(folder / OWNER, done), daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            done.set()
            heartbeat.join(5)
            remove(folder / OWNER)


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    """Also lock the folder itself where the system can, since two jobs may have different temporary folders."""
    # filelock cannot lock a folder. It would leave a lock file in the run, which Drive would upload.
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            try:
                handle = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:
                pass  # this file system has no such locks
        yield


def _write_heartbeats(file: Path, done: threading.Event) -> None:
    while not done.is_set():
        with suppress(OSError):
            file.write_text(json.dumps({"machine": socket.gethostname(), "time": time.time()}))
        done.wait(HEARTBEAT_SECONDS)


def _read_heartbeat(file: Path) -> _Heartbeat | None:
    try:
        stored = json.loads(file.read_text())
        return _Heartbeat(str(stored["machine"]), float(stored["time"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _is_used_by_another_machine(file: Path, say: Callable[[str], object]) -> bool:
    """If another machine's heartbeat is recent, wait to see whether a further one follows."""
    first = _read_heartbeat(file)
    if first is None or first.machine == socket.gethostname():
        return False
    deadline = min(first.time, time.time()) + _MISSED_BEATS_UNTIL_DEAD * HEARTBEAT_SECONDS
    if time.time() < deadline:
        say(
            f"The machine {first.machine} used this folder a moment ago. Waiting up to {deadline - time.time():.0f} s"
            " to see whether it is gone."
        )
    while time.time() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 40)
        if _read_heartbeat(file) not in (first, None):
            return True
    return False
