"""`Finding`: one thing that was noticed about a job. Code and tests look at its code, never at its wording."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

_MOST_LINES_FOR_ONE_CODE = 3


class Level(StrEnum):
    """How serious a finding is."""

    ERROR = "error"
    """The job cannot be trained until this is fixed or answered."""
    WARNING = "warning"
    SKIPPED = "skipped"
    """A file that is not used."""
    NOTE = "note"


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that nbtrain noticed about a job, its photos or its model.

    `code` is a stable name for the kind of finding, such as `invalid_setting`. `message` explains it to a person, and
    its wording may change.
    """

    level: Level
    code: str
    file: str
    """Empty if the finding is about the job's settings."""
    message: str
    setting: str = ""
    """The setting that fixes or answers it."""
    answers: tuple[str | bool, ...] = ()
    """For a question: the values of `setting` to choose from."""

    def __str__(self) -> str:
        if self.level is Level.SKIPPED:
            return f"{self.file}: skipped, {self.message}"
        if self.file:
            return f"{self.file}: {self.message}"
        return self.message

    def as_sentence(self) -> str:
        """Return the finding as one line that ends with a full stop or a question mark."""
        line = str(self)
        if line.endswith((".", "?")):
            return line
        return f"{line}."

    def about(self, file: str) -> Finding:
        """Return the same finding with `file` as its file name."""
        if file == self.file:
            return self
        return replace(self, file=file)

    def to_json(self) -> dict[str, Any]:
        """Return a dict of `code`, `file`, `message`, `level` and `setting`, with None for an empty file or setting."""
        return {
            "code": self.code,
            "file": self.file or None,
            "message": self.message,
            "level": self.level.value,
            "setting": self.setting or None,
        }


class Findings(list[Finding]):
    """A list of findings, with a method to add each kind."""

    def error(self, code: str, file: str, message: str, setting: str = "") -> None:
        """Add a problem that stops the job from training."""
        self.append(Finding(Level.ERROR, code, file, message, setting))

    def ask(self, code: str, file: str, message: str, setting: str, answers: Iterable[str | bool]) -> None:
        """Add an error that only the user can settle, by giving `setting` one of the `answers`."""
        self.append(Finding(Level.ERROR, code, file, message, setting, tuple(answers)))

    def warn(self, code: str, file: str, message: str, setting: str = "") -> None:
        """Add a likely mistake that does not stop the job."""
        self.append(Finding(Level.WARNING, code, file, message, setting))

    def skip(self, code: str, file: str, reason: str) -> None:
        """Record that `file` is not used, and why."""
        self.append(Finding(Level.SKIPPED, code, file, reason))

    def note(self, code: str, file: str, message: str, setting: str = "") -> None:
        """Add a piece of information that needs no action."""
        self.append(Finding(Level.NOTE, code, file, message, setting))


def at_level(findings: Iterable[Finding], *levels: Level) -> list[Finding]:
    """Return the findings that have one of these levels."""
    return [finding for finding in findings if finding.level in levels]


def summarise(findings: Iterable[Finding]) -> list[str]:
    """Return a line for each finding, or one line for many files that have the same code."""
    by_code = defaultdict(list)
    for finding in findings:
        by_code[finding.code].append(finding)
    lines: list[str] = []
    for alike in by_code.values():
        first = alike[0]
        if len(alike) <= _MOST_LINES_FOR_ONE_CODE or not first.file:
            lines += map(str, alike)
        elif all(finding.message == first.message for finding in alike):
            files = f"{first.file}, {alike[1].file} and {len(alike) - 2} more"
            lines.append(str(first.about(files)))
        else:
            lines.append(f"{first} (and {len(alike) - 1} more like it)")
    return lines
