"""Plan the steps that fill a time budget, and say so if they are too few or very many."""

from __future__ import annotations

import bisect
import math
from dataclasses import replace
from typing import Any

from nbtrain.core.text import counted
from nbtrain.planning.explanation import as_settings
from nbtrain.planning.plan import Plan, smaller_models, smaller_sizes
from nbtrain.planning.times import Wait
from nbtrain.settings.limits import MOST_STEPS
from nbtrain.settings.time_budget import TimeBudget

_LEAST_USEFUL_SIDE = 384
_MANY_TIMES_THE_USUAL = 2


def filling(plan: Plan, budget: TimeBudget) -> Plan:
    """Return the plan with as many steps as are likely to fit the budget, and with a note on them."""
    steps = budget.done + max(1, steps_within(plan, budget.left))
    filled = Plan(replace(plan.planner, job=plan.job.replace(steps=steps)), plan.notes)
    filled.timed_seconds = plan.timed_seconds
    filled.time_budget = budget
    if steps < budget.usable_steps:
        filled.quicker = _quicker(plan, budget)
    filled.notes += (describe_length(filled, budget),)
    return filled


def steps_within(plan: Plan, minutes: float) -> int:
    """Return the most steps that the plan has time for, which is 0 if the preparation takes all of it."""
    return bisect.bisect_right(range(1, MOST_STEPS), minutes, key=lambda steps: _minutes_for(plan, steps))


def describe_length(plan: Plan, budget: TimeBudget) -> str:
    """Return, in words, what a plan that fills the budget makes of it."""
    steps = plan.job.steps
    has_room = steps_within(plan, budget.left) > 0
    if steps < budget.usable_steps or not has_room:
        room = f"it has room for about {counted(steps, 'step')}"
        if not has_room:
            room = "the preparation would take all of it, so train refuses it"
        lacking = max(1, budget.usable_steps - budget.done)
        needed = math.ceil(budget.spent + _minutes_for(plan, lacking))
        text = (
            f"minutes = {budget.minutes:g} is too short for a usable result: {room}. This job usually takes"
            f" {budget.usual_steps} steps. Give it at least {counted(needed, 'minute')}"
        )
        if plan.quicker:
            text += f", or keep the time and set {as_settings(plan.quicker)}"
        return f"{text}."
    text = f"minutes = {budget.minutes:g} is about {steps} steps. The first ones are timed, which fixes the number."
    if steps > _MANY_TIMES_THE_USUAL * budget.usual_steps:
        text += f" This job usually takes only {budget.usual_steps}, so an earlier checkpoint may be the best one."
    return text


def _minutes_for(plan: Plan, steps: int) -> float:
    """Return the minutes of `train`, which begins after the install."""
    times = plan.times_for(steps)
    return sum(times.values()) - times[Wait.INSTALL]


def _quicker(plan: Plan, budget: TimeBudget) -> dict[str, Any] | None:
    """Return the mildest change of resolution or model for which the budget is enough, or None if there is none."""
    base = plan.planner.base
    if budget.done:  # a run that is under way can change neither
        return None
    sizes = [size for size in smaller_sizes(plan.setup.resolution, base) if size["resolution"] >= _LEAST_USEFUL_SIDE]
    for changes in [*sizes, *smaller_models(plan.job, base)]:
        changed = plan.with_changes(changes)
        if changed and changed.fits and steps_within(changed, budget.left) >= budget.usable_steps:
            return changes
    return None
