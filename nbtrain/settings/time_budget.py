"""`TimeBudget`: what a job's `minutes` mean for a run that may be under way."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class TimeBudget:
    """The `minutes` that a whole run may take, and what it has used of them."""

    minutes: float
    usual_steps: int
    """The length that the job would have by default."""
    done: int = 0
    """The steps that the run has done so far."""
    spent: float = 0.0
    """The minutes that those stand for."""
    is_fixed: bool = False
    """Whether the run has timed its steps for these minutes, so that its length is on record."""

    @property
    def left(self) -> float:
        """Return the minutes for the steps to come."""
        return self.minutes - self.spent

    @property
    def usable_steps(self) -> int:
        """Return the fewest steps from which a usable result can be expected: half of the usual ones."""
        return self.usual_steps // 2
