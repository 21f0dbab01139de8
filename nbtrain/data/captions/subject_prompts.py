"""Build the prompt that calls up a job's subject, for previews, scores and whatever is published."""

from __future__ import annotations

from nbtrain.core.prompt_weights import keeping_plain
from nbtrain.core.text import with_trigger
from nbtrain.data.captions import caption_marks
from nbtrain.data.captions.triggers import has_word, trigger_in, trigger_words
from nbtrain.settings.job import Concept, Job


def subject_prompt(job: Job, concept: Concept) -> str | None:
    """Return the concept's prompt with its trigger, and without kohya's marks. It never comes from a caption."""
    trigger = trigger_in(job, concept)
    text = concept.prompt
    if not text and trigger:
        text = concept.class_prompt
    if not text:
        return None
    first_choice = caption_marks.expand_wildcards(with_trigger(text, trigger))[0]
    prompt = caption_marks.without_marks(first_choice)
    if trigger and not has_word(prompt, trigger):
        return f"{trigger}, {prompt}"
    return prompt


def subject_prompts(job: Job) -> list[str]:
    """Return the subject prompt of each of the job's concepts that has one."""
    prompts = [subject_prompt(job, concept) for concept in job.all_concepts]
    return [prompt for prompt in prompts if prompt]


def as_in_a1111(prompt: str, job: Job) -> str:
    """Return a typed prompt in A1111's syntax. Brackets in the job's own prompts and triggers stay plain text."""
    trained = [*subject_prompts(job), *trigger_words(job)]
    trained += [concept.class_prompt for concept in job.all_concepts if concept.class_prompt]
    return keeping_plain(prompt, set(trained))
