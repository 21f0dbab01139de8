"""Measure the peak RAM for loading a transformer's sharded parts on the CPU, beside the size of the result."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from full_size import measure, random_model

from nbtrain.core.files import GIB
from nbtrain.settings.job import ModelJob

CASES = [
    ("transformer", "fp16", "plain"),
    ("transformer", "mixed", "plain"),
    ("transformer", "fp32", "plain"),
    ("transformer", "fp16", "nf4"),
    ("text_encoder", "fp32", "plain"),
]
ALLOWANCE_GIB = 2


def work(model: str, part: str, precision: str, storage: str, answer: str) -> None:
    """Load one part, and write its size in GiB to the file `answer`."""
    from nbtrain.models.describe import describe
    from nbtrain.worker.devices import DTYPES, HOST
    from nbtrain.worker.families import open_family

    family = open_family(describe(ModelJob(model=model)))
    module = family.load(part, DTYPES[precision], HOST, storage, precision == "mixed")
    Path(answer).write_text(str(sum(weight.nbytes for weight in module.parameters()) / GIB))


def main() -> None:
    """Load each case in a fresh process, and exit with 1 if any needs more than `ALLOWANCE_GIB` beyond its size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="where random models are kept")
    parser.add_argument("--model", default="flux2-klein")
    parser.add_argument("--work", nargs=5, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(*options.work)
        return
    model = str(random_model(options.model, options.models))
    extras = []
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "size")
        for case in CASES:
            seconds, peak = measure([sys.executable, __file__, "--work", model, *case, str(answer)])
            size = float(answer.read_text())
            extras.append(peak - size)
            print(*case, f"is {size:.2f} GiB; peak {peak:.2f}, {seconds:.0f} s", flush=True)
    raise SystemExit(max(extras) > ALLOWANCE_GIB)


if __name__ == "__main__":
    main()
