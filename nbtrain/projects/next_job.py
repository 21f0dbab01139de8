"""Make the job that follows a verdict's advice, and keep the project's form in step with it."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from nbtrain.core.errors import UserError
from nbtrain.core.run_folder import FORM
from nbtrain.projects.attempts import unused_output
from nbtrain.projects.project import Project
from nbtrain.scoring.verdicts import NextStep
from nbtrain.settings.job import Job


def next_job(job: Job, next_step: NextStep) -> Job:
    """Return a run's job with the advised settings. To try again, it gets a new folder beside the run's."""
    output = Path(job.output)
    changed = job.replace(**next_step.settings)
    if next_step.action == "try_again":
        changed = changed.replace(output=unused_output(output))
    project = _project_that_trains(output)
    if not project:
        return changed
    # Otherwise the next Run All would go back to the old settings.
    project.update(**next_step.settings)
    project.choose_attempt(Path(changed.output))
    return project.begin()


def _project_that_trains(output: Path) -> Project | None:
    """Return the run's project, unless its form has moved on to another attempt or has a mistake in it."""
    if os.path.isfile(output.parent / FORM):
        project = Project(output.parent)
        with suppress(UserError):
            if Path(project.job().output) == output and not project.problems():
                return project
    return None
