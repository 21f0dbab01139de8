"""Make a worker attend as a T4 does, and log its peak memory in each stage. Python runs this at start-up."""

from __future__ import annotations

import json
import os
import sys
from typing import Any


class Probe:
    """Writes one line of JSON for each of the worker's events, with the peak since the one before."""

    def __init__(self) -> None:
        import torch

        from nbtrain.worker.server import Server

        # A T4 has only the memory-efficient kernel, and the plain one for what that cannot take.
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.cuda = torch.cuda
        self.stage = "starting"
        send = Server._send

        def log_and_send(server: Server, event: Any) -> None:
            self.log(event)
            send(server, event)

        Server._send = log_and_send

    def log(self, event: Any) -> None:
        """Log the peak of the stage that led up to `event`, and note which stage comes next."""
        kind = type(event).__name__
        if self.cuda.is_initialized():
            peak_gib = self.cuda.max_memory_allocated() / 2**30
            self.cuda.reset_peak_memory_stats()
            if kind == "Step":  # the loop has read the peak, and reset it
                self.stage = "training"
                peak_gib = event.peak_gib
            with open(os.environ["PROBE_LOG"], "a") as log:
                log.write(json.dumps({"stage": self.stage, "peak_gib": peak_gib}) + "\n")
        if kind == "Progress":
            self.stage = str(event.stage)
        if kind in ("Preview", "Saved"):
            self.stage = "training"


def on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Start the probe when diffusers is first imported, which only a worker does."""
    if event == "import" and arguments[0].partition(".")[0] == "diffusers" and not started:
        started.append(True)
        Probe()


started: list[bool] = []
sys.addaudithook(on_audit)
