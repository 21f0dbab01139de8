"""`Draft`: the form's answers and typed settings, which may be invalid, and the `Job` that they make."""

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
from nbtrain.settings.conflicts import LENGTHS
from nbtrain.settings.job import NO_TRIGGER, POLICIES, Concept, Job, merged
from nbtrain.settings.objectives.catalog import objective_for
from nbtrain.settings.objectives.pairs import names_sources
from nbtrain.settings.objectives.spec import ObjectiveSpec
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
_STYLE_PROMPT = re.compile("a picture in .+ style")
_ABOUT_LENGTH = {"output", *LENGTHS}
UNSET = "none"
"""As a setting's value: not what the answers imply, but the job's own default."""


@dataclass(frozen=True)
class Mark:
    """What a photo was when its caption was edited or it was removed."""

    digest: str
    sketch: str
    """A few pixels, which know the picture again after it was saved anew."""
    caption: str
    """A hash of its own caption. Empty if that is not known."""


@dataclass(frozen=True)
class Parked:
    """The edits of a photo that has gone, kept in case it comes back under another name."""

    caption: str
    is_excluded: bool


@dataclass
class Draft:
    """The saved state of a project's form."""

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
        """Return a copy of the `captions` setting, or an empty dict while it is invalid."""
        captions = self.settings.get("captions")
        if not isinstance(captions, dict):
            return {}
        return {file: str(text) for file, text in captions.items()}

    @property
    def excluded(self) -> list[str]:
        """Return a copy of the `excluded` setting, or an empty list while it is invalid."""
        excluded = self.settings.get("excluded")
        if isinstance(excluded, str):
            return [excluded]
        if isinstance(excluded, list):
            return list(excluded)
        return []

    @property
    def expects_pairs(self) -> bool:
        """Return whether the user has said that the photos come with their sources."""
        return names_sources(self.merged().get("sources"))

    @property
    def objective(self) -> ObjectiveSpec:
        """Return what the job teaches."""
        return objective_for(self.merged())

    def apply(self, changes: dict[str, Any], folder: Path) -> None:
        """Take in a change, wherever it was made: answers, and settings. None is a setting's default."""
        if "kind" in changes:
            self._change_kind(changes["kind"])
        if "name" in changes:
            self._change_name(changes["name"])
        if "category" in changes:
            self._change_category(changes["category"])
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
        """Store the edited captions and the removed photos. A setting that is empty is dropped."""
        for name, value, before in (("captions", captions, self.captions), ("excluded", excluded, self.excluded)):
            if value != before:
                self.settings[name] = value
                if not value:
                    del self.settings[name]

    def implied(self) -> dict[str, Any]:
        """Return the settings that the first screen's answers stand for."""
        usual: dict[str, Any] = dict(REQUIRED)
        if self.kind == "captioned":
            return usual | CAPTIONED_RECIPE
        if self.kind in PAIRED_KINDS:
            if self.settings.keys() & {"sources", "degrade"}:
                return usual
            if self.kind == "edit":
                return usual | {"sources": "auto"}
            return usual | {"degrade": 4}

        name = self.name.strip()
        category = self.category.strip()
        if self.kind == "character":
            return usual | {"prompt": name or None, "trigger": name or None} | TAG_RECIPE

        prompts: dict[str, str | None] = {"prompt": None}
        if self.kind == "style":
            if name:
                prompts["prompt"] = f"a picture in {name} style"
        else:
            prompts["class_prompt"] = None
            if name:
                prompts["prompt"] = f"a photo of {name} {category}".strip()
            if category:
                prompts["class_prompt"] = f"a photo of {category}"
        # The name is the trigger. A job needs to be told so only where its prompts do not make that plain.
        concept = _concept(prompts | self.settings)
        if name and has_word(concept.prompt or "", name) and trigger_of(concept) != name:
            prompts["trigger"] = name
        return usual | prompts

    def merged(self) -> dict[str, Any]:
        """Return the job's settings: the implied ones, overruled by the typed ones."""
        both = merged(self.implied(), self.settings)
        # For quantize, "none" is a real value.
        return {name: value for name, value in both.items() if value not in (None, UNSET) or name == "quantize"}

    def job(self, folder: Path) -> Job:
        """Return the job, with paths that start in `folder`. Raises `UserError` for an invalid setting."""
        return Job(**self.merged()).anchored(folder)

    def answers(self) -> dict[str, str]:
        """Return the kind, the name and the class to show. A typed prompt brings its own name and class."""
        concept = _concept(self.merged())

        name = self.name
        if "prompt" in self.settings:
            typed_trigger = str(self.settings.get("trigger") or UNSET)
            is_in_prompt = name.strip() and has_word(concept.prompt or "", name.strip())
            if typed_trigger.lower() == NO_TRIGGER:
                name = ""
            elif typed_trigger.lower() != UNSET:
                name = typed_trigger
            elif not is_in_prompt:
                name = trigger_of(concept) or ""

        category = self.category
        if "class_prompt" in self.settings:
            class_prompt = concept.class_prompt or ""
            is_in_prompt = category.strip() and has_word(class_prompt, category.strip())
            if not is_in_prompt:
                category = _class_in(class_prompt)
        return {"kind": self.kind, "name": name, "category": category}

    def _change_kind(self, kind: str) -> None:
        if kind != self.kind and (kind in PAIRED_KINDS or self.kind in PAIRED_KINDS):
            self._swap_in(kind)
        self.kind = kind
        # What was unset for the earlier kind must not cancel what the new one implies.
        self.settings = {name: value for name, value in self.settings.items() if value != UNSET or name == "images"}

    def _change_name(self, name: str) -> None:
        """Set the name, and put it in the old one's place in the prompts and captions that were typed."""
        answers = self.answers()
        prompt = str(self.merged().get("prompt") or "")
        category = answers["category"].strip()
        old = answers["name"].strip()
        new = name.strip()
        if new.casefold() == category.casefold():  # typed into the wrong box, and then not to be told apart again
            new = ""

        self.name = name
        if old != new:
            self.former_name = self.former_name or old
            if not old or old.casefold() == category.casefold():  # there was no name in between
                old = self.former_name
        if self.settings.get("prompt") == UNSET:
            del self.settings["prompt"]
        if new and self.settings.get("trigger") in (UNSET, NO_TRIGGER):
            del self.settings["trigger"]

        if not old or not new or old.casefold() == category.casefold():
            return
        renaming = Renaming(old, new, category, prompt)
        self._reword(("prompt", "trigger"), renaming.in_prompt)
        self._reword(("preview_prompts", "captions"), renaming.in_caption)

    def _change_category(self, category: str) -> None:
        """Set the class, and put it in the old one's place in the prompts and captions that were typed."""
        answers = self.answers()
        name = answers["name"].strip()
        old = answers["category"].strip()
        new = category.strip()

        self.category = category
        if self.settings.get("class_prompt") == UNSET:
            del self.settings["class_prompt"]

        if not old or not new or name.casefold() in (old.casefold(), new.casefold()):
            return
        self._reword(("class_prompt",), lambda text: replace_first(text, old, new))
        self._reword(("prompt", "preview_prompts", "captions"), lambda text: with_new_class(text, name, old, new))

    def _reword(self, names: tuple[str, ...], change: Callable[[str], str]) -> None:
        for name in self.settings.keys() & names:
            self.settings[name] = _reworded(self.settings[name], change)

    def _update(self, settings: dict[str, Any], folder: Path) -> None:
        if any(name in settings and settings[name] != self.merged().get(name) for name in ("model", "method")):
            # What made the earlier model fit goes back to what it was.
            settings = self.fitted | settings
            self.fitted = {}
        self.fitted = {name: before for name, before in self.fitted.items() if name not in settings}
        both = merged(self.settings, portable(settings, folder))
        self.settings = {name: value for name, value in both.items() if value is not None}

    def adopt(self, job: Job, folder: Path) -> None:
        """Make the draft stand for exactly this job, with the answers that come nearest to it."""
        self.chosen_output = ""
        self.kind = _kind_of(job)
        if _is_a_character(job):
            self.name = str(job.prompt)

        self.settings = {
            "prompt": job.prompt or UNSET,
            "class_prompt": job.class_prompt or UNSET,
            "trigger": job.trigger or UNSET,
        }
        self.name = self.answers()["name"]
        self.category = self.answers()["category"]

        # Keep only what the answers do not imply, and unset what they imply and the job lacks.
        given = portable(job.given(), folder)
        implied = self.implied()
        different = {name: value for name, value in given.items() if value != implied.get(name)}
        unwanted = {name: UNSET for name, value in implied.items() if value and name not in given}
        self.settings = different | unwanted
        self.fitted = {name: before for name, before in self.fitted.items() if name in self.settings}

    def _swap_in(self, kind: str) -> None:
        """Set aside what was typed for the present kind, and bring back what was typed for `kind`."""
        old = _shelf_of(self.kind)
        own = {name: value for name, value in self.settings.items() if name.startswith(_OF_PAIRS) or name in _TEXTS}
        others = {name: value for name, value in self.settings.items() if name not in own}

        # Sources that were given under a kind without pairs go along.
        along = {}
        if old == "photos":
            along = {name: value for name, value in own.items() if name not in _TEXTS}
        if not objective_for(along).takes_source:  # sources = "off" was said of the photos as a subject
            along.pop("sources", None)

        self.settings = others | self.set_aside.pop(_shelf_of(kind), along)
        if own:
            self.set_aside[old] = own


def portable(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the settings with paths inside the project made relative, so that the project can move."""

    def relative(_name: str, _kind: PathKind, path: str) -> str:
        if isinstance(path, str) and Path(path).is_relative_to(folder):
            return "./" + Path(path).relative_to(folder).as_posix()
        return path

    concepts = settings.get("concepts", [])
    if not isinstance(concepts, list | tuple) or not all(isinstance(concept, dict) for concept in concepts):
        return settings  # validation says what is wrong
    return POLICIES.with_paths(settings, relative)


def _shelf_of(kind: str) -> str:
    """Return the kind's key in `Draft.set_aside`. All kinds without pairs share one."""
    if kind in PAIRED_KINDS:
        return kind
    return "photos"


def _is_a_character(job: Job) -> bool:
    return bool(job.prompt and job.prompt == job.trigger and job.shuffle_tags)


def _kind_of(job: Job) -> str:
    kind = job.objective.form_kind(vars(job))
    if kind:
        return kind
    if _is_a_character(job):
        return "character"
    if not job.prompt:
        return "captioned"
    if _STYLE_PROMPT.fullmatch(job.prompt) and not job.class_prompt:
        return "style"
    return "subject"


def _concept(settings: dict[str, Any]) -> Concept:
    """Return the prompts in `settings`, which may be wrong, as a concept without a trigger."""

    def text(name: str) -> str | None:
        if settings.get(name) in (None, UNSET):
            return None
        return str(settings[name])

    return Concept.model_construct(images="", prompt=text("prompt"), class_prompt=text("class_prompt"))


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
    if isinstance(value, str) and value != UNSET:
        return change(value)
    return value
