"""A LoRA's `ss_*` metadata, as the settings of kohya's that it records."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.text import looks_like_hub_id
from nbtrain.data.layouts.kohya_folders import kohya_folder
from nbtrain.loras.fitting import open_lora
from nbtrain.loras.starting import settings_of
from nbtrain.recipes import refusals
from nbtrain.recipes.base_models import klein_of
from nbtrain.recipes.trainers import kohya
from nbtrain.recipes.translation import Translation, is_nothing
from nbtrain.settings.other_names import OTHER_NAMES

_RENAMED = {"batch_size_per_device": "train_batch_size", "debiased_estimation": "debiased_estimation_loss"}
_ALSO_READ = ("v2", "network_module")
_OF_THE_LAYERS = ("adapter", "lokr_factor", "rank", "alpha", "targets", "conv_rank", "conv_alpha", "dora")
_OF_THE_DATA = (
    "datasets",
    "subsets",
    "num_repeats",
    "class_tokens",
    "image_dir",
    "metadata_file",
    "epoch",
    "num_epochs",
)


def translate(metadata: dict[str, Any], file: Path | None, folders: list[Path]) -> Translation:
    """Translate a LoRA's metadata. If the LoRA's `file` is at hand, its own layers overrule what the metadata says."""
    noted = {key.removeprefix("ss_"): value for key, value in metadata.items() if key.startswith("ss_")}
    if not noted.keys() & {"learning_rate", "unet_lr", "max_train_steps", "steps"}:
        raise UserError(
            f"{file or 'This'} has no ss_* metadata that says how it was trained. To train on from its weights, give it"
            " as init_lora.",
            code="no_training_metadata",
        )
    data_set = _first(_parsed(noted.get("datasets")))
    subsets = []
    if isinstance(data_set.get("subsets"), list):
        subsets = [subset for subset in data_set["subsets"] if isinstance(subset, dict)]
    noted |= {name: value for name, value in (data_set | _first(subsets)).items() if name not in _OF_THE_DATA}
    options = _options(noted)

    layers, family = _layers(file)
    if layers:
        options["network_train_unet_only"] = not layers["train_text_encoder"]
    version = str(noted.get("base_model_version", ""))
    family = family or _family_of_version(version, is_v2=noted.get("v2") == "True")
    base_name = str(noted.get("sd_model_name", ""))
    is_on_the_hub = looks_like_hub_id(base_name) and "://" not in base_name
    options["pretrained_model_name_or_path"] = base_name if is_on_the_hub else family

    stand_ins: list[dict[str, Any]] = [{"image_dir": "photos", "class_tokens": _prompt(noted, subsets, is_reg=False)}]
    if not is_nothing(noted.get("num_reg_images")):
        stand_ins.append({"is_reg": True, "class_tokens": _prompt(noted, subsets, is_reg=True)})
    options["datasets"] = [{"subsets": stand_ins}]

    recipe = Translation(options, folders)
    recipe.stand_ins.add("images")
    kohya.translate(recipe, "train_network.py", "sd15" if family == "practice" else family)
    if layers:
        for setting in _OF_THE_LAYERS:
            if setting in layers:
                recipe.settings.pop(setting, None)
            if layers.get(setting):
                recipe.put(setting, layers[setting], how="the file's layers")
    if metadata.get("nbtrain_recipe") == "fast":
        recipe.put("recipe", "fast", how="the file's nbtrain_recipe")
    recipe.to_check = [line for line in recipe.to_check if not line.startswith("images: ")]
    recipe.to_check.append("images: a LoRA does not hold its photos. Set the folder of yours, and their prompt.")
    if not is_on_the_hub and base_name and base_name != family:
        why = f"the LoRA was trained on {base_name[:100]}. Set that, if you have it."
        recipe.stand_in("model", recipe.settings["model"], why)
    return recipe


def _options(noted: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata as kohya's options. Steps count, and not epochs, because the user's photos are others."""
    options = {_RENAMED.get(name, name): value for name, value in noted.items() if name not in _OF_THE_DATA}
    options = {name: value for name, value in options.items() if name in OTHER_NAMES or name in _ALSO_READ}
    optimizer, _, arguments = str(options.pop("optimizer", "")).partition("(")
    options["optimizer_type"] = optimizer
    options["optimizer_args"] = arguments.removesuffix(")")
    options["network_args"] = [f"{key}={value}" for key, value in _parsed_dict(noted.get("network_args")).items()]
    options["text_encoder_lr"] = _parsed(noted.get("text_encoder_lr"))
    options.setdefault("max_train_steps", noted.get("steps"))
    if total := noted.get("total_batch_size"):
        with suppress(ValueError, TypeError, ZeroDivisionError):
            options["train_batch_size"] = int(total) // int(noted.get("gradient_accumulation_steps", 1))
    return options


def _family_of_version(version: str, is_v2: bool) -> str:
    """Return the family that `ss_base_model_version` names. Raises `UserError` for a model that nbtrain lacks."""
    if not version:  # files from before SDXL have none
        return "sd21" if is_v2 else "sd15"
    letters = _letters(version)
    if letters.startswith("flux2klein"):
        return klein_of(version)
    for spec in FAMILIES.values():
        if letters.startswith(_letters(spec.lora_metadata["ss_base_model_version"])):
            return spec.name
    raise refusals.other_model(version)


def _letters(version: str) -> str:
    """Return a version without its punctuation, which differs between trainers."""
    return "".join(filter(str.isalnum, version.lower()))


def _layers(file: Path | None) -> tuple[dict[str, Any], str]:
    """Return the settings that reproduce the file's layers, and its preset. Both are empty if it cannot be read."""
    if file is None:
        return {}, ""
    try:
        fitted = open_lora(file, None)
        preset = "practice" if fitted.base.folder else fitted.base.family
        return settings_of(fitted.shapes, fitted.base), preset
    except UserError:
        return {}, ""


def _prompt(noted: dict[str, Any], subsets: list[dict[str, Any]], is_reg: bool) -> str | None:
    """Return the prompt of the photos, or with `is_reg` of the class images, if all folders and subsets agree."""
    folders = _parsed_dict(noted.get("reg_dataset_dirs" if is_reg else "dataset_dirs"))
    prompts = {found.words for found in map(kohya_folder, folders) if found}
    for subset in subsets:
        if subset.get("class_tokens") and bool(subset.get("is_reg")) == is_reg:
            prompts.add(str(subset["class_tokens"]))
    if len(prompts) != 1:
        return None
    return prompts.pop()


def _parsed(value: Any) -> Any:
    """Decode a value that the metadata holds as JSON text. Any other value is returned as it is."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _parsed_dict(value: Any) -> dict[str, Any]:
    parsed = _parsed(value)
    return parsed if isinstance(parsed, dict) else {}


def _first(items: Any) -> dict[str, Any]:
    """Return the dict at the start of a list, or {} if `items` has another shape."""
    if isinstance(items, list) and items and isinstance(items[0], dict):
        return items[0]
    return {}
