"""The warm worker that keeps a model loaded between samples. It goes before training, and when it is idle."""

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
    global _current
    with _lock:
        if _current and not _current.worker.is_alive():
            release()
        warm = _current = _current or _WarmWorker(process.Worker())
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
    return _current.held_gib if _current else 0.0


def ram_gib() -> float:
    with suppress(psutil.Error):
        return _current.worker.resident_bytes() / GIB if _current else 0.0
    return 0.0
