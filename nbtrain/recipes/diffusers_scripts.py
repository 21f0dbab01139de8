"""What a command for one of diffusers' example scripts means, with that script's own defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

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
    """The traits of an example script that decide its defaults. `family` is "" for SD1.x and 2.x."""

    family: str
    is_dreambooth: bool
    is_lora: bool
    is_advanced: bool

    @property
    def is_newer_dreambooth(self) -> bool:
        """Return whether this is a DreamBooth script from SDXL's on. Those share their optimizer's defaults."""
        return self.is_dreambooth and bool(self.family or self.is_advanced)

    @property
    def learning_rate(self) -> float:
        """Return the script's default learning rate."""
        if not self.is_dreambooth or self.is_newer_dreambooth:
            return 1e-4
        if self.is_lora:
            return 5e-4
        return 5e-6


def translate(recipe: Translation, name: str, processes: int) -> None:
    """Fill in `recipe` as the script called `name` would train, when launched in this many `processes`."""
    script = Script(
        family=common.family_named(name),
        is_dreambooth="dreambooth" in name or ("text_to_image" not in name and "instance_prompt" in recipe.said),
        is_lora="lora" in name or "rank" in recipe.said,
        is_advanced="advanced" in name,
    )
    common.put_model(recipe, script.family, "lora" if script.is_lora else "full")
    has_prior = recipe.is_on("with_prior_preservation")
    _photos(recipe, script, has_prior)
    _prior(recipe, has_prior)
    is_pix2pix = diffusers_pairs.put_pairs(recipe, name)
    recipe.put_place("output", "output_dir")
    if "output" not in recipe.settings:
        recipe.put("output", "runs/imported", how="a stand-in")

    bucket_flags = ("aspect_ratio_buckets", "use_aspect_ratio_buckets")
    recipe.put("buckets", recipe.is_on(*bucket_flags), *bucket_flags)
    if script.family == "sdxl":
        resolution = 1024
    elif is_pix2pix:
        resolution = 256
    else:
        resolution = 512
    common.put_resolution(recipe, resolution, script.family)
    if script.is_lora:
        _adapter(recipe, script)
    _text(recipe, script)

    batch = recipe.number("train_batch_size", 4 if script.is_dreambooth else 16)
    if processes > 1:
        recipe.put("batch_size", batch * processes, "train_batch_size", how=f"in each of {processes} processes")
    else:
        recipe.put("batch_size", batch, "train_batch_size")
    recipe.put_number("gradient_accumulation", "gradient_accumulation_steps", 1)
    _optimizer(recipe, script)
    common.put_schedule(recipe, "lr_num_cycles", "lr_power", recipe.number("lr_warmup_steps", 500))
    common.put_clipping_and_seed(recipe)
    if recipe.is_on("offset_noise"):
        recipe.put("noise_offset", 0.1, "offset_noise")
    if recipe.is_on("bnb_quantization_config_path"):
        recipe.put("quantize", "nf4", "bnb_quantization_config_path")

    _previews(recipe)
    common.put_tracker(recipe, "report_to")
    common.put_hub_repo(recipe, "hub_model_id", recipe.is_on("push_to_hub"))
    # The length depends on the finished job, so its options are consumed here and applied last.
    steps = recipe.number("max_train_steps", 0)
    epochs = recipe.number("num_train_epochs", 1 if script.is_dreambooth else 100)
    recipe.sort_the_rest()
    _answer_questions(recipe, script)
    _length(recipe, steps, epochs)


def _previews(recipe: Translation) -> None:
    names = ("validation_prompt", "validation_prompts", "save_sample_prompt")
    prompts = recipe.take(*names)
    if not prompts:
        return
    if "validation_prompts" in recipe.said:
        recipe.put("preview_prompts", prompts, *names)
    elif isinstance(prompts, list):  # the words of one prompt that had no quotes
        recipe.put("preview_prompts", [" ".join(map(str, prompts))], *names)
    else:
        recipe.put("preview_prompts", [str(prompts)], *names)


def _photos(recipe: Translation, script: Script, has_prior: bool) -> None:
    if concepts := recipe.text("concepts_list"):
        _concepts(recipe, concepts, has_prior)
    else:
        data_set = recipe.text("dataset_name")
        is_shaped_like_hub_id = data_set.count("/") == 1 and data_set[0] not in "./~"
        if is_shaped_like_hub_id and not recipe.find(data_set):
            recipe.put("images", data_set, "dataset_name")
        else:
            if data_set:
                recipe.add({"dataset_name": data_set})  # put it back, to be read as a path
            recipe.put_place("images", "dataset_name", "instance_data_dir", "train_data_dir")
    common.put_stand_in_photos(recipe)
    common.put_kohya_folders(recipe, False)
    if prompt := recipe.text("instance_prompt"):
        recipe.put("prompt", prompt, "instance_prompt")
        if script.is_dreambooth and "dataset_name" not in recipe.said and "images" in recipe.settings:
            _override_captions(recipe, prompt)


def _prior(recipe: Translation, has_prior: bool) -> None:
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


def _override_captions(recipe: Translation, prompt: str) -> None:
    """Give the prompt to the photos that have captions too, since the script reads no caption files."""
    entries = common.entries_in(Path(recipe.settings["images"]))
    captioned = [entry.file for entry in entries if entry.captions]
    if captioned:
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
    """Read the JSON list of concepts of ShivamShrirao's fork, which most Colab tutorials used."""
    file = recipe.find(typed, also_by_name=True)
    if not file:
        recipe.to_check.append(f"images: {typed}, which lists the photos and prompts, is not here. Set them.")
        return
    listed = read_json_file(file)
    is_valid = isinstance(listed, list) and all(
        isinstance(one, dict) and one.get("instance_data_dir") for one in listed
    )
    if not is_valid:
        raise UserError(f"{file} is not a list of concepts. Write a JSON list of objects that have instance_data_dir.")
    concepts = []
    for one in listed:
        concept = {"images": recipe.place(str(one["instance_data_dir"]), "images")}
        if one.get("instance_prompt"):
            concept["prompt"] = one["instance_prompt"]
        if has_prior and one.get("class_prompt"):
            concept["class_prompt"] = one["class_prompt"]
            folder = recipe.find(str(one.get("class_data_dir") or ""))
            if folder and common.entries_in(folder):
                concept["class_images"] = str(folder)
        concepts.append(concept)
    common.put_concepts(recipe, concepts, "concepts_list")


def _adapter(recipe: Translation, script: Script) -> None:
    recipe.put_number("rank", "rank", 4)
    is_flux = script.family.startswith("flux")
    recipe.put_number("alpha", "lora_alpha", 4 if is_flux else recipe.settings["rank"])
    listed = recipe.text("lora_layers")
    if not listed and script.family == "flux1":
        listed = _FLUX_LAYERS
    if not (listed and is_flux):
        recipe.put("targets", "attention")
        return

    # The script lists the ends of layers' paths. Take the smallest choice of `targets` that misses the fewest.
    base = Base(script.family, FAMILIES[script.family].configs)
    layers = {name: shape for name, shape in base.layers.items() if name.startswith(f"{base.spec.denoiser}.")}
    endings = tuple(f".{ending.strip()}" for ending in listed.split(","))
    wanted = {name for name in layers if name.endswith(endings)}
    choices = {choice: set(targeted(base, layers, choice, False)) for choice in base.spec.targets}
    nearest = min(choices, key=lambda choice: (len(wanted - choices[choice]), len(choices[choice])))
    how = ""
    if choices[nearest] != wanted:
        how = f"which are {len(wanted)} of these {len(choices[nearest])} layers"
    if "lora_layers" not in recipe.said:
        how = f"{DEFAULT}, {how}"
    recipe.put("targets", nearest, "lora_layers", how=how)


def _text(recipe: Translation, script: Script) -> None:
    spec = FAMILIES[script.family or "sd15"]
    trains = recipe.is_on("train_text_encoder")
    if trains and not spec.trains_text_encoders:
        recipe.drop("train_text_encoder", f"nbtrain does not train the text encoders of {spec.name}")
    recipe.put("train_text_encoder", trains and spec.trains_text_encoders, "train_text_encoder")
    if spec.reads_in_chunks:
        recipe.put("caption_tokens", 75)
        if skip := recipe.number("clip_skip", 0):
            # diffusers counts the layers that are skipped, and SDXL always skips one more.
            usual_layer = 2 if script.family == "sdxl" else 1
            recipe.put("clip_skip", skip + usual_layer, "clip_skip", how="counted as in A1111")


def _optimizer(recipe: Translation, script: Script) -> None:
    is_prodigy = recipe.text("optimizer").lower() == "prodigy"
    rate = recipe.number("learning_rate", script.learning_rate)
    factor = 1
    if recipe.is_on("scale_lr"):
        factor = recipe.settings["batch_size"] * recipe.settings["gradient_accumulation"]
    if is_prodigy and not script.is_lora:
        recipe.drop("optimizer", "prodigy is for LoRAs only, so AdamW trains at its usual rate")
    else:
        how = ""
        if factor != 1:
            how = f"times {factor} for scale_lr"
        recipe.put("learning_rate", float(f"{rate * factor:.12g}"), "learning_rate", how=how)

    if script.is_newer_dreambooth:
        usual_text_rate = 5e-6
        usual_decay = 1e-4
    else:
        usual_text_rate = 0  # the text encoder has no rate of its own
        usual_decay = 1e-2
    if is_prodigy and script.is_lora:
        recipe.put("optimizer", "prodigy", "optimizer")
    elif recipe.settings["train_text_encoder"] and not is_prodigy:
        name = "text_encoder_lr"
        if "learning_rate_text" in recipe.said:
            name = "learning_rate_text"
        if text_rate := recipe.number(name, usual_text_rate):
            recipe.put("text_encoder_learning_rate", text_rate, name)
    recipe.put_number("weight_decay", "adam_weight_decay", usual_decay)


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
