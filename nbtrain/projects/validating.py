"""Make a job of a draft that may have wrong settings, so that one mistake does not hide all the rest."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.errors import UserError, listing
from nbtrain.core.findings import Finding
from nbtrain.projects.draft import REQUIRED, Draft
from nbtrain.settings.job import Job


@dataclass(frozen=True)
class Validated:
    job: Job | None
    """Without the wrong settings. None if that gives no job."""
    mistakes: tuple[Finding, ...] = ()

    def required(self) -> Job:
        """Return the job. Raises `UserError` if a setting is wrong."""
        messages = [mistake.message for mistake in self.mistakes]
        if len(messages) > 1:
            raise UserError(listing(f"The job has {len(messages)} problems:", messages), self.mistakes)
        if messages:
            raise UserError(messages[0], self.mistakes)
        assert self.job
        return self.job


def validated(draft: Draft, folder: Path) -> Validated:
    """Leave out one wrong setting after another, until the rest makes a job."""
    settings = draft.merged()
    mistakes: dict[Finding, None] = {}
    while True:
        try:
            return Validated(Job(**settings).anchored(folder), tuple(mistakes))
        except UserError as error:
            found = error.as_findings("invalid_setting", "job")
        mistakes |= dict.fromkeys(found)
        wrong = {finding.setting for finding in found}
        rest = {name: value for name, value in settings.items() if name not in wrong}
        rest |= {name: value for name, value in REQUIRED.items() if name in wrong}
        if rest == settings:
            return Validated(None, tuple(mistakes))
        settings = rest
