"""kohya's photos and class images: from its folders, or from a data set file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.recipes import common, documents, subsets
from nbtrain.recipes.subsets import Subset
from nbtrain.recipes.translation import Translation, as_tables, is_nothing

_OF_CAPTIONS = ("caption_extension", "caption_extention", "caption_prefix", "caption_suffix", "metadata_file")
_OF_ONE_SUBSET = ("image_dir", "class_tokens", "num_repeats", "is_reg", *_OF_CAPTIONS)


def put_photos(recipe: Translation, template: str) -> tuple[list[Subset], bool]:
    """Set the photos and the class images. Return the subsets of photos, and whether there are class images.

    A `template` is the caption of every photo, unless it is empty.
    """
    listed = []
    for data_set in take_data_sets(recipe):
        own_tables = as_tables(data_set.pop("subsets", None), "datasets.subsets")
        listed += [data_set | own for own in own_tables]
    has_data_set_file = bool(listed)
    has_counted_folders = not (has_data_set_file or recipe.options.get("in_json"))
    if has_data_set_file:
        common.drop_all(recipe, "train_data_dir reg_data_dir in_json", "the data set file overrules it, in kohya too")
    else:
        listed = _of_folders(recipe)
    inherited = {name: recipe.options[name] for name in _OF_CAPTIONS if name in recipe.options}
    if "dataset_repeats" in recipe.options:
        inherited["num_repeats"] = recipe.take("dataset_repeats") or 1
    listed = [inherited | one for one in listed if one.get("num_repeats") != 0]

    readers = recipe.add_data_sets([one for one in listed if is_nothing(one.get("is_reg"))], _OF_ONE_SUBSET)
    has_wildcards = recipe.is_on("enable_wildcard")
    if has_wildcards:
        recipe.put("caption_lines", "separate", "enable_wildcard")
    photos = []
    for reader in readers:
        subset = _subset(recipe, reader)
        subset = replace(subset, lines="separate" if has_wildcards else "first", options=(*_OF_CAPTIONS, "in_json"))
        if has_counted_folders:
            subset = replace(subset, reads="counted_folders")
        if template:
            subset = replace(subset, prompt=template, extension="")
        photos.append(subset)
    photos = subsets.put_subsets(
        recipe, photos, "train_data_dir", "dataset_config", "image_dir", "class_tokens", "num_repeats"
    )

    of_class = [one for one in listed if not is_nothing(one.get("is_reg"))]
    if of_class:
        first = of_class[0]
        name = "is_reg" if has_data_set_file else "reg_data_dir"
        subsets.put_class(recipe, str(first.get("image_dir", "")), str(first.get("class_tokens") or ""), name)
    if len(of_class) > 1:
        recipe.drop("the other subsets with is_reg", "the first one's class images serve for all; see concepts")
    return photos, bool(of_class)


def take_data_sets(recipe: Translation) -> list[dict[str, Any]]:
    """Consume the data set file, and return its data sets, each with the options of its `general` table."""
    typed = recipe.text("dataset_config")
    if typed and "datasets" not in recipe.options:
        if file := recipe.find(typed, also_by_name=True):
            recipe.add(documents.without_sections(documents.read_document(file)))
        else:
            recipe.to_check.append(
                f"images: {typed} is not here. It has the photos, repeats, resolution and batch size, so import it"
                " together with the recipe, or set those."
            )
    [general] = as_tables([recipe.take("general") or {}], "general")
    data_sets = [general | data_set for data_set in recipe.tables("datasets")]
    for data_set in data_sets:
        if "batch_size" in data_set:
            data_set["train_batch_size"] = data_set.pop("batch_size")
    return data_sets


def _of_folders(recipe: Translation) -> list[dict[str, Any]]:
    """Return the subsets that kohya makes of its options where there is no data set file."""
    folder = recipe.text("train_data_dir")
    table = recipe.text("in_json")
    listed: list[dict[str, Any]] = []
    if table:
        listed.append({"image_dir": folder, "metadata_file": table})
    else:
        recipe.take("dataset_repeats")  # folders' names have the repeats
        if folder:
            listed.append({"image_dir": folder})
    if class_folder := recipe.text("reg_data_dir"):
        listed.append({"image_dir": class_folder, "is_reg": True})
    return listed


def _subset(recipe: Translation, reader: Translation) -> Subset:
    """Return the subset whose options are in `reader`."""
    folder = reader.text("image_dir")
    typed_table = reader.text("metadata_file")
    table_file = recipe.find(typed_table, also_by_name=True)
    captions = _read_table(table_file) if table_file else None
    if captions and not folder:
        subset = subsets.of_listed_photos(recipe, captions)
    else:
        subset = Subset(recipe.place(folder or "photos", "images"))

    if captions is not None:
        subset = replace(subset, table=subset.table or subsets.by_path(captions, subset.images))
    elif typed_table:
        recipe.drop("metadata_file", "it is not on this machine")
        recipe.to_check.append(f"captions: {typed_table}, which has them, is not here. Import the recipe beside it.")
        subset = replace(subset, reads="subfolders")
    return replace(
        subset,
        prompt=reader.text("class_tokens"),
        repeats=max(1, round(reader.number("num_repeats", 1))),
        extension=reader.text("caption_extension", "caption_extention") or ".caption",
        prefix=reader.text("caption_prefix"),
        suffix=reader.text("caption_suffix"),
    )


def _read_table(file: Path) -> dict[str, str]:
    """Return the captions in a metadata file by its names for the photos. Each is followed by its tags."""
    if file.suffix == ".jsonl":
        rows = as_tables(documents.read_json_lines(file), file.name)
        records = {str(row.get("image_path")): row for row in rows}
    else:
        records = documents.read_json_file(file)
    if not isinstance(records, dict) or not all(isinstance(record, dict) for record in records.values()):
        raise UserError(
            f'{file} is not a metadata file of kohya\'s. Write it as {{"a.png": {{"caption": "..."}}}}.',
            code="invalid_recipe_layout",
        )
    captions = {}
    for name, record in records.items():
        tags = str(record.get("tags") or "")
        lines = str(record.get("caption") or "").splitlines() or [""]
        captions[name] = "\n".join(", ".join(filter(None, [line, tags])) for line in lines)
    return captions
