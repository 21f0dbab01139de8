"""Log each optimizer step of any trainer. Python runs this at start-up in every process of a contender."""

from __future__ import annotations

import json
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any

FEWEST_WEIGHTS = 16  # an optimizer with fewer is the start-up check's


class Probe:
    """A hook on all of torch's optimizers, which writes one line of JSON for each step."""

    def __init__(self) -> None:
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self.cuda = torch.cuda
        self.steps = 0
        self.count = None
        operators = runpy.run_path(str(Path(__file__).parents[2] / "nbtrain/worker/profiling/operators.py"))
        self.kind = operators["OperatorCount"]
        register_optimizer_step_post_hook(self.after_step)

    def after_step(self, optimizer: Any, *_: object) -> None:
        """Log the step, and count the next one's operators while `PROBE_COUNT` asks for that."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if len(weights) < FEWEST_WEIGHTS:
            return
        self.steps += 1
        row = {"trained": sum(weight.numel() for weight in weights)}
        if self.count:
            self.count.__exit__(None, None, None)
            row |= {"flops": self.count.flops, "launches": self.count.launches.total()}
            self.count = None
        if weights[0].is_cuda:
            self.cuda.synchronize()
            row["card_bytes"] = self.cuda.max_memory_allocated()
        with open(os.environ["PROBE_LOG"], "a") as log:
            log.write(json.dumps(row | {"time": time.perf_counter()}) + "\n")
        if self.steps <= int(os.environ["PROBE_COUNT"]):
            self.count = self.kind().__enter__()


def on_audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Start the probe when diffusers is first imported."""
    # A process that never imports diffusers, such as a notebook's kernel, is not made to import torch.
    if event == "import" and arguments[0].partition(".")[0] == "diffusers" and not started:
        started.append(True)
        Probe()


started: list[bool] = []
sys.addaudithook(on_audit)
