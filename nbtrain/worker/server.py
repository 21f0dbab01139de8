"""Run the worker process, which reads requests from one pipe and writes events to another."""

from __future__ import annotations

import gc
import importlib
import importlib.util
import mmap
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import BinaryIO, NoReturn

import psutil

from nbtrain import events
from nbtrain.core import files, hosts
from nbtrain.core.errors import summary
from nbtrain.tasks import STOP, Channel, Request, Stopped, Train, killed
from nbtrain.worker.failures import classify

# diffusers and transformers import these if they are installed, and crash if they are broken.
_OPTIONAL = {
    "xformers": "xformers.ops",
    "bitsandbytes": "bitsandbytes",
    "torchvision": "torchvision",
    "torchaudio": "torchaudio",
}
_REMOVE_AND_EXIT = """
import os, shutil, sys
for path in sys.argv[2:]:
    shutil.rmtree(path, ignore_errors=True)
    if os.path.isfile(path):
        os.remove(path)
sys.exit(int(sys.argv[1]))
"""


def execute(request: Request, channel: Channel) -> events.Finished | events.Failed:
    """Answer a request in this process."""
    # On a card, transformers would fetch kernels from the Hub for each text encoder, and fail offline.
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        # Imported late, because broken or unneeded packages have to be hidden first.
        from nbtrain.worker.dispatch import dispatch

        if not gc.isenabled():
            # The libraries' own objects never become garbage, and searching them takes seconds.
            gc.freeze()
            gc.enable()
        dispatch(request, channel)
    except Stopped:
        return events.Finished(stopped=True)
    except Exception as error:
        return classify(error)
    return events.Finished()


def hide_broken_packages() -> dict[str, str]:
    """Make the optional packages that fail to import look uninstalled, and return each one's error."""
    broken = {}
    for package, module in _OPTIONAL.items():
        try:
            if importlib.util.find_spec(package):
                importlib.import_module(module)
        except Exception as error:
            broken[package] = summary(error)
            for name in list(sys.modules):
                if name.startswith(f"{package}."):
                    del sys.modules[name]
            sys.modules[package] = None  # type: ignore[assignment]  # Python's way to say "not installed"
    return broken


class Server:
    """The worker's main loop. A second thread reads the pipe, so that a stop request arrives during a job."""

    def __init__(self) -> None:
        # The pipes move off the standard streams, so that no library can read from or print into them.
        self.request_pipe: BinaryIO = os.fdopen(os.dup(0), "rb")
        self.event_pipe: BinaryIO = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.pid = os.getpid()
        self.requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self.request: Request | None = None
        self.stop = mmap.mmap(-1, 1)  # shared with forked processes
        self.was_terminated = False

    def serve(self) -> None:
        """Answer requests one at a time, until the kernel closes the pipe."""
        gc.disable()  # until the first request's imports are done
        signal.signal(signal.SIGTERM, self._on_sigterm)
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            self.request = None
            request = self.requests.get()
            self.request = request
            try:
                self._launch(request)
            except Exception as error:
                traceback.print_exc()
                failures = getattr(error, "failures", {}).values()  # of the processes that torch launched
                if any(failure.exitcode == -9 for failure in failures):
                    self._send(killed())
                else:
                    self._send(classify(error))

    def _on_sigterm(self, *_: object) -> None:
        """Treat SIGTERM as a stop request during training, so that a scheduler's signal loses no steps."""
        if not isinstance(self.request, Train):
            _exit_now(128 + signal.SIGTERM)
        self.stop[0] = True
        self.was_terminated = True

    def _listen(self) -> None:
        try:
            while True:
                message = pickle.load(self.request_pipe)
                self.stop[0] = message == STOP
                if message != STOP:
                    self.requests.put(message)
        finally:
            # The pipe closes when the kernel dies. Every write is atomic, so nothing has to be finished.
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
            _exit_now(0)

    def _launch(self, request: Request) -> None:
        from accelerate import notebook_launcher

        count = request.setup.processes
        if hosts.launched_processes():  # torchrun has started them already
            count = 1
        port = _free_port() if count > 1 else "29500"
        notebook_launcher(self._run, (request,), num_processes=count, use_port=port)

    def _run(self, request: Request) -> None:
        forked = os.getpid() != self.pid
        if forked:
            # This replaces torch's handler. The parent keeps that one, which allows half a minute to save.
            signal.signal(signal.SIGTERM, self._on_sigterm)
            threading.Thread(target=self._exit_with_parent, daemon=True).start()
        if "diffusers" not in sys.modules:  # once diffusers has found a package, it cannot be hidden
            sys.modules.update(dict.fromkeys(request.unneeded))  # type: ignore[arg-type]
        is_main = not forked or os.environ["RANK"] == "0"

        def emit(event: events.Event) -> None:
            if is_main:
                self._send(event)

        outcome = execute(request, Channel(emit, lambda: bool(self.stop[0]), hide_broken_packages()))
        if not isinstance(outcome, events.Failed):
            emit(outcome)
            return
        if forked and outcome.kind == "crash":
            self._end_if_another_was_killed()
        self._send(outcome)
        if forked:
            time.sleep(60)  # exiting would fail the other processes, with errors that hide this one

    def _end_if_another_was_killed(self) -> None:
        """Exit silently if this crash came from another process being killed, which the parent reports.

        In that case torch sends SIGTERM, shortly before or after this process loses its connection.
        """
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self.was_terminated:
            signal.raise_signal(signal.SIGTERM)
        time.sleep(5)

    def _exit_with_parent(self) -> None:
        while os.getppid() == self.pid:
            time.sleep(0.5)
        os._exit(1)

    def _send(self, event: events.Event) -> None:
        self.event_pipe.write(event.to_json().encode() + b"\n")
        self.event_pipe.flush()


def _exit_now(code: int) -> NoReturn:
    """End this process at once, and remove what it has half written."""
    half_written = [str(path) for path in files.open_scratch.copy()]
    if half_written and not hosts.on_windows():
        # Another program does the removing, since a thread of this one could still publish a half-removed folder.
        with suppress(OSError):
            os.execv(sys.executable, [sys.executable, "-I", "-c", _REMOVE_AND_EXIT, str(code), *half_written])
    os._exit(code)


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])
