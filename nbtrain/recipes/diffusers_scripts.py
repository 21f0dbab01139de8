"""What a command for one of diffusers' example scripts means, with that script's own defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.loras.shapes import targeted
from nbtrain.models.base import Base
from nbtrain.recipes import common, diffusers_pairs
from nbtrain.recipes.documents import read_json_file
from nbtrain.recipes.translation import DEFAULT, Translation

_FLUX_LAYERS = "to_k,to_q,to_v,to_out.0,add_k_proj,add_q_proj,add_v_proj,to_add_out,net.0.proj,net.2"


@dataclass(frozen=True)
class Script:
    family: str
    is_dreambooth: bool
    is_lora: bool
    is_advanced: bool

    @property
    def is_of_the_later_kind(self) -> bool:
        """The DreamBooth scripts from SDXL's on, which share their optimizer's defaults."""
        return self.is_dreambooth and bool(self.family or self.is_advanced)

    @property
    def learning_rate(self) -> float:
        is_first_kind = self.is_dreambooth and not self.is_of_the_later_kind
        return (5e-4 if self.is_lora else 5e-6) if is_first_kind else 1e-4


def translate(recipe: Translation, name: str, processes: int) -> None:
    is_dreambooth = "dreambooth" in name or ("text_to_image" not in name and "instance_prompt" in recipe.said)
    script = Script(
        common.family_named(name), is_dreambooth, "lora" in name or "rank" in recipe.said, "advanced" in name
    )
    common.put_model(recipe, script.family, "lora" if script.is_lora else "full")
    _photos(recipe, script)
    is_pix2pix = diffusers_pairs.put_pairs(recipe, name)
    recipe.put_place("output", "output_dir")
    if "output" not in recipe.settings:
        recipe.put("output", "runs/imported", how="a stand-in")
    recipe.put(
        "buckets",
        recipe.is_on("aspect_ratio_buckets", "use_aspect_ratio_buckets"),
        "aspect_ratio_buckets",
        "use_aspect_ratio_buckets",
    )
    common.put_resolution(recipe, 1024 if script.family == "sdxl" else 256 if is_pix2pix else 512, script.family)
    if script.is_lora:
        _adapter(recipe, script)
    _text(recipe, script)
    batch = recipe.number("train_batch_size", 4 if script.is_dreambooth else 16)
    recipe.put(
        "batch_size",
        batch * processes,
        "train_batch_size",
        how=f"in each of {processes} processes" if processes > 1 else "",
    )
    recipe.put_number("gradient_accumulation", "gradient_accumulation_steps", 1)
    _optimizer(recipe, script)
    common.put_schedule(recipe, "lr_num_cycles", "lr_power", recipe.number("lr_warmup_steps", 500))
    common.put_clipping_and_seed(recipe)
    if recipe.is_on("offset_noise"):
        recipe.put("noise_offset", 0.1, "offset_noise")
    if recipe.is_on("bnb_quantization_config_path"):
        recipe.put("quantize", "nf4", "bnb_quantization_config_path")
    names = ("validation_prompt", "validation_prompts", "save_sample_prompt")
    if prompts := recipe.take(*names):
        recipe.put("preview_prompts", prompts if "validation_prompts" in recipe.said else _as_one(prompts), *names)
    common.put_tracker(recipe, "report_to")
    common.put_hub_repo(recipe, "hub_model_id", recipe.is_on("push_to_hub"))
    steps, epochs = recipe.number("max_train_steps", 0), recipe.number("num_train_epochs", 1 if is_dreambooth else 100)
    recipe.sort_the_rest()
    _answer_questions(recipe, script)
    _length(recipe, steps, epochs)


def _photos(recipe: Translation, script: Script) -> None:
    has_prior = recipe.is_on("with_prior_preservation")
    if concepts := recipe.text("concepts_list"):
        _concepts(recipe, concepts, has_prior)
    elif (
        (data_set := recipe.text("dataset_name"))
        and not recipe.find(data_set)
        and data_set.count("/") == 1
        and data_set[0] not in "./~"
    ):
        recipe.put("images", data_set, "dataset_name")
    else:
        recipe.add({"dataset_name": data_set} if data_set else {})
        recipe.put_place("images", "dataset_name", "instance_data_dir", "train_data_dir")
    common.put_stand_in_photos(recipe)
    common.put_kohya_folders(recipe, False)
    if prompt := recipe.text("instance_prompt"):
        recipe.put("prompt", prompt, "instance_prompt")
        if script.is_dreambooth and "dataset_name" not in recipe.said and "images" in recipe.settings:
            _as_the_script_reads(recipe, prompt)
    if not has_prior:
        for name in ("class_prompt", "class_data_dir", "num_class_images", "prior_loss_weight"):
            if recipe.take(name):
                recipe.drop(name, "the script ignores it without --with_prior_preservation")
        return
    if class_prompt := recipe.text("class_prompt"):
        recipe.put("class_prompt", class_prompt, "class_prompt", "with_prior_preservation")
        common.put_class_folder(recipe, recipe.text("class_data_dir"), "class_data_dir")
    elif not any(concept.get("class_prompt") for concept in recipe.settings.get("concepts", [])):
        recipe.to_check.append("class_prompt: the recipe asks for prior preservation, which needs one. Set it.")
    recipe.put_number("num_class_images", "num_class_images", 100)
    recipe.put_number("prior_weight", "prior_loss_weight", 1)


def _as_the_script_reads(recipe: Translation, prompt: str) -> None:
    """Give the prompt to the photos that have captions too, since the script reads no caption files."""
    entries = common.entries_in(Path(recipe.settings["images"]))
    if captioned := [entry.file for entry in entries if entry.captions]:
        recipe.put("captions", dict.fromkeys(captioned, prompt), how="since the script reads no caption files")
        recipe.to_check.append(
            f"captions: {len(captioned)} photos have their own. To train on those, take this setting out."
        )


def _answer_questions(recipe: Translation, script: Script) -> None:
    """Without --caption_column, DreamBooth's scripts use the prompt alone, and the others the column "text"."""
    if "sources" in recipe.settings:
        common.answer_questions(recipe, {})
        return
    column = "off" if script.is_dreambooth else "text"
    if "dataset_name" in recipe.said and "caption_column" not in recipe.settings:
        recipe.put("caption_column", column)
    answers = {"caption_column": column}
    if "captions" in recipe.settings:
        answers["caption_lines"] = "join"  # the prompt takes the place of those files in any case
    common.answer_questions(recipe, answers)


def _concepts(recipe: Translation, typed: str, has_prior: bool) -> None:
    """The list of ShivamShrirao's fork, which most Colab tutorials used."""
    if not (file := recipe.find(typed, also_by_name=True)):
        recipe.to_check.append(f"images: {typed}, which lists the photos and prompts, is not here. Set them.")
        return
    listed, concepts = read_json_file(file), []
    if not isinstance(listed, list) or not all(
        isinstance(one, dict) and one.get("instance_data_dir") for one in listed
    ):
        raise UserError(f"{file} is not a list of concepts, each with its instance_data_dir. Mend it.")
    for one in listed:
        concept = {
            "images": recipe.place(str(one["instance_data_dir"]), "images"),
            "prompt": one.get("instance_prompt"),
        }
        if has_prior and one.get("class_prompt"):
            folder = recipe.find(str(one.get("class_data_dir") or ""))
            concept["class_prompt"] = one["class_prompt"]
            concept["class_images"] = str(folder) if folder and common.entries_in(folder) else None
        concepts.append({name: value for name, value in concept.items() if value})
    for setting, value in concepts[0].items() if len(concepts) == 1 else [("concepts", concepts)]:
        recipe.put(setting, value, "concepts_list")


def _adapter(recipe: Translation, script: Script) -> None:
    recipe.put_number("rank", "rank", 4)
    is_flux = script.family.startswith("flux")
    recipe.put_number("alpha", "lora_alpha", 4 if is_flux else recipe.settings["rank"])
    ends = recipe.text("lora_layers") or (_FLUX_LAYERS if script.family == "flux1" else "")
    if not (ends and is_flux):
        recipe.put("targets", "attention")
        return
    base = Base(script.family, FAMILIES[script.family].configs)
    layers = {name: shape for name, shape in base.layers.items() if name.startswith(f"{base.spec.denoiser}.")}
    wanted = {name for name in layers if name.endswith(tuple(f".{end.strip()}" for end in ends.split(",")))}
    choices = {choice: set(targeted(base, layers, choice, False)) for choice in base.spec.targets}
    nearest = min(choices, key=lambda choice: (len(wanted - choices[choice]), len(choices[choice])))
    more = f"which are {len(wanted)} of these {len(choices[nearest])} layers" if choices[nearest] != wanted else ""
    recipe.put("targets", nearest, "lora_layers", how=more if "lora_layers" in recipe.said else f"{DEFAULT}, {more}")


def _text(recipe: Translation, script: Script) -> None:
    spec = FAMILIES[script.family or "sd15"]
    if (trains := recipe.is_on("train_text_encoder")) and not spec.trains_text_encoders:
        recipe.drop("train_text_encoder", f"nbtrain does not train the text encoders of {spec.name}")
    recipe.put("train_text_encoder", trains and spec.trains_text_encoders, "train_text_encoder")
    if spec.reads_in_chunks:
        recipe.put("caption_tokens", 75)
    if spec.reads_in_chunks and (skip := recipe.number("clip_skip", 0)):
        recipe.put("clip_skip", skip + (2 if script.family == "sdxl" else 1), "clip_skip", how="counted as in A1111")


def _optimizer(recipe: Translation, script: Script) -> None:
    is_prodigy, settings = recipe.text("optimizer").lower() == "prodigy", recipe.settings
    rate, factor = recipe.number("learning_rate", script.learning_rate), 1
    if recipe.is_on("scale_lr"):
        factor = settings["batch_size"] * settings["gradient_accumulation"]
    if is_prodigy and not script.is_lora:
        recipe.drop("optimizer", "prodigy is for LoRAs only, so AdamW trains at its usual rate")
    else:
        recipe.put(
            "learning_rate",
            float(f"{rate * factor:.12g}"),
            "learning_rate",
            how=f"times {factor} for scale_lr" if factor != 1 else "",
        )
    if is_prodigy and script.is_lora:
        recipe.put("optimizer", "prodigy", "optimizer")
    elif settings["train_text_encoder"] and not is_prodigy:
        name = "learning_rate_text" if "learning_rate_text" in recipe.said else "text_encoder_lr"
        if text_rate := recipe.number(name, 5e-6 if script.is_of_the_later_kind else 0):
            recipe.put("text_encoder_learning_rate", text_rate, name)
    recipe.put_number("weight_decay", "adam_weight_decay", 1e-4 if script.is_of_the_later_kind else 1e-2)


def _length(recipe: Translation, steps: float, epochs: float) -> None:
    job = recipe.job()
    if steps:
        recipe.put("steps", steps, "max_train_steps")
        if "num_train_epochs" in recipe.said:
            recipe.drop("num_train_epochs", "max_train_steps overrules it, in the script too")
    elif job.preserves_prior:
        pictures = max(job.num_class_images, common.photos_in_epoch(recipe) or 0)
        each = math.ceil(math.ceil(pictures / job.batch_size) / job.gradient_accumulation)
        how = f"{epochs:g} x {each}, since the script's epoch is as long as its {pictures} class images or photos"
        recipe.put("steps", math.ceil(epochs * each), "num_train_epochs", how=how)
    else:
        recipe.put("epochs", epochs, "num_train_epochs")


def _as_one(words: Any) -> list[str]:
    return [" ".join(map(str, words)) if isinstance(words, list) else str(words)]
