"""Measure the peak RAM for loading and exporting a full-size model with random fp16 weights, all on the CPU."""

from __future__ import annotations

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from full_size import measure, random_model

from nbtrain.settings.job import ModelJob


def work(what: str, model: str, folder: str, target: str) -> None:
    """Do one piece of work. This runs in a process of its own, whose RAM is measured."""
    import torch

    from nbtrain.loras.shapes import shapes_for
    from nbtrain.models.describe import describe
    from nbtrain.models.fetch import fetch
    from nbtrain.planning.setup import Setup
    from nbtrain.tasks import Channel
    from nbtrain.worker.context import Context
    from nbtrain.worker.export import whole_model
    from nbtrain.worker.families import open_family
    from nbtrain.worker.processes import Processes
    from nbtrain.worker.tensorfiles import TensorFiles, stream_tensors

    job = ModelJob(model=model, config_from=folder if model != folder else None)
    family = open_family(fetch(describe(job), job))
    setup = Setup(1024, precision="fp16")
    if what == "load":
        # More than a job ever holds: every part at once, with every page touched.
        parts = [family.load(part, torch.float16, torch.device("cpu")) for part in family.base.spec.weighted_parts]
        assert all(weight.max().isfinite() for part in parts for weight in part.parameters())
        return
    context = Context(job, setup, family, Processes(setup), Channel(print))
    if what == "full":
        weights = TensorFiles([Path(target)])
        whole_model.write_folder(
            replace(context, job=job.replace(method="full")), weights, Path(target).with_suffix("")
        )
        return
    if what == "checkpoint":  # from a card, the weights come to the host one at a time too
        shapes = family.empty("unet", torch.float32).named_parameters(prefix="unet")
        stream_tensors(((name, torch.full(weight.shape, 0.01)) for name, weight in shapes), Path(target), {})
        return
    lora = {}
    layers = family.base.layers
    for name in shapes_for(job, family.base):
        rows, columns = layers[name]
        lora |= {
            f"{name}.lora_A.weight": torch.randn(4, columns) / 99,
            f"{name}.lora_B.weight": torch.randn(rows, 4) / 99,
        }
    if what == "file":
        whole_model.write_single_file(context, lora, Path(target))
    else:
        whole_model.write_folder(context, lora, Path(target))


def main() -> None:
    """Run each piece of work in a fresh process, and print its peak RAM."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="where random models are kept")
    parser.add_argument("--model", default="sdxl")
    parser.add_argument("--work", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(*options.work)
        return
    folder = str(random_model(options.model, options.models))
    with tempfile.TemporaryDirectory(dir=Path(folder).parent) as scratch:
        file = f"{scratch}/model.safetensors"
        for label, arguments in {
            "load a folder": ["load", folder, folder, ""],
            "merge a LoRA into a single file": ["file", folder, folder, file],
            "load that single file": ["load", file, folder, ""],
            "merge a LoRA into a folder": ["folder", folder, folder, f"{scratch}/merged"],
            "write a full fine-tune's fp32 weights": ["checkpoint", folder, folder, f"{scratch}/full.safetensors"],
            "export those as a folder": ["full", folder, folder, f"{scratch}/full.safetensors"],
        }.items():
            seconds, peak = measure([sys.executable, __file__, "--work", *arguments])
            print(f"{label}: peak {peak:.1f} GiB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
