"""Check a job's settings, without looking at its photos."""

from __future__ import annotations

from nbtrain.core.findings import Findings
from nbtrain.data.captions.triggers import trigger_candidates, trigger_words
from nbtrain.models.base import Base
from nbtrain.settings.conflicts import unused_settings
from nbtrain.settings.job import NO_TRIGGER, Job
from nbtrain.settings.rates import rate_warnings

_MOST_ANSWERS = 5


def check_settings(given_job: Job, job: Job, base: Base, findings: Findings) -> None:
    """Add findings about the settings. `given_job` is as the user gave it, and `job` has its defaults too."""
    for note in base.notes:
        findings.warn("base_model", "", note, "model")
    for warning in rate_warnings(job, base.is_full_size):
        findings.warn("unusual_rate", "", warning, "learning_rate")
    for name in unused_settings(job.method):
        if name in given_job.model_fields_set and getattr(given_job, name) not in (None, False, "classic", "lora"):
            findings.warn("unused_setting", "", f'{name} is not used, since method is "{job.method}".', name)
    if job.embedding_vectors and len(trigger_words(job)) != 1:
        message = 'An embedding is learned for one word. Name it, as in trigger = "sks", and use it in the captions.'
        findings.error("embedding_needs_trigger", "", message, "trigger")


def ask_about_triggers(job: Job, has_begun: bool, findings: Findings) -> None:
    """Add a question for each prompt in which several words could be the trigger."""
    if not job.objective.has_subject:
        return
    # A run that is under way was trained without an answer. It needs one only where its captions depend on that.
    if has_begun and not job.add_trigger and not job.tag_dropout:
        return
    doubts = {}
    for concept in job.all_concepts:
        candidates = trigger_candidates(concept)
        if not concept.trigger and len(candidates) > 1:
            doubts[concept.prompt] = candidates[:_MOST_ANSWERS]
    for prompt, candidates in doubts.items():
        words = " or ".join(f'"{word}"' for word in candidates)
        if prompt == job.prompt:
            where = "trigger"
            answers = [*candidates, NO_TRIGGER]
        else:
            where = "that concept's trigger"
            answers = []
        shown = (prompt or "")[:80]
        message = (
            f'Which word of "{shown}" is the trigger, the one that is to call up your subject?'
            f' Set {where} to {words}, or to "{NO_TRIGGER}" if there is none.'
        )
        findings.ask("trigger_in_doubt", "", message, "trigger", answers)
