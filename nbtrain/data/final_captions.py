"""Which captions a photo is trained with, and what is wrong with them."""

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
class Chosen:
    """A photo's captions."""

    texts: tuple[str, ...]
    """As they were written, with kohya's marks."""
    trigger: str | None
    origin: Origin
    written_by: str | None = None
    """The model that wrote them."""

    def given_to(self, photo: Photo, entry: Entry, concept: Concept) -> Photo:
        """Return the photo with its final captions, repeats and class."""
        expanded = [one for text in self.texts for one in caption_marks.expand_wildcards(text)]
        caption, *others = map(caption_marks.without_marks, expanded or [""])
        return replace(
            photo,
            caption=caption,
            other_captions=tuple(others),
            marked_captions=tuple(expanded) if any(map(caption_marks.has_marks, expanded)) else (),
            trigger=self.trigger,
            written_by=self.written_by,
            repeats=entry.repeats * concept.repeats,
            class_prompt=concept.class_prompt,
        )

    def judge(self, file: str, job: Job, among_captioned: bool, findings: Findings) -> None:
        """Add what is wrong with these captions to `findings`."""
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


def choose(job: Job, concept: Concept, entry: Entry, edit: str, written: Written | None, findings: Findings) -> Chosen:
    """Return a photo's captions: its `edit`, its own, what a model has `written`, or else the job's prompt."""
    stated = trigger_in(job, concept)
    trigger = stated
    if not (concept.trigger or job.has_pairs):
        trigger = stated or entry.trigger
    own = caption_lines.from_text(edit, entry.file, job, trigger, findings) or entry.captions

    origin: Origin
    if own:
        origin, texts = "user", list(own)
    elif written:
        origin, texts = "model", [written.caption(as_named(concept, entry))]
    elif entry.name and not job.has_pairs:
        origin, texts = "folder", [entry.name]
    else:
        prompt = concept.prompt or (job.instruction if job.has_pairs else stated)
        origin, texts = "prompt", [prompt] if prompt else []

    texts = [with_trigger(text, trigger) for text in texts]
    if trigger and (job.add_trigger or origin != "user"):
        texts = [text if _always_has(text, trigger) else f"{trigger}, {text}" for text in texts]
    return Chosen(tuple(texts), trigger, origin, written.model if written and origin == "model" else None)


def _always_has(text: str, trigger: str) -> bool:
    """Return whether the caption holds the trigger, whatever its wildcards choose."""
    return all(has_word(one, trigger) for one in caption_marks.expand_wildcards(text))


def as_named(concept: Concept, entry: Entry) -> Concept:
    """Return the concept with a kohya folder's words for its prompt, where it has none of its own."""
    if not entry.name:
        return concept
    return concept.model_copy(
        update={"prompt": entry.name, "trigger": concept.trigger or entry.trigger, "class_prompt": None}
    )
