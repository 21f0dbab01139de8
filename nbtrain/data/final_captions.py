"""Choose the captions that a photo is trained with, and check them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from nbtrain.core.findings import Findings
from nbtrain.core.text import PLACEHOLDER, with_trigger
from nbtrain.data.captions import caption_lines, caption_marks
from nbtrain.data.captions.model_captions import Written
from nbtrain.data.captions.triggers import has_word, trigger_in
from nbtrain.data.photos import Entry, Photo
from nbtrain.settings.job import Concept, Job
from nbtrain.settings.limits import MOST_CAPTION_CHARACTERS

Origin = Literal["user", "model", "folder", "prompt"]


@dataclass(frozen=True)
class ChosenCaptions:
    """A photo's captions, and where they came from."""

    texts: tuple[str, ...]
    """The captions as they were written, with kohya's marks."""
    trigger: str | None
    origin: Origin
    written_by: str | None = None
    """The model that wrote them."""

    def apply_to(self, photo: Photo, entry: Entry, concept: Concept) -> Photo:
        """Return the photo with its final captions, repeats and class."""
        expanded = [caption for text in self.texts for caption in caption_marks.expand_wildcards(text)]
        caption, *others = map(caption_marks.without_marks, expanded or [""])
        marked_captions: tuple[str, ...] = ()
        if any(map(caption_marks.has_marks, expanded)):
            marked_captions = tuple(expanded)
        return replace(
            photo,
            caption=caption,
            other_captions=tuple(others),
            marked_captions=marked_captions,
            trigger=self.trigger,
            written_by=self.written_by,
            repeats=entry.repeats * concept.repeats,
            class_prompt=concept.class_prompt,
        )

    def check(self, file: str, job: Job, among_captioned: bool, findings: Findings) -> None:
        """Add what is wrong with these captions to `findings`. `among_captioned` says whether other photos have any."""
        if not self.texts:
            findings.error("no_caption", file, "has no caption. Write one, or give the job a prompt", "prompt")
        elif any(len(text) > MOST_CAPTION_CHARACTERS for text in self.texts):
            message = f"its caption is over the limit of {MOST_CAPTION_CHARACTERS:,} characters. Shorten it"
            findings.error("caption_too_long", file, message)
        elif any(map(PLACEHOLDER.search, self.texts)):
            message = "its caption has [trigger], and the job has no trigger word. Set trigger"
            findings.error("no_trigger", file, message, "trigger")
        elif job.add_trigger and not self.trigger:
            findings.error("no_trigger", file, "add_trigger needs a trigger word. Set trigger", "trigger")
        elif self.origin == "prompt":
            if among_captioned:
                findings.warn("prompt_as_caption", file, "has no caption, so the prompt is used")
        elif self.trigger and not all(_always_has(text, self.trigger) for text in self.texts):
            message = f'its caption lacks the trigger word "{self.trigger}"'
            findings.warn("caption_lacks_trigger", file, message, "add_trigger")


def choose_captions(
    job: Job, concept: Concept, entry: Entry, edit: str, written: Written | None, findings: Findings
) -> ChosenCaptions:
    """Return a photo's captions: its `edit`, its own, what a model has `written`, its folder's words, or the prompt."""
    job_trigger = trigger_in(job, concept)
    trigger = job_trigger
    if not concept.trigger and job.objective.has_subject:
        trigger = job_trigger or entry.trigger
    users_captions = caption_lines.from_text(edit, entry.file, job, trigger, findings) or entry.captions

    origin: Origin
    written_by = None
    if users_captions:
        origin = "user"
        texts = list(users_captions)
    elif written:
        origin = "model"
        texts = [written.caption(as_named(concept, entry))]
        written_by = written.model
    elif entry.name and job.objective.has_subject:
        origin = "folder"
        texts = [entry.name]
    else:
        origin = "prompt"
        prompt = concept.prompt
        if not prompt and job.objective.has_subject:
            prompt = job_trigger
        elif not prompt:
            prompt = job.instruction
        texts = [prompt] if prompt else []

    captions = []
    for text in texts:
        caption = with_trigger(text, trigger)
        # The user's own words are changed only if the job asks for that.
        may_add_trigger = job.add_trigger or origin != "user"
        if trigger and may_add_trigger and not _always_has(caption, trigger):
            caption = f"{trigger}, {caption}"
        captions.append(caption)
    return ChosenCaptions(tuple(captions), trigger, origin, written_by)


def _always_has(text: str, trigger: str) -> bool:
    """Return whether the caption holds the trigger, whatever its wildcards choose."""
    return all(has_word(caption, trigger) for caption in caption_marks.expand_wildcards(text))


def as_named(concept: Concept, entry: Entry) -> Concept:
    """Return the concept with a kohya folder's words for its prompt, where it has none of its own."""
    if not entry.name:
        return concept
    return concept.model_copy(
        update={"prompt": entry.name, "trigger": concept.trigger or entry.trigger, "class_prompt": None}
    )
