"""`Imported`: the job that a recipe has become, with the report on it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError, listing
from nbtrain.core.files import free_name
from nbtrain.core.secrets import without_tokens
from nbtrain.core.text import looks_like_hub_id
from nbtrain.data.captions.triggers import telling_words, trigger_candidates, trigger_of
from nbtrain.recipes.subsets import entries_in
from nbtrain.recipes.translation import Translation
from nbtrain.runs.differences import in_words
from nbtrain.settings.defaults import is_practice
from nbtrain.settings.job import Concept, Job
from nbtrain.settings.rates import rate_warnings

_OF_THE_SUBJECT = ("prompt", "class_prompt", "class_images", "trigger")
# Settings that say how a project's own photos are read.
_OF_THE_PHOTOS = ("add_trigger", "sources", "degrade", "kohya_folders", "caption_lines", "caption_column")


@dataclass(frozen=True)
class Imported:
    """The result of an import: the `job`, the `kind` of source in words, and the translation behind the report."""

    job: Job
    kind: str
    recipe: Translation

    @classmethod
    def of(cls, recipe: Translation, kind: str) -> Imported:
        """Build the job of a finished translation, and return the result."""
        return cls(recipe.job(), kind, recipe)

    @property
    def to_check(self) -> list[str]:
        """Return what the user has to settle or look at before training, one line for each."""
        rates = rate_warnings(self.job, not is_practice(self.job.model))
        return list(dict.fromkeys([*self.recipe.to_check, *_trigger_doubts(self.job), *rates]))

    def report(self) -> str:
        """Return a report, for people, of what became of each of the source's settings."""
        recipe = self.recipe
        parts = [f"Read as {self.kind}."]
        taken = [
            f"{in_words({name: value}, 200)}  ({recipe.origins[name]})" for name, value in self.job.given().items()
        ]
        parts.append(listing("Taken:", taken))
        if recipe.planned:
            parts.append(listing("The planner now decides:", [", ".join(recipe.planned)]))
        rest = [name for name in recipe.unmentioned if name not in (*recipe.planned, *recipe.dropped)]
        if rest:
            parts.append(listing("Read, and in need of no setting:", [", ".join(rest)]))
        by_reason: dict[str, list[str]] = {}
        for name, why in recipe.dropped.items():
            by_reason.setdefault(why, []).append(name)
        if by_reason:
            parts.append(listing("Dropped:", [f"{', '.join(names)}: {why}." for why, names in by_reason.items()]))
        if to_check := self.to_check:
            parts.append(listing("Before you train:", to_check))
        return str(without_tokens("\n".join(parts)))

    def to_json(self) -> dict[str, Any]:
        """Return the job's settings and the report as JSON values."""
        given = self.job.given()
        result = {
            "job": given,
            "taken": {name: self.recipe.origins[name] for name in given},
            "planned": self.recipe.planned,
            "dropped": [{"name": name, "reason": why} for name, why in self.recipe.dropped.items()],
            "to_check": self.to_check,
        }
        return dict(without_tokens(result))

    def keeping(self, own: dict[str, Any], folder: Path) -> Imported:
        """Return the import as it applies to the project in `folder`, whose settings are `own`.

        The project keeps its output. It also keeps its photos and its model where the recipe has only placeholders.
        With its photos, it keeps what it says that they show.
        """
        recipe = self.recipe
        kept = ["output"]
        if "images" in recipe.stand_ins:
            recipe.settings.pop("concepts", None)
            if own.keys() & {"images", "concepts"}:  # the recipe says nothing of the project's folders
                recipe.settings.pop("kohya_folders", None)
            kept += ["images", "concepts"]
            if _has_photos(own, folder):
                self._give_up_subject(own)
                kept += [*_OF_THE_SUBJECT, *_OF_THE_PHOTOS]
            elif "prompt" not in recipe.settings:
                kept.append("prompt")
        if "model" in recipe.stand_ins and recipe.settings["model"] == "sd15":  # it says nothing, not even a family
            kept.append("model")
        if "sources" in recipe.settings:  # the recipe's pairs have no class, and need no other sources
            kept = [name for name in kept if name not in ("class_prompt", "class_images", "degrade")]
        for name in kept:
            if name not in own:
                continue
            recipe.put(name, own[name], how="the project's")
            recipe.to_check = [line for line in recipe.to_check if not line.startswith(f"{name}: ")]
        recipe.folders = [folder]
        return Imported.of(recipe, self.kind)

    def _give_up_subject(self, own: dict[str, Any]) -> None:
        """Remove what the recipe says of its own subject, and put the project's subject in its previews."""
        recipe = self.recipe
        theirs = self.job.all_concepts[0]
        ours = Concept.model_construct(images="", **{name: own.get(name) for name in _OF_THE_SUBJECT})
        if "preview_prompts" in recipe.settings:
            recipe.settings["preview_prompts"] = [_renamed(line, theirs, ours) for line in self.job.preview_prompts]

        for name in _OF_THE_SUBJECT:
            value = recipe.settings.pop(name, None)
            if value and value != own.get(name):
                recipe.drop(f"the recipe's {name}", "the project keeps its photos, and so its Name and Class")
        recipe.settings.pop("generate_class_images", None)
        recipe.to_check = [line for line in recipe.to_check if not line.startswith(("captions: ", "prompt: "))]
        needs_trigger = self.job.embedding_vectors or self.job.add_trigger
        if needs_trigger and trigger_of(ours):
            recipe.put("trigger", trigger_of(ours), how="the project's")
        elif self.job.embedding_vectors:  # an embedding cannot do without a word
            recipe.put("trigger", theirs.trigger, how="since the project has no Name")
            recipe.dropped.pop("the recipe's trigger")
        else:
            recipe.settings.pop("add_trigger", None)

    def save(self, file: Path) -> Path | None:
        """Write the job to `file`. If that held something else, keep a backup and return its path, or else None."""
        if file.is_dir():
            raise UserError(f"{file} is a folder. Name the job file, such as {file / 'job.toml'}.")
        before = b""
        if file.exists():
            before = file.read_bytes()
        backup = free_name(file.with_stem(f"{file.stem}-before-import"))
        if before:
            backup.write_bytes(before)
        self.job.save(file)
        if before == file.read_bytes():
            backup.unlink()
        return backup if backup.exists() else None


def _has_photos(own: dict[str, Any], folder: Path) -> bool:
    """Return whether the project in `folder`, whose settings are `own`, has any photos yet."""
    images = str(own.get("images", ""))
    if own.get("concepts") or looks_like_hub_id(images, folder):
        return True
    return bool(images and entries_in(folder / images))


def _renamed(prompt: str, theirs: Concept, ours: Concept) -> str:
    """Return a prompt about their subject as one about ours. "sks dog" is replaced whole, and "sks" by itself too."""
    their_trigger = trigger_of(theirs)
    our_trigger = trigger_of(ours)
    if not their_trigger or not our_trigger:
        return prompt
    replacements = {their_trigger: our_trigger}
    if theirs.prompt and ours.prompt:
        replacements[" ".join(telling_words(theirs.prompt)) or their_trigger] = " ".join(telling_words(ours.prompt))
    longest_first = "|".join(map(re.escape, reversed(replacements)))
    return re.sub(rf"(?<!\w)(?:{longest_first})(?!\w)", lambda words: replacements[words[0]], prompt)


def _trigger_doubts(job: Job) -> list[str]:
    """Return a line for each prompt that leaves its trigger word in doubt."""
    if not job.objective.has_subject:
        return []
    return [
        f'trigger: set it to the word of "{concept.prompt}" that is to call up your subject, or to "off" for none.'
        for concept in job.all_concepts
        if not concept.trigger and len(trigger_candidates(concept)) > 1
    ]
