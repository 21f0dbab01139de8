"""Make a job read the same photos and captions as the recipe's trainer would.

nbtrain finds photos and captions by its own conventions. Where the recipe's trainer would read a folder differently,
the difference is written into the job as `excluded` and `captions`.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from nbtrain.core.errors import UserError
from nbtrain.core.findings import Finding, Findings
from nbtrain.core.text import clean_location, tidy
from nbtrain.data.captions import model_captions
from nbtrain.data.captions.triggers import has_word, trigger_of
from nbtrain.data.layouts.kohya_folders import kohya_folder
from nbtrain.data.listing import list_photos
from nbtrain.data.photos import Entry
from nbtrain.data.sources import PhotoReader
from nbtrain.recipes import refusals
from nbtrain.recipes.base_models import Model
from nbtrain.recipes.documents import read_text
from nbtrain.recipes.translation import Translation
from nbtrain.settings.job import NO_TRIGGER, Concept, ModelJob

# A photo that lies directly in a folder such as "10_sks dog", and that folder's words.
_IN_COUNTED_FOLDER = re.compile(r"0*[1-9]\d*_([^/]*)/[^/]+")
# What separates the words of a folder's name, as in "golden_retriever".
_WORD_SEPARATOR = re.compile(r"[_-]+")


@dataclass(frozen=True)
class Subset:
    """One folder of a recipe's photos, and how its trainer reads it."""

    images: str
    """The folder, as `Translation.place` returns it."""
    prompt: str = ""
    """The caption for photos that have none."""
    repeats: int = 1
    reads: Literal["top", "subfolders", "counted_folders"] = "top"
    extension: str = ""
    """That of the caption files. Empty if the trainer reads none."""
    lines: Literal["first", "join", "separate"] = "join"
    """What it makes of a caption with several lines."""
    table: dict[str, str] | None = None
    """If a table lists the photos: their captions, by their absolute paths with or without the extension."""
    needs_caption_file: bool = False
    """Whether a photo without one is left out."""
    names_are_captions: bool = False
    prefix: str = ""
    suffix: str = ""
    options: tuple[str, ...] = field(default=(), compare=False)
    """The recipe's options that decide the captions."""

    def decorated(self, caption: str) -> str:
        """Return a caption between the prefix and the suffix."""
        return tidy(f"{self.prefix} {caption} {self.suffix}")

    def captions(self, file: str) -> tuple[str, ...] | None:
        """Return the captions that the trainer gives the photo `file`, or None if it does not read that photo."""
        path = os.path.join(self.images, file)
        bare_path = os.path.splitext(path)[0]
        counted = _IN_COUNTED_FOLDER.fullmatch(file)
        caption_file = Path(f"{bare_path}.{self.extension.removeprefix('.')}")
        if self.table is not None:
            text = self.table.get(path, self.table.get(bare_path))
            if text is None:
                return None
        elif (self.reads == "top" and "/" in file) or (self.reads == "counted_folders" and not counted):
            return None
        elif self.names_are_captions:
            text = os.path.basename(bare_path)
        elif self.extension and os.path.isfile(caption_file):
            text = read_text(caption_file)
        elif self.needs_caption_file:
            return None
        else:
            text = ""

        if not text.strip():
            text = self.prompt
        if not text and counted and self.reads == "counted_folders":
            text = counted[1]
        lines = [line for line in text.splitlines() if line.strip()] or [""]
        if self.lines == "first":
            lines = lines[:1]
        elif self.lines == "join":
            lines = [" ".join(lines)]
        return tuple(dict.fromkeys(filter(None, map(self.decorated, lines))))


def by_path(captions: dict[str, str], folder: str) -> dict[str, str]:
    """Return a table's captions as `Subset.table` needs them. Relative names start at `folder`.

    A path from another machine stands for the file of that name in `folder`.
    """
    table = {}
    for name, caption in captions.items():
        path = os.path.abspath(os.path.join(folder, clean_location(name)))
        if not os.path.isdir(os.path.dirname(path)):
            path = os.path.join(folder, os.path.basename(path))
        table[path] = caption
    return table


def of_listed_photos(recipe: Translation, captions: dict[str, str]) -> Subset:
    """Return the subset for a table that gives each photo's whole path. Its folder is the one that holds them all."""
    paths = {clean_location(name): caption for name, caption in captions.items()}
    top = common_folder(list(paths))
    folder = recipe.place(top or ".", "images")
    table = {posixpath.relpath(path, top or "."): caption for path, caption in paths.items()}
    return Subset(folder, table=by_path(table, folder))


def common_folder(paths: list[str]) -> str:
    """Return the innermost folder that holds all of these files."""
    try:
        return posixpath.commonpath([posixpath.dirname(clean_location(path)) for path in paths])
    except ValueError:
        raise UserError(
            "The recipe's table lists no photos, or both absolute and relative paths. List them all in one way.",
            code="invalid_recipe_layout",
        ) from None


def put_subsets(recipe: Translation, subsets: list[Subset], *names: str) -> list[Subset]:
    """Set the photos, prompts and repeats from the options `names`, and return one subset for each concept.

    A folder that is listed again, as for another resolution, adds to its repeats.
    """
    merged: list[Subset] = []
    for subset in subsets:
        for index, earlier in enumerate(merged):
            if replace(earlier, repeats=subset.repeats) == subset:
                merged[index] = replace(earlier, repeats=earlier.repeats + subset.repeats)
                break
        else:
            merged.append(subset)

    concepts = []
    for subset in merged:
        concept: dict[str, Any] = {"images": subset.images}
        if subset.prompt and "\n" not in subset.prompt:
            concept["prompt"] = subset.decorated(subset.prompt)
        if subset.repeats != 1:
            concept["repeats"] = subset.repeats
        concepts.append(concept)
    if concepts:
        put_concepts(recipe, concepts, *names)
    put_stand_in_photos(recipe)
    put_kohya_folders(recipe, any(subset.reads == "counted_folders" for subset in merged))
    return merged


def put_concepts(recipe: Translation, concepts: list[dict[str, Any]], *names: str) -> None:
    """Set `concepts`. A single concept becomes the job's own photos and prompts instead."""
    if len(concepts) == 1:
        for setting, value in concepts[0].items():
            recipe.put(setting, value, *names)
    else:
        recipe.put("concepts", concepts, *names)


def put_stand_in_photos(recipe: Translation) -> None:
    """Set `images` to a placeholder if the recipe names no photos."""
    if not recipe.settings.keys() & {"images", "concepts"}:
        recipe.stand_in("images", str(recipe.folders[0] / "photos"), "the recipe names no photos. Set their folder.")


def put_kohya_folders(recipe: Translation, count: bool) -> None:
    """Set `kohya_folders` to `count`, if the photos may lie in folders such as 10_name."""
    places = [recipe.settings.get("images"), *(concept["images"] for concept in recipe.settings.get("concepts", []))]
    for folder in map(Path, filter(None, places)):
        if os.path.exists(folder):
            has_them = any(entry.name for entry in entries_in(folder) if not entry.is_class_image)
        else:
            has_them = count or kohya_folder(folder.name) is not None
        if has_them:
            recipe.put("kohya_folders", count, how="as that trainer reads such folders")


def put_sources(recipe: Translation, model: Model, folders: list[str], *names: str) -> None:
    """Set `sources` to the folders of a recipe's control pictures, if it has any."""
    if not folders:
        return
    if model.spec.source_as != "tokens":
        raise refusals.other_method(f"{model.family} on control pictures", "For edits, use a recipe for FLUX.2 klein.")
    places = [recipe.place(folder, "sources") for folder in folders]
    recipe.put("sources", places[0] if len(places) == 1 else places, *names)


def put_class(recipe: Translation, typed: str, class_prompt: str, name: str) -> None:
    """Set the class images in the folder `typed`. Without a `class_prompt`, take one from the folders' names."""
    entries = put_class_folder(recipe, typed, name)
    if not class_prompt:
        # kohya's folders are called "1_dog" for the class, and "20_sks dog" for the subject.
        names = [entry.name for entry in entries if entry.name]
        if not names and "images" in recipe.settings:
            subjects = entries_in(Path(recipe.settings["images"]))
            names = [entry.name.partition(" ")[2] for entry in subjects if " " in entry.name]
        if names:
            class_prompt, _ = Counter(names).most_common(1)[0]
    if not class_prompt and entries:
        class_prompt = _WORD_SEPARATOR.sub(" ", Path(recipe.settings["class_images"]).name)
        recipe.to_check.append("class_prompt: it is only the class folder's name. Say what those pictures show.")
    if not class_prompt:
        recipe.to_check.append('class_prompt: the recipe uses class images. Name their class: "a photo of dog".')
        return
    recipe.put("class_prompt", class_prompt, name, how="the class")
    if entries:
        recipe.put("num_class_images", len(entries), how="all in that folder")
        recipe.put("generate_class_images", False)


def put_class_folder(recipe: Translation, typed: str, name: str) -> list[Entry]:
    """Set `class_images` to the folder `typed`, from the option `name`, and return its pictures.

    A folder that is empty or missing is one that the other trainer would fill, so it is dropped.
    """
    if not typed:
        return []
    found = recipe.find(typed)
    entries = entries_in(found) if found else []
    if entries:
        recipe.put("class_images", str(found), name)
    else:
        recipe.drop(name, "it has no pictures here, so nbtrain makes the class images, and keeps them in its cache")
    return entries


def read_as_the_trainer(recipe: Translation, subsets: list[Subset], answers: dict[str, str] | None = None) -> None:
    """Give the finished job the trainer's photos and captions. `subsets` has one item for each concept, or none.

    `answers` settle what the photos leave in doubt, by setting. Without them, no table or second line is a caption.
    """
    if answers is None:
        answers = {"caption_column": "off", "caption_lines": "join"}
    _answer_questions(recipe, {"sources": "off"} | answers)
    listed = _listed(recipe, Findings())
    if "images" in recipe.stand_ins or not listed:
        _report_unread(recipe, subsets)
        return
    if "masks" not in recipe.settings and any(entry.mask for _, entries in listed for entry in entries):
        recipe.put("masks", "off", how="since the recipe uses none")
    _put_differences(recipe, subsets, listed)


def _put_differences(recipe: Translation, subsets: list[Subset], listed: list[tuple[Concept, list[Entry]]]) -> None:
    """Set `excluded` and `captions` where the trainer reads the `subsets` otherwise than nbtrain has `listed` them."""
    captions = {}
    excluded = []
    overruled = 0
    for number, (subset, (concept, entries)) in enumerate(zip(subsets, listed, strict=False), 1):
        if not os.path.isdir(subset.images):
            continue
        all_wanted = _wanted_captions(recipe, subset, entries)
        _turn_off_unused_trigger(recipe, number, concept, all_wanted)
        for entry, wanted in all_wanted.items():
            name = f"{number}:{entry.file}" if len(listed) > 1 else entry.file
            found = entry.captions or (entry.name or concept.prompt,)
            if wanted is None:
                excluded.append(name)
            elif wanted and wanted != found:
                captions[name] = "\n".join(wanted)
                if entry.captions:
                    overruled += 1
    if excluded:
        recipe.put("excluded", excluded, how="since that trainer does not read them")
    if captions:
        options = dict.fromkeys(name for subset in subsets for name in subset.options)
        recipe.put("captions", captions, *options, how="as that trainer reads them")
    if overruled:
        recipe.to_check.append(
            f"captions: {overruled} photos get other captions than their files hold. For those, take this out."
        )


def _wanted_captions(recipe: Translation, subset: Subset, entries: list[Entry]) -> dict[Entry, tuple[str, ...] | None]:
    """Return `Subset.captions` for each photo. Where the trainer would find no photo at all, all of them count."""
    wanted = {entry: subset.captions(entry.file) for entry in entries}
    if any(captions is not None for captions in wanted.values()):
        return wanted
    name = posixpath.basename(subset.images)
    recipe.to_check.append(f"images: that trainer would find no photos in {name}, so nbtrain reads it in its own way.")
    return {}


def _turn_off_unused_trigger(
    recipe: Translation, number: int, concept: Concept, wanted: dict[Entry, tuple[str, ...] | None]
) -> None:
    """Turn off a trigger that only a folder's name or an unused prompt suggests, since no caption teaches it."""
    triggers = {trigger_of(concept) or entry.trigger or "" for entry in wanted} - {""}
    read = [captions for captions in wanted.values() if captions is not None]
    if concept.trigger or not triggers or not all(read):
        return
    text = "\n".join(caption for captions in read for caption in captions)
    if any(has_word(text, trigger) for trigger in triggers):
        return
    if "concepts" in recipe.settings:
        recipe.settings["concepts"][number - 1]["trigger"] = NO_TRIGGER
    else:
        recipe.put("trigger", NO_TRIGGER, how="since no caption has one")
    recipe.to_check.append(f'trigger: no caption has "{min(triggers)}". To teach it, set trigger and add_trigger.')


def _report_unread(recipe: Translation, subsets: list[Subset]) -> None:
    """Report the captions that cannot be written into the job, since the photos are not on this machine."""
    for subset in subsets:
        if subset.prefix or subset.suffix or subset.names_are_captions or subset.table or "\n" in subset.prompt:
            for name in recipe.said.intersection(subset.options):
                recipe.drop(name, "it applies only to photos that are on this machine")
            recipe.to_check.append("captions: to get the recipe's, import it again once its photos are here.")


def _answer_questions(recipe: Translation, answers: dict[str, str]) -> None:
    """Settle what the photos leave in doubt with the trainer's own `answers`, by setting, and list the rest."""
    for question in _questions(recipe):
        if question.setting in answers and question.setting not in recipe.settings:
            recipe.put(question.setting, answers[question.setting], how="as that trainer reads the photos")
    # An answer can settle other questions too.
    still_open = {question.setting: question for question in _questions(recipe)}
    for setting, question in still_open.items():
        recipe.to_check.append(f"{setting}: {question.file} {question.message}.")
    with suppress(UserError):
        if model_captions.of_other_runs(recipe.job()):
            recipe.put("use_model_captions", False, how="since that trainer reads no other run's captions")


def _questions(recipe: Translation) -> list[Finding]:
    """Return the questions that listing the recipe's photos ends in, as far as they are on this machine."""
    findings = Findings()
    _listed(recipe, findings)
    return [finding for finding in findings if finding.answers]


def _listed(recipe: Translation, findings: Findings) -> list[tuple[Concept, list[Entry]]]:
    """Return each concept with its photos, or [] unless all are at hand. The model need not be, so none is decoded."""
    with suppress(UserError, OSError):
        job = recipe.job()
        if all(os.path.isabs(concept.images) for concept in job.all_concepts):
            reader = PhotoReader(job, 64)
            return [(concept, list_photos(reader, concept, findings)) for concept in job.all_concepts]
    return []


def entries_in(folder: Path) -> list[Entry]:
    """List the pictures in `folder` as kohya would read it, or return [] if it cannot be read."""
    with suppress(UserError, OSError):
        job = ModelJob(model="sd15", images=folder, kohya_folders=True)
        return list(PhotoReader(job, 64).source(str(folder)).entries(Findings(), Concept(images=str(folder))))
    return []


def photos_in_epoch(recipe: Translation) -> int | None:
    """Return the number of the recipe's photos with their repeats, or None if they are not at hand."""
    excluded = set(recipe.settings.get("excluded", ()))
    total = 0
    for number, (concept, entries) in enumerate(_listed(recipe, Findings()), 1):
        for entry in entries:
            if excluded.isdisjoint([entry.file, f"{number}:{entry.file}"]):
                total += entry.repeats * concept.repeats
    return total or None
