"""What musubi-tuner's commands and configs mean. Its options are mostly kohya's, and its data set file is its own."""

from __future__ import annotations

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from nbtrain.core.text import clean_location
from nbtrain.recipes import base_models, common, documents, names, refusals, subsets
from nbtrain.recipes.base_models import Model
from nbtrain.recipes.subsets import Subset
from nbtrain.recipes.trainers import kohya, kohya_data
from nbtrain.recipes.translation import Translation, as_tables

NAMES = kohya.NAMES | names.table(
    renamed={},
    planned="""flash_attn flash3 sage_attn fp8_llm fp8_vl fp8_text_encoder use_32bit_attention vae_dtype vae_tiling
        gradient_checkpointing_cpu_offload use_pinned_memory_for_block_swap block_swap_h2d_only block_swap_ring_size
        img_in_txt_in_offloading cuda_allow_tf32 cuda_cudnn_benchmark""",
    dropped={
        names.OWN_FILES: "cache_directory disable_numpy_memmap",
        names.OWN_NOISE: "preserve_distribution_shape num_timestep_buckets",
        "previews are drawn on the model that is trained": "turbo_dit turbo_dit_cache",
        "a source is scaled with its picture": "control_resolution no_resize_control",
        "nbtrain adapts only the sets of layers that targets names": "include_patterns exclude_patterns",
    },
)
# By the word in a script's or a network module's name. FLUX.2 goes by its model_version.
_FAMILIES = {"zimage": "z-image", "krea2": "krea2", "qwen_image_21": "qwen-image-2.1"}
_WORDS = (*_FAMILIES, "flux_2")
_PHOTO_KEYS = ("image_directory", "image_jsonl_file")
_VIDEO_KEYS = ("video_directory", "video_jsonl_file")
_OF_ONE_DATA_SET = (*_PHOTO_KEYS, "caption_extension", "num_repeats", "control_directory", "cache_directory")


def is_its_own(script: str, options: dict[str, Any]) -> bool:
    """Return whether a script, which may be "", and its options are musubi-tuner's."""
    if "dit" in options or script.startswith(tuple(f"{word}_train" for word in _WORDS)):
        return True
    if str(options.get("network_module")).endswith(_WORDS):
        return True
    data_sets = as_tables(options.get("datasets"), "datasets")
    return any(data_set.keys() & {*_PHOTO_KEYS, *_VIDEO_KEYS} for data_set in data_sets)


def translate(recipe: Translation, script: str) -> None:
    """Fill in `recipe` as musubi-tuner's `script` would train. A config has "" as its script."""
    recipe.names = NAMES
    data_sets = kohya_data.take_data_sets(recipe)
    if any(data_set.keys() & set(_VIDEO_KEYS) for data_set in data_sets):
        raise refusals.other_method("on videos", "Use a recipe for pictures.")
    model = _model(recipe, script)
    base_models.put_parts(recipe, model, ("vae",), ("text_encoder",))
    is_an_adapter = "training_adapter" in str(recipe.options.get("base_weights"))
    base_models.put_training_adapter(recipe, model, "base_weights" if is_an_adapter else "")

    photos = []
    controls = []
    for reader in recipe.add_data_sets(data_sets, _OF_ONE_DATA_SET):
        if control_folder := reader.text("control_directory"):
            controls.append(control_folder)
        if table := reader.text("image_jsonl_file"):
            subset, listed_controls = _of_table(recipe, table)
            controls += listed_controls
        else:
            folder = recipe.place(reader.text("image_directory") or "photos", "images")
            extension = reader.text("caption_extension")
            subset = Subset(folder, extension=extension, needs_caption_file=bool(extension))
        repeats = max(1, round(reader.number("num_repeats", 1)))
        photos.append(replace(subset, repeats=repeats, options=("caption_extension", "image_jsonl_file")))
    photos = subsets.put_subsets(recipe, photos, "dataset_config", *_PHOTO_KEYS, "num_repeats")
    subsets.put_sources(recipe, model, list(dict.fromkeys(controls)), "control_directory", "image_jsonl_file")
    if recipe.is_on("multiple_target"):
        raise refusals.other_method("several target pictures at once", "Turn multiple_target off.")

    recipe.put("buckets", recipe.is_on("enable_bucket"), "enable_bucket")
    if data_sets:
        recipe.options.setdefault("resolution", [960, 544])
        common.put_resolution(recipe, model, 512)
    kohya.put_flow_noise(recipe, model, default_sampling="sigma")
    kohya.put_adapter(recipe, model, "all")
    if kohya.put_optimizer(recipe):
        recipe.put_number("learning_rate", "learning_rate", 2e-6)
    is_klein = model.family.startswith("flux2")
    kohya.put_sample_prompts(recipe, model, ("--g", "guidance_scale") if is_klein else ("--l", "cfg_scale"))
    kohya.finish(recipe, photos, has_class_images=False)


def _model(recipe: Translation, script: str) -> Model:
    """Set the model that the script or the network module names. Raises `UserError` if nbtrain lacks it."""
    module = str(recipe.options.get("network_module") or "")
    parts = kohya.SCRIPT.fullmatch(script)
    if script and not (parts and parts["model"]):
        raise refusals.other_script(script)
    if parts:
        word = parts["model"]
        is_lora = parts["task"] == "train_network"
    else:
        word = module.partition("lora_")[2]
        is_lora = True
    if not word:
        raise refusals.incomplete("which model it is for")

    version = ""
    if word == "flux_2":
        version = recipe.text("model_version") or "dev"
        if "klein" not in version:
            raise refusals.other_model(f"flux_2 {version}")
        family = base_models.klein_of(version)
    elif word in _FAMILIES:
        family = _FAMILIES[word]
    else:
        raise refusals.other_model(word)
    return base_models.put_model(recipe, family, "lora" if is_lora else "full", "dit", is_local=True, version=version)


def _of_table(recipe: Translation, typed: str) -> tuple[Subset, list[str]]:
    """Return the subset that a JSON Lines file lists, and the folders of its control pictures."""
    file = recipe.find(typed, also_by_name=True)
    if not file:
        recipe.stand_ins.add("images")
        recipe.to_check.append(f"images: {typed}, which lists the photos and captions, is not here. Set them.")
        return Subset(str(recipe.folders[0] / "photos")), []
    rows = as_tables(documents.read_json_lines(file), file.name)
    subset = subsets.of_listed_photos(recipe, {str(row.get("image_path")): str(row.get("caption", "")) for row in rows})

    folders = []
    for key in sorted(key for key in rows[0] if key.startswith("control_path")):
        if any(_stem(row.get(key)) != _stem(row.get("image_path")) for row in rows):
            raise refusals.other_method(
                f"on pairs that only {file.name} matches", "Give each control picture the name of its target."
            )
        folders.append(subsets.common_folder([str(row[key]) for row in rows]))
    return subset, folders


def _stem(path: Any) -> str:
    return PurePosixPath(clean_location(str(path))).stem
