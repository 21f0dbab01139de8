"""Keep two jobs out of one folder, without letting a dead one block it."""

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

from filelock import FileLock, Timeout

from nbtrain.core.errors import UserError
from nbtrain.core.files import digest, remove

OWNER = ".owner"
BEAT_SECONDS = 20.0


@contextmanager
def locked(folder: Path, say: Callable[[str], object]) -> Iterator[None]:
    """On this machine the system holds the lock, and frees it when we die. Other machines go by a heartbeat."""
    busy = UserError(f"Another job is writing to {folder}. Stop it or wait for it, or choose another output.")
    with ExitStack() as stack:
        try:
            stack.enter_context(
                FileLock(Path(tempfile.gettempdir(), f"nbtrain-{digest(folder.resolve())}.lock"), timeout=0)
            )
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_folder_lock(folder))
        except (Timeout, BlockingIOError):
            raise busy from None
        if _beats_elsewhere(folder / OWNER, say):
            raise busy
        done = threading.Event()
        heart = threading.Thread(target=_beat, args=(folder / OWNER, done), daemon=True)
        heart.start()
        try:
            yield
        finally:
            done.set()
            heart.join(5)
            remove(folder / OWNER)


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    """On the folder itself, where the system offers that: two jobs may have different temporary folders."""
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
                pass  # not on this file system
        yield


def _beat(file: Path, done: threading.Event) -> None:
    while not done.is_set():
        with suppress(OSError):
            file.write_text(json.dumps({"machine": socket.gethostname(), "time": time.time()}))
        done.wait(BEAT_SECONDS)


def _owner(file: Path) -> tuple[str, float] | None:
    try:
        owner = json.loads(file.read_text())
        return str(owner["machine"]), float(owner["time"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _beats_elsewhere(file: Path, say: Callable[[str], object]) -> bool:
    first = _owner(file)
    if first is None or first[0] == socket.gethostname():
        return False
    deadline = min(first[1], time.time()) + 3 * BEAT_SECONDS
    if time.time() < deadline:
        say(
            f"The machine {first[0]} used this folder a moment ago. Waiting up to {deadline - time.time():.0f} s to see"
            " whether it is gone."
        )
    while time.time() < deadline:
        time.sleep(BEAT_SECONDS / 40)
        if _owner(file) not in (first, None):
            return True
    return False
