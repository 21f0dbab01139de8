"""Time a forward and a backward pass of SD1.5's full-size UNet under each adapter, and measure the peak RAM.

The weights are random and in fp32, and the picture has 512 px. The rows for LyCORIS need `pip install lycoris-lora`.
"""

from __future__ import annotations

import resource
import subprocess
import sys
import time
from typing import Any

LOKR = {"adapter": "lokr", "rank": 1024, "lokr_factor": 4}
KINDS: dict[str, dict[str, Any]] = {
    "lora": {"rank": 16},
    "lokr": LOKR,
    "lycoris-lokr": LOKR,
    "loha": {"adapter": "loha", "rank": 16},
}
PASSES = 3


def measure(kind: str) -> str:
    """Return the report for one kind. It needs a process of its own, since it reads that process's peak."""
    import torch

    from nbtrain.loras.shapes import shapes_for
    from nbtrain.models.describe import describe
    from nbtrain.settings.job import ModelJob
    from nbtrain.worker.adapters.catalog import open_adapter
    from nbtrain.worker.families import open_family

    job = ModelJob(model="sd15", targets="attention_ff", **KINDS[kind])
    base = describe(job)
    unet = open_family(base).empty("unet", torch.float32).to_empty(device="cpu").requires_grad_(False)
    for weight in unet.parameters():
        weight.uniform_(-0.02, 0.02)
    parts = torch.nn.ModuleDict({"unet": unet})
    if kind == "lycoris-lokr":
        from lycoris.modules.lokr import LokrModule

        for number, name in enumerate(shapes_for(job, base)):
            parts[str(number)] = LokrModule(name, parts.get_submodule(name), lora_dim=10_000, factor=job.lokr_factor)
            parts[str(number)].apply_to()
    else:
        adapter = open_adapter(job, base)
        adapter.attach(parts)
        adapter.initialise({name: weight for name, weight in parts.named_parameters() if weight.requires_grad})
        adapter.switch(parts, torch.float32).switch_on()

    seconds = []
    for _ in range(PASSES):
        began = time.perf_counter()
        unet(torch.randn(1, 4, 64, 64), 500, torch.randn(1, 77, 768)).sample.square().mean().backward()
        seconds.append(time.perf_counter() - began)
    count = sum(weight.numel() for weight in parts.parameters() if weight.grad is not None)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{kind}: {count / 1e6:.1f} M weights, {min(seconds):.1f} s at best, {peak_gib:.2f} GiB"


def main() -> None:
    """Measure the kind on the command line, or each kind in turn."""
    if len(sys.argv) > 1:
        print(measure(sys.argv[1]))
        return
    for kind in KINDS:
        subprocess.run([sys.executable, __file__, kind], check=False)


if __name__ == "__main__":
    main()
