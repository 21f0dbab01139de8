"""Plot the results of quality_practice.py and quality_ddpm.py."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from trials import RESULTS, Curve

COLOURS = {"classic": "#8b8d98", "fast": "#1f6feb"}


def draw(axes: Any, curves: dict[str, Curve], measure: str, title: str, label: str) -> None:
    """Plot one measure against FLOPs, with a line for each recipe."""
    for name, curve in curves.items():
        recipe, _, variant = name.partition(", ")
        means, errors = zip(*(point[measure] for point in curve), strict=True)
        flops = [point["TFLOP"][0] for point in curve]
        axes.errorbar(flops, means, errors, fmt="o--" if variant else "o-", color=COLOURS[recipe], label=name, ms=4)
    axes.set(title=title, xlabel="TFLOP", ylabel=label, xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")


def main() -> None:
    """Save the four plots as one image."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--output", type=Path, default=Path("docs/images/quality.png"))
    options = parser.parse_args()
    practice, ddpm = (json.loads((options.results / f"{name}.json").read_text()) for name in ("practice", "ddpm"))
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    above, below = figure.subplots(2, 2)
    for axes, (title, curves) in zip(above, practice.items(), strict=True):
        draw(axes, curves, "quality", f"Practice model, {title}", "quality (higher is better)")
        axes.set_ylim(0, 1.03)
    whole = {name: ddpm[name] for recipe in COLOURS for name in (recipe, f"{recipe}, with a prior")}
    for axes, measure in zip(below, ("held out", "other pictures"), strict=True):
        draw(axes, whole, measure, f"Real DDPM, {measure}", "loss over the base's (lower is better)")
    figure.savefig(options.output, dpi=100)


if __name__ == "__main__":
    main()
