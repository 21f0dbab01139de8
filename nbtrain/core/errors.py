"""The errors that nbtrain explains itself."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from nbtrain.core.findings import Finding, Level


class NbtrainError(Exception):
    """A failure whose message names the cause and the fix.

    `code` is a stable name for the cause, such as `run_is_busy`, or empty. The message's wording may change.
    """

    code: str = ""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback.
        return str(self).splitlines()


class StoppedByUser(KeyboardInterrupt):
    """Raised when the user presses the stop button. A notebook shows it as a sentence, without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self) or "Stopped."]


class UserError(NbtrainError, ValueError):
    """Raised when something in the job, its files or the account has to change.

    `findings` lists the causes, each with a code and the setting that fixes it. It may be empty.
    """

    findings: tuple[Finding, ...] = ()

    def __init__(self, message: str, findings: Iterable[Finding] = (), *, code: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.findings = tuple(findings)

    @classmethod
    def about(cls, setting: str, message: str, code: str = "invalid_setting") -> Self:
        """Return an error with one finding, which says that changing `setting` fixes the problem."""
        return cls(message, [Finding(Level.ERROR, code, "", message, setting)])

    def as_findings(self, code: str, setting: str) -> tuple[Finding, ...]:
        """Return its findings, or else its message as one finding about `setting`."""
        return self.findings or (Finding(Level.ERROR, code, "", str(self), setting),)


class TrainingError(NbtrainError, RuntimeError):
    """Raised when the worker fails and no other plan can save the job. `details` holds its traceback."""

    def __init__(self, message: str, details: str = "", *, code: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.details = details


class NotDeliveredError(TrainingError):
    """Raised when the result could not be copied to the job's `output`. It is in `folder`, on the local disk."""

    def __init__(self, message: str, folder: Path) -> None:
        super().__init__(message)
        self.folder = folder


class OutOfMemoryError(TrainingError):
    """Raised when a job runs out of memory and no leaner plan is left to try."""


class Fp16OverflowError(TrainingError):
    """Raised when a model's values overflow or lose their precision in fp16, so it needs a safer mode."""

    def __init__(
        self, message: str = "The model overflows in fp16", details: str = "", *, code: str = "overflow"
    ) -> None:
        super().__init__(message, details, code=code)


class DivergedError(TrainingError):
    """Raised when training diverges. `step` is a step whose weights are known to be unusable, or None."""

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


class FeatureError(NbtrainError):
    """Raised when the optional `package` does not work here, so the job needs a plan without it."""

    def __init__(self, package: str, reason: str) -> None:
        super().__init__(f"{package} does not work here ({reason})")
        self.package = package


def summary(error: BaseException) -> str:
    """Return the first line of an error's message, to quote inside another message."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0][:300]


def listing(heading: str, lines: list[str], most: int = 200) -> str:
    """Return `heading` with up to `most` of the `lines` indented below it, and a count of the rest."""
    shown = [heading, *lines[:most]]
    if len(lines) > most:
        shown.append(f"and {len(lines) - most} more")
    return "\n  ".join(shown)
