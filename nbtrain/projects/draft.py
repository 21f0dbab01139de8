"""`Draft`: what has been said about a job, right or wrong, and the `Job` that it stands for."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.data.captions.triggers import has_word, telling_words, trigger_of
from nbtrain.projects.differences import changes_between
from nbtrain.projects.renaming import Renaming, replace_first, with_new_class
from nbtrain.settings import pairs
from nbtrain.settings.job import NO_TRIGGER, POLICIES, Concept, Job, merged
from nbtrain.settings.policy import PathKind

KINDS = {
    "subject": "A subject: a person, pet or thing",
    "character": "A character, from tagged pictures",
    "style": "A style",
    "captioned": "A captioned set",
    "edit": "An edit, from before and after pictures",
    "restore": "Upscaling, from good pictures",
}
PAIRED_KINDS = ("edit", "restore")
UNNAMED_KINDS = ("captioned", *PAIRED_KINDS)
TAG_RECIPE = {"add_trigger": True, "shuffle_tags": True, "caption_model": "wd"}
CAPTIONED_RECIPE = {"min_snr_gamma": 5.0, "caption_dropout": 0.05}
"""As in hollowstrawberry's notebook for SD1.5, and in ai-toolkit."""
_OF_PAIRS = ("source", "degrade")
_TEXTS = ("prompt", "preview_prompts")
"""For pairs, they are instructions."""
ANSWERS = ("kind", "name", "category")
UPLOADS = "./photos"
REQUIRED = {"model": "sd15", "images": UPLOADS, "output": "./run"}
"""What a project starts with for the settings that no job can do without."""
_ABOUT_LENGTH = {"output", "steps", "epochs"}
UNSET = "none"
"""As a setting's value: not what the answers imply, but the job's own default."""


@dataclass(frozen=True)
class Mark:
    digest: str
    sketch: str
    """A few pixels, which know the picture again after it was saved anew."""
    caption: str
    """A hash of its own caption. Empty if that is not known."""


@dataclass(frozen=True)
class Parked:
    caption: str
    is_excluded: bool


@dataclass
class Draft:
    kind: str = "subject"
    name: str = "sks"
    category: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """Job settings as typed, which may be wrong. They overrule what the answers above imply."""
    saved_job: str = ""
    """A hash of job.toml as it was last written or read, to notice an edit by hand."""
    in_job_file: dict[str, Any] | None = None
    """What job.toml said then, to tell what the edit has changed. None if that is not known."""
    arguments: dict[str, Any] | None = field(default_factory=dict)
    """What the notebook's cell said when it last ran. None if that is not known."""
    chosen_output: str = ""
    """The attempt that the user has chosen to train. A change to anything but the length ends that."""
    variations: list[dict[str, Any]] = field(default_factory=list)
    """The queue: for each job in it, the settings that differ from the form's."""
    former_name: str = ""
    """The name before this one, until the photos' own captions have been brought in line."""
    fitted: dict[str, Any] = field(default_factory=dict)
    """Settings that were changed only to make this model fit, with what they were before."""
    marks: dict[str, Mark] = field(default_factory=dict)
    """For each photo with an edited caption, or that was removed: what it was then."""
    parked: dict[str, Parked] = field(default_factory=dict)
    """By a hash of its bytes: what was done to a photo that is no longer under its name."""
    displaced: dict[str, str] = field(default_factory=dict)
    """By file: an edited caption that has given way to a newer picture or caption file."""
    readmitted: list[str] = field(default_factory=list)
    """The files that are in use again because another picture has taken the name of a removed one."""
    uploaded_names: list[str] = field(default_factory=list)
    """The names that uploaded pictures have had, without their endings. A caption left under one awaits no other."""
    trained_places: list[str] = field(default_factory=list)
    """The folders and zips that an attempt has read. A later record may name only the attempt's copy of them."""
    set_aside: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By kind: what was typed for it, and means something else or nothing for the kind of now."""

    @property
    def captions(self) -> dict[str, str]:
        """A copy of the setting, or nothing while that is wrong."""
        captions = self.settings.get("captions")
        return {file: str(text) for file, text in captions.items()} if isinstance(captions, dict) else {}

    @property
    def excluded(self) -> list[str]:
        excluded = self.settings.get("excluded")
        return [excluded] if isinstance(excluded, str) else list(excluded) if isinstance(excluded, list) else []

    @property
    def expects_pairs(self) -> bool:
        """Whether the user has said that the photos come with their sources."""
        return pairs.are_wanted({"sources": self.merged().get("sources")})

    @property
    def has_pairs(self) -> bool:
        return pairs.are_wanted(self.merged())

    def apply(self, changes: dict[str, Any], folder: Path) -> None:
        """Take in a change, wherever it was made: answers, and settings. None is a setting's default."""
        for question in ANSWERS:
            if question in changes:
                self._answer(question, changes[question])
        self._update({name: value for name, value in changes.items() if name not in ANSWERS}, folder)
        if changes.keys() - _ABOUT_LENGTH:
            self.chosen_output = ""

    def revert(self, before: Draft, after: Draft) -> None:
        """Undo the change that made `after` of `before`. What has been changed since then stays."""
        for question in ANSWERS:
            if getattr(self, question) == getattr(after, question):
                setattr(self, question, getattr(before, question))
        captions = before.captions | changes_between(after.captions, self.captions)
        put_back = set(after.excluded) - set(self.excluded)
        excluded = [name for name in before.excluded if name not in put_back]
        excluded += [name for name in self.excluded if name not in (*after.excluded, *excluded)]
        later = changes_between(after.settings, self.settings)
        self.settings = {name: value for name, value in merged(before.settings, later).items() if value is not None}
        self.keep_edits({file: text for file, text in captions.items() if text is not None}, excluded)
        self.fitted = {name: value for name, value in before.fitted.items() if name not in later}
        self.former_name = ""

    def keep_edits(self, captions: dict[str, str], excluded: list[str]) -> None:
        for name, value, before in (("captions", captions, self.captions), ("excluded", excluded, self.excluded)):
            if value != before:
                self.settings[name] = value
                if not value:
                    del self.settings[name]

    def implied(self) -> dict[str, Any]:
        """Return the settings that the answers stand for."""
        usual: dict[str, Any] = dict(REQUIRED)
        name, category = self.name.strip(), self.category.strip()
        if self.kind == "captioned":
            return usual | CAPTIONED_RECIPE
        if self.kind in PAIRED_KINDS:
            if self.settings.keys() & {"sources", "degrade"}:
                return usual
            return usual | ({"sources": "auto"} if self.kind == "edit" else {"degrade": 4})
        if self.kind == "character":
            return usual | {"prompt": name or None, "trigger": name or None} | TAG_RECIPE
        if self.kind == "style":
            prompts = {"prompt": f"a picture in {name} style" if name else None}
        else:
            prompts = {
                "prompt": f"a photo of {name} {category}".strip() if name else None,
                "class_prompt": f"a photo of {category}" if category else None,
            }
        # The name is the trigger. A job needs to be told so only where its prompts do not make that plain.
        concept = _concept(prompts | self.settings)
        if name and has_word(concept.prompt or "", name) and trigger_of(concept) != name:
            prompts["trigger"] = name
        return usual | prompts

    def merged(self) -> dict[str, Any]:
        both = merged(self.implied(), self.settings)
        return {name: value for name, value in both.items() if value not in (None, UNSET) or name == "quantize"}

    def job(self, folder: Path) -> Job:
        return Job(**self.merged()).anchored(folder)

    def answers(self) -> dict[str, str]:
        """As they apply: a typed prompt has a name and a class of its own."""
        concept = _concept(self.merged())
        name, category = self.name, self.category
        typed_trigger = str(self.settings.get("trigger") or UNSET)
        if "prompt" in self.settings and typed_trigger.lower() == NO_TRIGGER:
            name = ""
        elif "prompt" in self.settings and typed_trigger.lower() != UNSET:
            name = typed_trigger
        elif "prompt" in self.settings and not (name.strip() and has_word(concept.prompt or "", name.strip())):
            name = trigger_of(concept) or ""
        class_prompt = concept.class_prompt or ""
        if "class_prompt" in self.settings and not (category.strip() and has_word(class_prompt, category.strip())):
            category = _class_in(class_prompt)
        return {"kind": self.kind, "name": name, "category": category}

    def _answer(self, question: str, value: str) -> None:
        """A new name or class takes the old one's place in what was typed."""
        answers, new = self.answers(), value.strip()
        prompt = str(self.merged().get("prompt") or "")
        old, other = answers[question].strip(), answers["name" if question == "category" else "category"].strip()
        if new.casefold() == other.casefold():  # typed into the wrong box, and then not to be told apart again
            new = ""
        if question == "kind" and value != self.kind and (value in PAIRED_KINDS or self.kind in PAIRED_KINDS):
            self._swap_in(value)
        setattr(self, question, value)
        if question == "name" and old != new:
            self.former_name = self.former_name or old
            if not old or old.casefold() == other.casefold():  # there was no name in between
                old = self.former_name
        if question == "kind":
            self.settings = {name: one for name, one in self.settings.items() if one != UNSET or name == "images"}
            return
        own = "prompt" if question == "name" else "class_prompt"
        if self.settings.get(own) == UNSET:
            self.settings.pop(own, None)
        if question == "name" and new and self.settings.get("trigger") in (UNSET, NO_TRIGGER):
            del self.settings["trigger"]
        if not old or not new or old.casefold() == other.casefold():
            return
        if question == "name":
            renaming = Renaming(old, new, other, prompt)
            self._reword(("prompt", "trigger"), renaming.in_prompt)
            self._reword(("preview_prompts", "captions"), renaming.in_caption)
        else:
            self._reword(("class_prompt",), lambda text: replace_first(text, old, new))
            self._reword(("prompt", "preview_prompts", "captions"), lambda text: with_new_class(text, other, old, new))

    def _reword(self, names: tuple[str, ...], change: Callable[[str], str]) -> None:
        for name in self.settings.keys() & names:
            self.settings[name] = _reworded(self.settings[name], change)

    def _update(self, settings: dict[str, Any], folder: Path) -> None:
        if any(name in settings and settings[name] != self.merged().get(name) for name in ("model", "method")):
            settings, self.fitted = self.fitted | settings, {}
        self.fitted = {name: before for name, before in self.fitted.items() if name not in settings}
        both = merged(self.settings, portable(settings, folder))
        self.settings = {name: value for name, value in both.items() if value is not None}

    def adopt(self, job: Job, folder: Path) -> None:
        """Stand for exactly this job, with the answers that come nearest to it."""
        given, style = portable(job.given(), folder), re.fullmatch("a picture in (.+) style", job.prompt or "")
        self.chosen_output = ""
        self.kind = "style" if style and not job.class_prompt else "subject" if job.prompt else "captioned"
        if job.prompt and job.prompt == job.trigger and job.shuffle_tags:
            self.kind, self.name = "character", job.prompt
        if job.has_pairs:
            self.kind = "restore" if job.degrade else "edit"
        self.settings = {"prompt": job.prompt or UNSET, "class_prompt": job.class_prompt or UNSET}
        self.settings |= {"trigger": job.trigger or UNSET}
        self.name, self.category = (self.answers()[question] for question in ("name", "category"))
        implied = merged(self.implied(), {"epochs": job.epochs}) | {"epochs": None}
        unwanted = {name: UNSET for name, value in implied.items() if value and name not in given}
        self.settings = {name: value for name, value in given.items() if value != implied.get(name)} | unwanted
        self.fitted = {name: before for name, before in self.fitted.items() if name in self.settings}

    def _swap_in(self, kind: str) -> None:
        """The kinds without pairs share what was typed. Sources that were given under one of them go along."""
        old, new = (one if one in PAIRED_KINDS else "photos" for one in (self.kind, kind))
        own = {name: one for name, one in self.settings.items() if name.startswith(_OF_PAIRS) or name in _TEXTS}
        along = {name: one for name, one in own.items() if old == "photos" and name not in _TEXTS}
        if not pairs.are_wanted(along):  # sources = "off" was said of the photos as a subject
            along.pop("sources", None)
        others = {name: one for name, one in self.settings.items() if name not in own}
        self.settings = others | self.set_aside.pop(new, along)
        self.set_aside |= {old: own} if own else {}


def portable(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """With paths inside the project made relative, so that it can move."""

    def relative(_name: str, _kind: PathKind, path: str) -> str:
        is_inside = isinstance(path, str) and Path(path).is_relative_to(folder)
        return "./" + Path(path).relative_to(folder).as_posix() if is_inside else path

    concepts = settings.get("concepts", [])
    is_sound = isinstance(concepts, list | tuple) and all(isinstance(concept, dict) for concept in concepts)
    return POLICIES.with_paths(settings, relative) if is_sound else settings


def _concept(settings: dict[str, Any]) -> Concept:
    """Return the prompts in `settings`, which may be wrong, as a concept without a trigger."""
    texts = {name: settings.get(name) for name in ("prompt", "class_prompt")}
    prompts = {name: None if text in (None, UNSET) else str(text) for name, text in texts.items()}
    return Concept.model_construct(images="", prompt=prompts["prompt"], class_prompt=prompts["class_prompt"])


def _class_in(class_prompt: str) -> str:
    """Return the first telling words that stand together: "dog" for "a dog on grass"."""
    telling = set(telling_words(class_prompt))
    words = re.findall(r"[\w-]+|,", class_prompt)
    from_the_first = itertools.dropwhile(lambda word: word not in telling, words)
    return " ".join(itertools.takewhile(telling.__contains__, from_the_first))


def _reworded(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _reworded(text, change) for key, text in value.items()}
    if isinstance(value, list | tuple):
        return [_reworded(text, change) for text in value]
    return change(value) if isinstance(value, str) and value != UNSET else value
