"""`Imported`: the job that a recipe has become, with the report on it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError, listing
from nbtrain.core.files import free_name
from nbtrain.core.secrets import without_tokens
from nbtrain.data.captions.triggers import trigger_candidates
from nbtrain.recipes.translation import Translation
from nbtrain.runs.differences import in_words
from nbtrain.settings.defaults import is_practice
from nbtrain.settings.job import Job
from nbtrain.settings.rates import rate_warnings


@dataclass(frozen=True)
class Imported:
    job: Job
    kind: str
    recipe: Translation

    @classmethod
    def of(cls, recipe: Translation, kind: str) -> Imported:
        return cls(recipe.job(), kind, recipe)

    @property
    def to_check(self) -> list[str]:
        """What the user has to settle or to look at before training."""
        rates = rate_warnings(self.job, not is_practice(self.job.model))
        return list(dict.fromkeys([*self.recipe.to_check, *_trigger_doubts(self.job), *rates]))

    def report(self) -> str:
        recipe, reasons = self.recipe, dict[str, list[str]]()
        for name, why in recipe.dropped.items():
            reasons.setdefault(why, []).append(name)
        given = self.job.given()
        rest = [name for name in recipe.unmentioned if name not in (*recipe.planned, *recipe.dropped)]
        sections = {
            "Taken:": [f"{in_words({name: given[name]}, 200)}  ({recipe.origins[name]})" for name in given],
            "The planner now decides:": [", ".join(recipe.planned)] if recipe.planned else [],
            "Read, and in need of no setting:": [", ".join(rest)] if rest else [],
            "Dropped:": [f"{', '.join(names)}: {why}." for why, names in reasons.items()],
            "Before you train:": self.to_check,
        }
        parts = [listing(heading, lines) for heading, lines in sections.items() if lines]
        return str(without_tokens("\n".join([f"Read as {self.kind}.", *parts])))

    def to_json(self) -> dict[str, Any]:
        recipe = self.recipe
        dropped = [{"name": name, "reason": why} for name, why in recipe.dropped.items()]
        found = {"job": self.job.given(), "taken": {name: recipe.origins[name] for name in self.job.given()}}
        return dict(without_tokens(found | {"planned": recipe.planned, "dropped": dropped, "to_check": self.to_check}))

    def keeping(self, own: dict[str, Any], folder: Path) -> Imported:
        """For a project, whose `own` output stays, and whose photos do if the recipe's are not here."""
        recipe, kept = self.recipe, ["output"]
        if "images" in recipe.stand_ins:
            recipe.settings.pop("concepts", None)
            if own.keys() & {"images", "concepts"}:  # the recipe says nothing of the project's folders
                recipe.settings.pop("kohya_folders", None)
            kept += ["images", "concepts", *(["prompt"] if "prompt" not in recipe.settings else [])]
        if "model" in recipe.stand_ins and recipe.settings["model"] == "sd15":  # it says nothing, not even a family
            kept.append("model")
        for name in filter(own.__contains__, kept):
            recipe.put(name, own[name], how="the project's")
            recipe.to_check = [line for line in recipe.to_check if not line.startswith(f"{name}: ")]
        recipe.folders = [folder]
        return Imported.of(recipe, self.kind)

    def save(self, file: Path) -> Path | None:
        """Returns where another job that was in the file is now."""
        if file.is_dir():
            raise UserError(f"{file} is a folder. Name the job file, such as {file / 'job.toml'}.")
        before = file.read_bytes() if file.exists() else b""
        kept = free_name(file.with_stem(f"{file.stem}-before-import"))
        if before:
            kept.write_bytes(before)
        self.job.save(file)
        if before == file.read_bytes():
            kept.unlink()
        return kept if kept.exists() else None


def _trigger_doubts(job: Job) -> list[str]:
    """Return a line for each prompt that leaves its trigger word in doubt."""
    if job.has_pairs:
        return []
    return [
        f'trigger: set it to the word of "{concept.prompt}" that is to call up your subject, or to "off" for none.'
        for concept in job.all_concepts
        if not concept.trigger and len(trigger_candidates(concept)) > 1
    ]
