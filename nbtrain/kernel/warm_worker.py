"""Keep one worker, with its model loaded, between samples. It is released before training, and when it is idle."""

from __future__ import annotations

import atexit
import threading
from contextlib import suppress
from dataclasses import dataclass

import psutil

from nbtrain import events
from nbtrain.core.files import GIB
from nbtrain.kernel import process
from nbtrain.planning import hardware
from nbtrain.tasks import Request

IDLE_SECONDS = 300.0


@dataclass
class _WarmWorker:
    worker: process.Worker
    held_gib: float = 0.0
    timer: threading.Timer | None = None


_current: _WarmWorker | None = None
_lock = threading.RLock()


def run(request: Request, listener: events.Listener) -> None:
    """Run a request in the warm worker, and start one if needed. Any failure releases it."""
    global _current
    with _lock:
        if _current and not _current.worker.is_alive():
            release()
        if _current is None:
            _current = _WarmWorker(process.Worker())
        warm = _current
        if warm.timer:
            warm.timer.cancel()

        def watch(event: events.Event) -> None:
            if isinstance(event, events.Sampled):
                warm.held_gib = event.held_gib
            listener(event)

        try:
            process.conclude(warm.worker.run(request, watch), listener)
        except BaseException:
            release()
            raise
        warm.timer = threading.Timer(IDLE_SECONDS, release)
        warm.timer.daemon = True
        warm.timer.start()


@atexit.register
def release() -> None:
    """Free the memory of the model that `Run.sample` keeps loaded."""
    global _current
    with _lock:
        if _current:
            if _current.timer:
                _current.timer.cancel()
            _current.worker.close()
            hardware.forget_readings()
        _current = None


def held_gib() -> float:
    """Return the GPU memory that the warm worker holds."""
    return _current.held_gib if _current else 0.0


def ram_gib() -> float:
    """Return the RAM that the warm worker holds."""
    with suppress(psutil.Error):
        if _current:
            return _current.worker.resident_bytes() / GIB
    return 0.0
