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
from nbtrain.recipes import kohya
from nbtrain.recipes.translation import Translation, is_nothing
from nbtrain.settings.other_names import OTHER_NAMES

_RENAMED = {"batch_size_per_device": "train_batch_size", "debiased_estimation": "debiased_estimation_loss"}
_ALSO_READ = ("v2", "network_module")
_OF_THE_DATA = ("datasets", "subsets", "num_repeats", "class_tokens", "image_dir", "epoch", "num_epochs")


def translate(metadata: dict[str, Any], file: Path | None, folders: list[Path]) -> Translation:
    """The `file` itself knows best which layers it has. Steps count and not epochs, since the photos are others."""
    noted = {key.removeprefix("ss_"): value for key, value in metadata.items() if key.startswith("ss_")}
    if not noted.keys() & {"learning_rate", "unet_lr", "max_train_steps", "steps"}:
        raise UserError(
            f"{file or 'This'} has no ss_* metadata that says how it was trained. To train on from its weights, give it"
            " as init_lora."
        )
    data_set = _first(_parsed(noted.get("datasets")))
    listed = data_set.get("subsets")
    subsets = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    noted |= {name: value for name, value in (data_set | _first(subsets)).items() if name not in _OF_THE_DATA}
    options = {_RENAMED.get(name, name): value for name, value in noted.items() if name not in _OF_THE_DATA}
    options = {name: value for name, value in options.items() if name in OTHER_NAMES or name in _ALSO_READ}
    name, _, arguments = str(options.pop("optimizer", "")).partition("(")
    options |= {"optimizer_type": name, "optimizer_args": arguments.removesuffix(")")}
    options["network_args"] = [f"{key}={value}" for key, value in _first([_parsed(noted.get("network_args"))]).items()]
    options["text_encoder_lr"] = _parsed(noted.get("text_encoder_lr"))
    options.setdefault("max_train_steps", noted.get("steps"))
    if total := noted.get("total_batch_size"):
        with suppress(ValueError, TypeError, ZeroDivisionError):
            options["train_batch_size"] = int(total) // int(noted.get("gradient_accumulation_steps", 1))
    has_class_images = not is_nothing(noted.get("num_reg_images"))
    base_name, version = str(noted.get("sd_model_name", "")), str(noted.get("base_model_version", ""))
    layers, family = _layers(file)
    family = family or next(
        (spec.name for spec in FAMILIES.values() if version.startswith(spec.lora_metadata["ss_base_model_version"])), ""
    )
    is_on_the_hub = looks_like_hub_id(base_name) and "://" not in base_name
    options["pretrained_model_name_or_path"] = (
        base_name if is_on_the_hub else family or ("sd21" if noted.get("v2") == "True" else "sd15")
    )
    if layers:
        options["network_train_unet_only"] = not layers["train_text_encoder"]
    options["datasets"] = [{"subsets": _subsets(noted, subsets, has_class_images)}]

    recipe = Translation(options, folders)
    recipe.stand_ins.add("images")
    kohya.translate(recipe, f"{family or version}_train_network.py", 1)
    for setting in ("rank", "alpha", "targets", "conv_rank", "conv_alpha", "dora") if layers else ():
        recipe.settings.pop(setting, None)
        if layers[setting]:
            recipe.put(setting, layers[setting], how="the file's layers")
    if metadata.get("nbtrain_recipe") == "fast":
        recipe.put("recipe", "fast", how="the file's nbtrain_recipe")
    recipe.to_check = [line for line in recipe.to_check if not line.startswith("images: ")]
    recipe.to_check.append("images: a LoRA does not hold its photos. Set the folder of yours, and their prompt.")
    if not is_on_the_hub and base_name and base_name != family:
        recipe.stand_in(
            "model", recipe.settings["model"], f"the LoRA was trained on {base_name[:100]}. Set that, if you have it."
        )
    return recipe


def _layers(file: Path | None) -> tuple[dict[str, Any], str]:
    """The settings that give the file's layers, and its preset; or nothing, for a kind that nbtrain does not read."""
    with suppress(UserError):
        if file:
            fitted = open_lora(file, None)
            return settings_of(fitted.shapes, fitted.base), "practice" if fitted.base.folder else fitted.base.family
    return {}, ""


def _subsets(noted: dict[str, Any], subsets: list[dict[str, Any]], has_class_images: bool) -> list[dict[str, Any]]:
    def words(is_reg: bool) -> str | None:
        folders = _first([_parsed(noted.get("reg_dataset_dirs" if is_reg else "dataset_dirs"))])
        named = {found.words for found in map(kohya_folder, folders) if found}
        named |= {
            str(one["class_tokens"]) for one in subsets if one.get("class_tokens") and bool(one.get("is_reg")) == is_reg
        }
        return named.pop() if len(named) == 1 else None

    of_class = [{"is_reg": True, "class_tokens": words(True)}] if has_class_images else []
    return [{"image_dir": "photos", "class_tokens": words(False)}, *of_class]


def _parsed(value: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _first(items: Any) -> dict[str, Any]:
    return items[0] if isinstance(items, list) and items and isinstance(items[0], dict) else {}
