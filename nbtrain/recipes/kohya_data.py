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


def put_photos(recipe: Translation) -> bool:
    """Returns whether the recipe has class images."""
    if (typed := recipe.text("dataset_config")) and "datasets" not in recipe.options:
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
    """kohya reads only the folders whose names begin with a count."""
    files = [entry.file for entry in common.entries_in(Path(recipe.settings["images"])) if not entry.is_class_image]
    uncounted = [file for file in files if not re.match(r"\d+_[^/]*/", file)]
    if 0 < len(uncounted) < len(files) and not recipe.options.get("in_json"):
        recipe.put("excluded", uncounted, how="since kohya reads only folders such as 10_name")


def _subsets(recipe: Translation) -> list[Subset]:
    """Each with what it inherits."""
    general, data_sets = recipe.take("general") or {}, recipe.take("datasets") or []
    try:
        return [general | data_set | subset for data_set in data_sets for subset in data_set.get("subsets", [])]
    except (TypeError, AttributeError):
        raise UserError("The data set file needs [[datasets]], each with its [[datasets.subsets]]. Mend it.") from None


def _from_subsets(recipe: Translation, subsets: list[Subset]) -> bool:
    own, of_class = ([one for one in subsets if bool(one.get("is_reg")) == is_reg] for is_reg in (False, True))
    shared = {name: value for name, value in own[0].items() if name not in _OF_ONE_SUBSET}
    recipe.add({"train_batch_size" if name == "batch_size" else name: value for name, value in shared.items()})
    for name in sorted({name for one in own for name in one if one[name] != own[0].get(name)} - set(_OF_ONE_SUBSET)):
        recipe.drop(f"{name} of the other subsets", "all photos are trained as the first subset's are")
    concepts = [_concept(recipe, one) for one in own]
    for setting, value in concepts[0].items() if len(concepts) == 1 else [("concepts", concepts)]:
        recipe.put(setting, value, how="the data set")
    common.put_kohya_folders(recipe, False)  # a data set file ignores the count in a folder's name
    if of_class:
        _put_class(recipe, str(of_class[0].get("image_dir", "")), str(of_class[0].get("class_tokens") or ""), "is_reg")
    if len(of_class) > 1:
        recipe.drop("the other subsets with is_reg", "the first one's class images serve for all; see concepts")
    return bool(of_class)


def _concept(recipe: Translation, subset: Subset) -> dict[str, Any]:
    images = recipe.place(str(subset.get("image_dir") or "photos"), "images")
    recipe.add({"num_repeats": subset.get("num_repeats", 1)})
    prompt = {"prompt": str(subset["class_tokens"])} if subset.get("class_tokens") else {}
    return {"images": images, **prompt, "repeats": max(1, round(recipe.number("num_repeats", 1)))}


def _put_class(recipe: Translation, typed: str, class_prompt: str, name: str) -> None:
    entries = common.put_class_folder(recipe, typed, name)
    subjects = (
        common.entries_in(Path(recipe.settings["images"])) if not class_prompt and "images" in recipe.settings else []
    )
    # kohya's folders are called "1_dog" for the class, and "20_sks dog" for the subject.
    names = [entry.name for entry in entries if entry.name] or [
        entry.name.split(" ", 1)[1] for entry in subjects if " " in entry.name
    ]
    class_prompt = class_prompt or next((text for text, _ in Counter(names).most_common(1)), "")
    if not class_prompt and entries:
        class_prompt = re.sub(r"[_-]+", " ", Path(recipe.settings["class_images"]).name)
        recipe.to_check.append("class_prompt: it is only the class folder's name. Say what those pictures show.")
    if not class_prompt:
        recipe.to_check.append('class_prompt: the recipe uses class images. Name their class: "a photo of dog".')
        return
    recipe.put("class_prompt", class_prompt, name, how="the class")
    if entries:
        recipe.put("num_class_images", len(entries), how="all in that folder")
        recipe.put("generate_class_images", False)
