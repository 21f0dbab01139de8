"""`Worker`: start a worker process, send it requests, and pass on its events and the stop button."""

from __future__ import annotations

import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

from nbtrain import events
from nbtrain.core import credentials, hosts
from nbtrain.core.errors import Fp16OverflowError, OutOfMemoryError, StoppedByUser, TrainingError, UserError
from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.tasks import STOP, Request, killed

Outcome = events.Finished | events.Failed
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from nbtrain.worker.server import Server;"
    " Server().serve()"
)
_KILLED_CODES = (-9, 137, 0xC0000017)  # SIGKILL, the same as a shell reports it, and Windows' STATUS_NO_MEMORY
stop_pressed = threading.Event()
"""Set by the stop button. A queue checks it, since a request that was nearly done finishes all the same."""


class Worker:
    """A child process that runs nbtrain's torch code. Requests go in pickled, and events come back as JSON lines."""

    def __init__(self, device: str = "auto", processes: int = 1) -> None:
        with explaining_full_disk():
            self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, json.dumps(_import_path())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=_environment(device, processes),
            # In its own group, the worker never sees the interrupt that is meant for the cell.
            start_new_session=os.name != "nt",
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.events: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, request: Request, listener: events.Listener, on_idle: Callable[[], object] = lambda: None) -> Outcome:
        """Send a request, pass its events to `listener` on this thread, and return how it ended.

        One interrupt asks the worker to save and stop. A second one is raised at once. `on_idle` is called after each
        event, and while waiting for one.
        """
        listener_error: Exception | None = None
        stopping = False
        self._send(request)
        with _deferred_interrupts() as interrupts:
            while True:
                try:
                    if (interrupts or listener_error) and not stopping:
                        stopping = True
                        self._send(STOP)
                        self.events.put(events.Notice("Stopping. Press stop again to end at once, without saving."))
                    event = self._next_event()
                    if isinstance(event, Outcome):
                        break
                    if listener_error is None:
                        on_idle()
                        if event:
                            listener(event)
                except KeyboardInterrupt:
                    if interrupts:
                        raise
                    interrupts.append(True)
                except Exception as error:  # a faulty listener must not cost the run its unsaved steps
                    listener_error = error
        if listener_error:
            raise listener_error
        if stopping and isinstance(event, events.Failed):
            listener(events.Notice(f"While stopping: {event.message}", code=event.cause))
            return events.Finished(stopped=True)
        return event

    def start(self, request: Request) -> None:
        """Send a request without waiting for it, for work whose outcome nothing depends on."""
        # A large request fills the pipe, and the worker reads that only once it has started.
        threading.Thread(target=self._send, args=(request,), daemon=True).start()

    def is_alive(self) -> bool:
        """Return whether the process is still running."""
        return self.process.poll() is None

    def resident_bytes(self) -> int:
        """Return the RAM that the process holds."""
        return int(psutil.Process(self.process.pid).memory_info().rss)

    def close(self) -> None:
        """Kill the process and its children, and wait until it has ended."""
        if self.is_alive():
            with suppress(psutil.Error):
                for child in psutil.Process(self.process.pid).children(recursive=True):
                    child.kill()
        self.process.kill()
        self.process.wait()
        for stream in (self.process.stdin, self.log):
            with suppress(OSError):
                assert stream
                stream.close()

    def _send(self, order: Request | str) -> None:
        assert self.process.stdin
        with suppress(OSError, ValueError):  # a dead worker is reported by `_next_event`
            self.process.stdin.write(pickle.dumps(order))
            self.process.stdin.flush()

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError, AttributeError):  # half a line from a killed worker
                    self.events.put(events.Event.from_json(line))

    def _next_event(self) -> events.Event | None:
        code = self.process.poll()
        timeout = 0.1
        if code is not None:
            timeout = 0.5  # its last events may still be in the pipe
        with suppress(queue.Empty):
            return self.events.get(timeout=timeout)
        if code is None:
            return None
        if code in _KILLED_CODES:
            return killed()
        self.log.seek(0)
        output = self.log.read()[-3000:].decode(errors="replace")
        last_lines = "\n".join(output.strip().splitlines()[-3:])
        return events.Failed(
            "crash", f"The worker died with code {code}. Run `nbtrain doctor`. It last said:\n{last_lines}", output
        )


def run_alone(request: Request, listener: events.Listener) -> None:
    """Run one request in a worker of its own."""
    with Worker(request.setup.device, request.setup.processes) as worker:
        conclude(worker.run(request, listener), listener)


def conclude(outcome: Outcome, listener: events.Listener) -> None:
    """Pass the outcome to `listener`, and raise the matching error if the request failed or was stopped."""
    listener(outcome)
    if isinstance(outcome, events.Failed):
        if outcome.kind == "user":
            raise UserError(outcome.message, code=outcome.code)
        kinds = {"memory": OutOfMemoryError, "overflow": Fp16OverflowError}
        raise kinds.get(outcome.kind, TrainingError)(outcome.message, outcome.details, code=outcome.cause)
    if outcome.stopped:
        raise StoppedByUser


@contextmanager
def saving_on_sigterm() -> Iterator[None]:
    """Treat a scheduler's SIGTERM like the stop button, and exit afterwards. A program's own handler is left alone."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    terminated = False

    def press_stop(*_: object) -> None:
        nonlocal terminated
        if terminated:
            return
        terminated = True
        on_interrupt = signal.getsignal(signal.SIGINT)
        if not callable(on_interrupt):  # a job in the background ignores SIGINT
            on_interrupt = signal.default_int_handler
        on_interrupt(signal.SIGINT, None)

    signal.signal(signal.SIGTERM, press_stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if terminated:
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)  # a container's first process survives the signal


@contextmanager
def _deferred_interrupts() -> Iterator[list[bool]]:
    """Note the first interrupt instead of raising it, so that it cannot land between an event and its handling."""
    seen: list[bool] = []

    def note(*_: object) -> None:
        if seen:
            raise StoppedByUser
        seen.append(True)
        stop_pressed.set()

    if threading.current_thread() is not threading.main_thread():
        yield seen
        return
    before = signal.signal(signal.SIGINT, note)
    try:
        yield seen
    finally:
        signal.signal(signal.SIGINT, before or signal.default_int_handler)


def _import_path() -> list[str]:
    """Return the kernel's `sys.path` without the working directory, where a user's `datasets` or `peft.py` may lie."""
    package_parent = str(Path(__file__).parents[2])
    entries = [os.path.abspath(entry) for entry in sys.path]
    return [entry for entry in entries if entry != os.getcwd() or entry == package_parent] + [package_parent]


def _environment(device: str, processes: int) -> dict[str, str]:
    defaults = {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "TOKENIZERS_PARALLELISM": "false",
        "PYTORCH_ENABLE_MPS_FALLBACK": "1",
    }
    if not hosts.has_windows_driver() and "PYTORCH_ALLOC_CONF" not in os.environ:
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if processes > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // processes))
    environment = defaults | credentials.for_worker() | dict(os.environ)
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
        environment["ACCELERATE_USE_CPU"] = "true"
    return environment
