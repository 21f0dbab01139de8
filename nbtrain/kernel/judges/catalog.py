"""List the judges, by the name of their objective."""

from __future__ import annotations

from nbtrain.kernel.judges.judge import Judge
from nbtrain.kernel.judges.pairs import PairsJudge
from nbtrain.kernel.judges.subject import SubjectJudge
from nbtrain.settings.job import Job

JUDGES: dict[str, Judge] = {
    "subject": SubjectJudge(),
    "pairs": PairsJudge(),
}


def judge_of(job: Job) -> Judge:
    """Return the judge of the job's objective."""
    return JUDGES[job.objective.name]
