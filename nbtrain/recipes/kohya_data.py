"""kohya's photos and class images: from its folders, or from a data set file."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.recipes import common
from nbtrain.recipes.documents import parse_config, read_text
from nbtrain.recipes.translation import Translation

Subset = dict[str, Any]
_OF_ONE_SUBSET = ("image_dir", "class_tokens", "num_repeats", "is_reg", "subsets")
# A file in a folder whose name starts with its repeats, such as "10_sks dog/a.png".
_IN_COUNTED_FOLDER = re.compile(r"\d+_[^/]*/")
# What separates the words of a folder's name, as in "golden_retriever".
_WORD_SEPARATOR = re.compile(r"[_-]+")


def put_photos(recipe: Translation) -> bool:
    """Set the photos and the class images, and return whether the recipe has class images."""
    typed = recipe.text("dataset_config")
    if typed and "datasets" not in recipe.options:
        if file := recipe.find(typed, also_by_name=True):
            recipe.add(parse_config(read_text(file), str(file)))
        else:
            recipe.to_check.append(
                f"images: {typed} is not here. It has the photos, repeats, resolution and batch size, so import it"
                " together with the recipe, or set those."
            )
    subsets = _subsets(recipe)
    if any(not one.get("is_reg") for one in subsets):
        return _from_subsets(recipe, subsets)
    recipe.put_place("images", "train_data_dir")
    has_table = bool(recipe.options.get("in_json"))
    common.put_kohya_folders(recipe, not has_table)
    common.put_stand_in_photos(recipe)
    _exclude_uncounted(recipe)
    if not has_table:
        recipe.take("dataset_repeats")  # folders' names have the repeats
    folder = recipe.text("reg_data_dir")
    if folder:
        _put_class(recipe, folder, "", "reg_data_dir")
    return bool(folder)


def _exclude_uncounted(recipe: Translation) -> None:
    """Exclude the photos that kohya would not read: those outside the folders whose names begin with a count."""
    files = [entry.file for entry in common.entries_in(Path(recipe.settings["images"])) if not entry.is_class_image]
    uncounted = [file for file in files if not _IN_COUNTED_FOLDER.match(file)]
    if 0 < len(uncounted) < len(files) and not recipe.options.get("in_json"):
        recipe.put("excluded", uncounted, how="since kohya reads only folders such as 10_name")


def _subsets(recipe: Translation) -> list[Subset]:
    """Return the subsets of all data sets, each with the options that it inherits."""
    general = recipe.take("general") or {}
    data_sets = recipe.take("datasets") or []
    subsets = []
    try:
        for data_set in data_sets:
            for subset in data_set.get("subsets", []):
                subsets.append(general | data_set | subset)
    except (TypeError, AttributeError):
        raise UserError(
            "The data set file does not have kohya's layout. It needs [[datasets]], each with its [[datasets.subsets]]."
        ) from None
    return subsets


def _from_subsets(recipe: Translation, subsets: list[Subset]) -> bool:
    """Turn the subsets into concepts and class images, and return whether there are class images."""
    own = [subset for subset in subsets if not subset.get("is_reg")]
    of_class = [subset for subset in subsets if subset.get("is_reg")]
    first = own[0]
    shared = {}
    for name, value in first.items():
        if name == "batch_size":
            shared["train_batch_size"] = value
        elif name not in _OF_ONE_SUBSET:
            shared[name] = value
    recipe.add(shared)

    differing: set[str] = set()
    for subset in own:
        differing.update(name for name in subset if subset[name] != first.get(name))
    for name in sorted(differing.difference(_OF_ONE_SUBSET)):
        recipe.drop(f"{name} of the other subsets", "all photos are trained as the first subset's are")

    common.put_concepts(recipe, [_concept(recipe, subset) for subset in own], how="the data set")
    common.put_kohya_folders(recipe, False)  # a data set file ignores the count in a folder's name
    if of_class:
        _put_class(recipe, str(of_class[0].get("image_dir", "")), str(of_class[0].get("class_tokens") or ""), "is_reg")
    if len(of_class) > 1:
        recipe.drop("the other subsets with is_reg", "the first one's class images serve for all; see concepts")
    return bool(of_class)


def _concept(recipe: Translation, subset: Subset) -> dict[str, Any]:
    concept: dict[str, Any] = {"images": recipe.place(str(subset.get("image_dir") or "photos"), "images")}
    if subset.get("class_tokens"):
        concept["prompt"] = str(subset["class_tokens"])
    recipe.add({"num_repeats": subset.get("num_repeats", 1)})  # so that `number` checks it
    concept["repeats"] = max(1, round(recipe.number("num_repeats", 1)))
    return concept


def _put_class(recipe: Translation, typed: str, class_prompt: str, name: str) -> None:
    """Set the class images in the folder `typed`. Without a `class_prompt`, take one from the folders' names."""
    entries = common.put_class_folder(recipe, typed, name)
    if not class_prompt:
        # kohya's folders are called "1_dog" for the class, and "20_sks dog" for the subject.
        names = [entry.name for entry in entries if entry.name]
        if not names and "images" in recipe.settings:
            subjects = common.entries_in(Path(recipe.settings["images"]))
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
