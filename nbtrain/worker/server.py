"""The worker process: it takes requests from one pipe, and sends events down another."""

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

# diffusers and transformers import these if they are installed, and fall with them if they are broken.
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
        # Only now, since packages that are broken or unneeded have to be hidden first.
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
    broken = {}
    for package, module in _OPTIONAL.items():
        try:
            if importlib.util.find_spec(package):
                importlib.import_module(module)
        except Exception as error:
            broken[package] = summary(error)
            for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
                del sys.modules[name]
            sys.modules[package] = None  # type: ignore[assignment]  # Python's way to say "not installed"
    return broken


class Server:
    def __init__(self) -> None:
        # The pipes move off the standard streams, so that no library can read from or print into them.
        self.orders: BinaryIO = os.fdopen(os.dup(0), "rb")
        self.answers: BinaryIO = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.pid = os.getpid()
        self.requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self.request: Request | None = None
        self.stop = mmap.mmap(-1, 1)  # shared with forked processes
        self.was_terminated = False

    def serve(self) -> None:
        gc.disable()  # until the first request's imports are done
        signal.signal(signal.SIGTERM, self._on_sigterm)
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            self.request = None
            self.request = request = self.requests.get()
            try:
                self._launch(request)
            except Exception as error:
                traceback.print_exc()
                signalled = any(failure.exitcode == -9 for failure in getattr(error, "failures", {}).values())
                self._send(killed() if signalled else classify(error))

    def _on_sigterm(self, *_: object) -> None:
        """A scheduler signals every process of a job, and this one has the steps to save."""
        if not isinstance(self.request, Train):
            _exit_now(128 + signal.SIGTERM)
        self.stop[0] = self.was_terminated = True

    def _listen(self) -> None:
        try:
            while True:
                order = pickle.load(self.orders)
                self.stop[0] = order == STOP
                if order != STOP:
                    self.requests.put(order)
        finally:
            # The pipe closes when the kernel dies. Every write is atomic, so nothing has to be finished.
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
            _exit_now(0)

    def _launch(self, request: Request) -> None:
        from accelerate import notebook_launcher

        count = 1 if hosts.launched_processes() else request.setup.processes
        notebook_launcher(self._run, (request,), num_processes=count, use_port=_free_port() if count > 1 else "29500")

    def _run(self, request: Request) -> None:
        forked = os.getpid() != self.pid
        if forked:
            # In place of torch's handler. The parent keeps that, and gives these processes half a minute to save.
            signal.signal(signal.SIGTERM, self._on_sigterm)
            threading.Thread(target=self._exit_with_parent, daemon=True).start()
        if "diffusers" not in sys.modules:  # once it has seen a package, it counts on it
            sys.modules.update(dict.fromkeys(request.unneeded))  # type: ignore[arg-type]
        speaks = not forked or os.environ["RANK"] == "0"
        channel = Channel(
            self._send if speaks else lambda event: None, lambda: bool(self.stop[0]), hide_broken_packages()
        )
        outcome = execute(request, channel)
        if forked and isinstance(outcome, events.Failed) and outcome.kind == "crash":
            self._end_if_another_was_killed()
        if speaks or isinstance(outcome, events.Failed):
            self._send(outcome)
        if forked and isinstance(outcome, events.Failed):
            time.sleep(60)  # leaving now would fail the others, with errors that hide this one

    def _end_if_another_was_killed(self) -> None:
        """Then torch sends SIGTERM, before or after this process loses its connection, and the parent reports why."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self.was_terminated:
            signal.raise_signal(signal.SIGTERM)
        time.sleep(5)

    def _exit_with_parent(self) -> None:
        while os.getppid() == self.pid:
            time.sleep(0.5)
        os._exit(1)

    def _send(self, event: events.Event) -> None:
        self.answers.write(event.to_json().encode() + b"\n")
        self.answers.flush()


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
