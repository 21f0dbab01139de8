"""A project's queue: variations on the form's job, each of which trains an attempt of its own."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.projects.project import Project
from nbtrain.projects.settings import as_stored
from nbtrain.settings.job import Job

NOT_VARIED = ("output", "captions", "excluded", "concepts", "preview_prompts", "prompt", "class_prompt")
"""They name the attempt, or hold text in which a comma is no separator."""
_COMMA_IN_A_NUMBER = re.compile(r"\d,\d{3}|\b0,\d")  # 1,000 or 0,5


def add(project: Project, setting: str, typed: str) -> None:
    """Queue one variation for each value in `typed`. If one of them is wrong, none is queued."""
    if _COMMA_IN_A_NUMBER.search(typed):
        raise UserError(f"{typed.strip()} could be one number or several. Write one as 0.5, and several as 100, 200.")
    values = [value.strip() for value in typed.replace(";", ",").split(",") if value.strip()]
    if not values:
        raise UserError(f"Type the values of {setting} to try, with commas between them.")
    job = project.settings.job
    new = [as_stored({setting: getattr(job.replace(**{setting: value}), setting)}) for value in values]
    with project.settings.changing() as draft:
        for changes in new:
            if changes not in draft.variations:
                draft.variations = [*draft.variations, changes]


def remove(project: Project, changes: dict[str, Any]) -> None:
    """Take a variation out of the queue. An attempt that it has trained stays."""
    with project.settings.changing() as draft:
        draft.variations = [other for other in draft.variations if other != changes]


def jobs(project: Project, own: Job) -> tuple[list[Job], list[str]]:
    """Return the queue's jobs, and a sentence for each variation that is left out. `own` is the form's job."""
    made = []
    left_out = []
    taken = [Path(own.output)]
    for changes in project.settings.draft.variations:
        try:
            job = project.variation(changes, taken)
        except UserError as error:
            left_out.append(f"{in_words(changes)} is left out: {error}")
            continue
        if job.replace(output=own.output) == own:
            left_out.append(f"{in_words(changes)} is left out, since that is the form's own job.")
            continue
        made.append(job)
        taken.append(Path(job.output))
    return made, left_out


def in_words(changes: dict[str, Any]) -> str:
    """Return a variation as it is shown, such as "rank = 8"."""
    return ", ".join(f"{name} = {value}" for name, value in changes.items())
