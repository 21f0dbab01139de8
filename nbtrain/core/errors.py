"""The errors that nbtrain explains itself."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from nbtrain.core.findings import Finding, Level


class NbtrainError(Exception):
    """A failure whose message names the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback.
        return str(self).splitlines()


class StoppedByUser(KeyboardInterrupt):
    """The stop button's interrupt, which a notebook shows as a sentence."""

    def _render_traceback_(self) -> list[str]:
        return [str(self) or "Stopped."]


class UserError(NbtrainError, ValueError):
    """Something in the job, its files or the account has to change. `findings` has the causes, where it names any."""

    findings: tuple[Finding, ...] = ()

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = tuple(findings)

    @classmethod
    def about(cls, setting: str, message: str, code: str = "invalid_setting") -> Self:
        """Return an error that a change to one setting would mend."""
        return cls(message, [Finding(Level.ERROR, code, "", message, setting)])

    def as_findings(self, code: str, setting: str) -> tuple[Finding, ...]:
        """Return its findings, or else its message as one finding about `setting`."""
        return self.findings or (Finding(Level.ERROR, code, "", str(self), setting),)


class TrainingError(NbtrainError, RuntimeError):
    """The worker failed, and no other plan could save the job. `details` holds its traceback."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class NotDeliveredError(TrainingError):
    """The result has not reached the job's `output`. It is in `folder`, on this machine's own disk."""

    def __init__(self, message: str, folder: Path) -> None:
        super().__init__(message)
        self.folder = folder


class OutOfMemoryError(TrainingError):
    pass


class Fp16OverflowError(TrainingError):
    """A large model's values left fp16's range, or lost their digits, so it needs a safer mode."""

    def __init__(self, message: str = "The model overflows in fp16", details: str = "") -> None:
        super().__init__(message, details)


class DivergedError(TrainingError):
    """`step` is one whose weights are known to be useless, if there is such a step."""

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


class FeatureError(NbtrainError):
    """An optional package does not work here, so the job needs a plan without it."""

    def __init__(self, package: str, reason: str) -> None:
        super().__init__(f"{package} does not work here ({reason})")
        self.package = package


def summary(error: BaseException) -> str:
    """The first line of an error's message, for quoting inside another."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def listing(heading: str, lines: list[str], most: int = 200) -> str:
    rest = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "\n  ".join([heading, *lines[:most], *rest])
