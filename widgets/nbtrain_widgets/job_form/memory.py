"""The form's memory bar: the planner's answer, in plain words."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

import nbtrain
from nbtrain.core.text import counted
from nbtrain.kernel import local
from nbtrain.kernel.progress import ProgressBar
from nbtrain.planning import explanation
from nbtrain.planning.hardware import CARDS
from nbtrain.resolving.resolved import Resolved
from nbtrain_widgets import parts


class MemoryBar(widgets.VBox):
    """Shows whether the job fits the chosen card, and offers the nearest job that does."""

    def __init__(self, refresh: Callable[[], None], apply: Callable[[dict[str, Any]], None]) -> None:
        sizes = [(f"{size} GiB card", size) for size in (4, 6, 8, 12, 16, 24)]
        self.card = widgets.Dropdown(
            options=[("this machine", ""), *((name, name) for name in CARDS), *sizes],
            value="",
            layout={"width": "160px"},
        )
        self.card.observe(lambda _: refresh(), "value")
        self.view = widgets.HTML()
        self.nearest: dict[str, Any] = {}
        self.offer = parts.button("Use the nearest job that fits", lambda: apply(self.nearest), primary=True)
        self.offer.layout.align_self = "flex-start"
        super().__init__(
            [parts.row(widgets.Label("Plan for", layout={"width": "190px"}), self.card), self.view, self.offer]
        )
        self.add_class("nbtrain-memory")

    def plan(self, resolved: Resolved) -> nbtrain.Plan:
        """Return the plan for the card that is chosen."""
        return local.plan_for_card(resolved, self.card.value or None, ProgressBar())

    def display(self, plan: nbtrain.Plan | None, photos: int) -> None:
        """Show the plan for a job with this many photos, or nothing if there is no plan."""
        self.nearest = {}
        description = ""
        if plan:
            self.nearest = plan.nearest or {}
            description = _describe(plan, photos)
        self.view.value = description
        parts.show(self.offer, self.nearest)


def short_duration(plan: nbtrain.Plan) -> str:
    """Return the planned time, such as "about 12 min", without how it is known."""
    time, _source = explanation.duration(plan)
    return time


def _describe(plan: nbtrain.Plan, photos: int) -> str:
    job = plan.job
    peak = max(plan.stages.values())
    each = job.batch_size * job.gradient_accumulation
    seen = f"{counted(job.steps, 'step')} x {counted(each, 'photo')}"
    if photos:
        seen += f" = each of your {photos} about {job.steps * each / photos:.3g} times"
    facts = [seen, plan.duration]
    verdict = [plan.advice]
    if plan.download_gib:
        facts.append(f"a download of {plan.download_gib:.1f} GiB")
    if plan.fits:
        verdict.append(f"It needs {peak:.2f} of {plan.budget_gib:.1f} GiB.")
    choices = [f"{name.replace('_', ' ')} {value}: {why}" for name, value, why in explanation.choices(plan)]
    colour = parts.GREEN if plan.fits else parts.RED
    return (
        parts.text(" ".join(verdict), colour)
        + parts.bar(peak / max(plan.budget_gib, 1e-9), colour)
        + parts.text("; ".join(facts) + ".")
        + parts.text("\n".join(plan.notes), parts.AMBER)
        + f'<details style="color:{parts.GREY};font-size:12px"><summary>What the planner chose</summary>'
        + parts.text("\n".join([*choices, f"minutes: {explanation.times(plan)}"]))
        + "</details>"
    )
