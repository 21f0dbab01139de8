"""Which captions a photo is trained with, and what is wrong with them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from nbtrain.core.job import Concept, Job
from nbtrain.core.limits import MOST_CAPTION_CHARACTERS
from nbtrain.core.text import PLACEHOLDER, tidy, with_trigger
from nbtrain.data.caption_lines import from_lines
from nbtrain.data.captions import has_word, trigger_word
from nbtrain.data.model_captions import Written
from nbtrain.data.photos import Entry, Photo

NO_CAPTION = "has no caption. Write one, or give the job a prompt"


@dataclass(frozen=True)
class Chosen:
    texts: tuple[str, ...]
    trigger: str | None
    is_the_users: bool = False
    """An edit, or from its own files."""
    is_the_prompt: bool = False
    written_by: str | None = None

    def given_to(self, photo: Photo, entry: Entry, concept: Concept) -> Photo:
        caption, *others = self.texts or ("",)
        return replace(
            photo,
            caption=caption,
            other_captions=tuple(others),
            trigger=self.trigger,
            written_by=self.written_by,
            repeats=entry.repeats * concept.repeats,
            class_prompt=concept.class_prompt,
        )

    def error(self, job: Job) -> str:
        if not self.texts:
            return NO_CAPTION
        if any(len(text) > MOST_CAPTION_CHARACTERS for text in self.texts):
            return f"its caption is over the limit of {MOST_CAPTION_CHARACTERS:,} characters. Shorten it"
        if job.reading != 1 and any(map(PLACEHOLDER.search, self.texts)):
            return "its caption has [trigger], and the job has no trigger word. Set trigger"
        return "add_trigger needs a trigger word. Set trigger" if job.add_trigger and not self.trigger else ""

    def warning(self, among_captioned: bool) -> str:
        if self.is_the_prompt:
            return "has no caption, so the prompt is used" * among_captioned
        if self.trigger and not all(has_word(text, self.trigger) for text in self.texts):
            return f'its caption lacks the trigger word "{self.trigger}"'
        return ""


def names_of(file: str, concept_number: int) -> tuple[str, str]:
    """What `captions` and `excluded` may call a photo: in its own concept alone, and in all."""
    return f"{concept_number}:{file}", file


def is_excluded(entry: Entry, concept_number: int, excluded: Collection[str]) -> bool:
    """A pair goes by either side's name."""
    files = [entry.file, entry.before[1]] if entry.before else [entry.file]
    return any(name in excluded for file in files for name in names_of(file, concept_number))


def choose(job: Job, concept: Concept, concept_number: int, entry: Entry, written: Written | None) -> Chosen:
    trigger = concept.trigger if job.has_pairs else entry.trigger or trigger_word(concept)
    edit = next(filter(None, map(job.captions.get, names_of(entry.file, concept_number))), "")
    edited = tuple(filter(None, [tidy(edit)])) if job.reading == 1 else from_lines(edit, trigger)[0]
    if own := edited or entry.captions:
        chosen = Chosen(own, trigger, is_the_users=True)
    elif written:
        chosen = Chosen((written.caption(as_named(concept, entry)),), trigger, written_by=written.model)
    else:
        name, usual = ("", job.instruction) if job.has_pairs else (entry.name, None)
        chosen = Chosen(tuple(filter(None, [name or concept.prompt or usual])), trigger, is_the_prompt=not name)
    texts = [text if job.reading == 1 else with_trigger(text, concept.trigger or trigger) for text in chosen.texts]
    if job.add_trigger and trigger:
        texts = [text if has_word(text, trigger) else f"{trigger}, {text}" for text in texts] or [trigger]
    return replace(chosen, texts=tuple(texts))


def as_named(concept: Concept, entry: Entry) -> Concept:
    """Where a kohya folder's name stands for the prompt."""
    named = {"prompt": entry.name, "trigger": entry.trigger, "class_prompt": None}
    return concept.model_copy(update=named) if entry.name else concept
