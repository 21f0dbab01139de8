"""What a command for one of diffusers' example scripts means, with that script's own defaults."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from nbtrain.core.errors import UserError
from nbtrain.loras.shapes import targeted
from nbtrain.models.base import Base
from nbtrain.recipes import adapters, base_models, common, names, refusals, subsets
from nbtrain.recipes.base_models import Model
from nbtrain.recipes.documents import read_json_file
from nbtrain.recipes.subsets import Subset
from nbtrain.recipes.trainers import diffusers_pairs
from nbtrain.recipes.translation import DEFAULT, Translation
from nbtrain.settings.other_names import OTHER_NAMES

NAMES = OTHER_NAMES | names.table(
    renamed={},
    planned="remote_text_encoder fsdp_text_encoder",
    dropped={
        names.OWN_LAYOUT: "save_as_full_pipeline no_safe_serialization",
        names.OWN_SAVING: "save_steps",
        "an embedding trains for the whole run": "train_text_encoder_ti_frac=1",
        "it has no effect without train_text_encoder_ti": """token_abstraction num_new_tokens_per_abstraction
            initializer_concept enable_t5_ti""",
    },
)
# Such as "train_dreambooth_lora_sdxl_advanced.py", whose model is "sdxl".
SCRIPT = re.compile(
    r"(?P<task>train_dreambooth|train_text_to_image|train_instruct_pix2pix|textual_inversion)(?P<lora>_lora)?"
    r"(?:_(?P<model>\w+?))??(?P<variant>_advanced|_img2img|_flax)?\.py"
)
# By the word in a script's name.
_FAMILIES = {
    "sd15": "sd15",
    "sdxl": "sdxl",
    "flux": "flux1",
    "flux2_klein": "flux2-klein",
    "flux3_klein": "flux3-klein",
    "z_image": "z-image",
    "krea2": "krea2",
    "qwenimage21": "qwen-image-2.1",
}
# The default rank and alpha of the transformers' scripts, where those are not 4.
_RANKS = {"krea2": 32, "qwen-image-2.1": 16}
_TARGETS = {"krea2": "all", "flux3-klein": "attention_ff"}
_FLUX_LAYERS = "to_k,to_q,to_v,to_out.0,add_k_proj,add_q_proj,add_v_proj,to_add_out,net.0.proj,net.2"


@dataclass(frozen=True)
class Script:
    """The traits of an example script that decide its defaults. `family` is "sd15" for SD2.x too."""

    family: str
    method: str
    is_dreambooth: bool
    is_advanced: bool = False

    @property
    def is_lora(self) -> bool:
        """Return whether it trains a LoRA."""
        return self.method == "lora"

    @property
    def is_newer_dreambooth(self) -> bool:
        """Return whether this is a DreamBooth script from SDXL's on. Those share their optimizer's defaults."""
        return self.is_dreambooth and (self.family != "sd15" or self.is_advanced)

    @property
    def learning_rate(self) -> float:
        """Return the script's default learning rate."""
        if self.family == "krea2":
            return 3e-4
        if not self.is_dreambooth or self.is_newer_dreambooth:
            return 1e-4
        if self.is_lora:
            return 5e-4
        return 5e-6


def translate(recipe: Translation, name: str) -> None:
    """Fill in `recipe` as the script called `name` would train. Flags without a script have "" as its name."""
    recipe.names = NAMES
    script = _script(recipe, name) if name else _script_of_flags(recipe)
    model = base_models.put_model(recipe, script.family, script.method, "pretrained_model_name_or_path")
    if recipe.is_on("do_edm_style_training"):
        raise refusals.other_method("in the style of EDM", "For a plain SDXL, take do_edm_style_training out.")
    base_models.put_parts(recipe, model, ("pretrained_vae_model_name_or_path", "pretrained_vae_name_or_path", "vae"))
    base_models.put_training_adapter(recipe, model)
    has_prior = recipe.is_on("with_prior_preservation")
    photos = _photos(recipe, script, _embedding(recipe, script, model), has_prior)
    _prior(recipe, has_prior)
    is_pix2pix = diffusers_pairs.put_pairs(recipe, name)
    recipe.put_place("output", "output_dir")
    if "output" not in recipe.settings:
        recipe.put("output", "runs/imported", how="a stand-in")

    bucket_flags = ("aspect_ratio_buckets", "use_aspect_ratio_buckets")
    recipe.put("buckets", recipe.is_on(*bucket_flags), *bucket_flags)
    if script.family == "sdxl" and script.method != "embedding":
        resolution = 1024
    elif is_pix2pix:
        resolution = 256
    else:
        resolution = 512
    common.put_resolution(recipe, model, resolution)
    if script.is_lora:
        _adapter(recipe, model)
    _text(recipe, model)

    batch = recipe.number("train_batch_size", 4 if script.is_dreambooth else 16)
    processes = common.processes(recipe)
    if processes > 1:
        recipe.put("batch_size", batch * processes, "train_batch_size", how=f"in each of {processes} processes")
    else:
        recipe.put("batch_size", batch, "train_batch_size")
    recipe.put_number("gradient_accumulation", "gradient_accumulation_steps", 1)
    _optimizer(recipe, script)
    common.put_schedule(recipe, "lr_num_cycles", "lr_power", recipe.number("lr_warmup_steps", 500))
    common.put_clipping(recipe)
    common.put_seed(recipe)
    if recipe.is_on("offset_noise"):
        recipe.put("noise_offset", 0.1, "offset_noise")
    if recipe.is_on("bnb_quantization_config_path"):
        recipe.put("quantize", "nf4", "bnb_quantization_config_path")

    _previews(recipe)
    common.put_tracker(recipe, "report_to")
    common.put_hub_repo(recipe, "hub_model_id", recipe.is_on("push_to_hub"))
    # The length depends on the finished job, so its options are consumed here and applied last.
    steps = recipe.number("max_train_steps", 5000 if script.method == "embedding" else 0)
    epochs = recipe.number("num_train_epochs", 1 if script.is_dreambooth else 100)
    recipe.sort_the_rest()
    _read_photos(recipe, script, photos)
    _length(recipe, steps, epochs)


def _script(recipe: Translation, name: str) -> Script:
    """Return what the script of this name trains. Raises `UserError` for a model or a task that nbtrain lacks."""
    parts = SCRIPT.fullmatch(name)
    if not parts:
        raise refusals.other_script(name)
    family = _FAMILIES.get(parts["model"] or "sd15")
    if not family:
        raise refusals.other_model(parts["model"])
    if family == "flux2-klein":
        family = base_models.klein_of(str(recipe.options.get("pretrained_model_name_or_path", "")))
    if parts["task"] == "train_instruct_pix2pix" and family != "sd15":
        raise refusals.other_method(f"InstructPix2Pix on {family}", "For edits, use a recipe for SD1.x or klein.")

    if parts["task"] == "textual_inversion":
        method = "embedding"
    elif parts["lora"]:
        method = "lora"
    else:
        method = "full"
    return Script(family, method, parts["task"] == "train_dreambooth", parts["variant"] == "_advanced")


def _script_of_flags(recipe: Translation) -> Script:
    """Return the script that flags without one are for. Raises `UserError` unless their model is Stable Diffusion."""
    name = base_models.name_of(str(recipe.options.get("pretrained_model_name_or_path", "")))
    is_stable_diffusion = name.startswith(("stable-diffusion-v1", "stable-diffusion-2", "sd15", "sd21", "practice"))
    if name.startswith(("stable-diffusion-xl", "sdxl")):
        family = "sdxl"
    elif is_stable_diffusion or not name:
        family = "sd15"
    else:
        raise refusals.incomplete("which script it is for")
    if "placeholder_token" in recipe.said:
        method = "embedding"
    elif "rank" in recipe.said:
        method = "lora"
    else:
        method = "full"
    recipe.to_check.append("method: the recipe names no script, so it is taken from the flags.")
    return Script(family, method, is_dreambooth="instance_prompt" in recipe.said)


def _embedding(recipe: Translation, script: Script, model: Model) -> str:
    """Set the embedding, alone or beside a LoRA. Return the caption that the script gives every photo, or ""."""
    if script.method == "embedding":
        word = adapters.put_embedding(recipe, model, ("placeholder_token", "num_vectors", "initializer_token"), ("", 1))
        return adapters.template(recipe, word, recipe.text("learnable_property") == "style", "learnable_property")
    if recipe.is_on("train_text_encoder_ti"):
        options = ("token_abstraction", "num_new_tokens_per_abstraction", "initializer_concept")
        adapters.put_embedding(recipe, model, options, ("TOK", 2))
        common.drop_all(recipe, "text_encoder_lr", "the embedding has no rate of its own")
    return ""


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


def _photos(recipe: Translation, script: Script, template: str, has_prior: bool) -> list[Subset]:
    """Set the photos and their prompt. Return the folders that the script reads without captions or subfolders."""
    photos = []
    if concepts := recipe.text("concepts_list"):
        photos = _concepts(recipe, concepts, has_prior)
    else:
        data_set = recipe.text("dataset_name")
        is_shaped_like_hub_id = data_set.count("/") == 1 and data_set[0] not in "./~"
        if is_shaped_like_hub_id and not recipe.find(data_set):
            recipe.put("images", data_set, "dataset_name")
        else:
            if data_set:
                recipe.add({"dataset_name": data_set})  # put it back, to be read as a path
            recipe.put_place("images", "dataset_name", "instance_data_dir", "train_data_dir")
    subsets.put_stand_in_photos(recipe)
    subsets.put_kohya_folders(recipe, False)
    if prompt := recipe.text("instance_prompt") or template:
        recipe.put("prompt", prompt, "instance_prompt", "placeholder_token")
        if (script.is_dreambooth or template) and "dataset_name" not in recipe.said and "images" in recipe.settings:
            photos = [Subset(recipe.settings["images"], prompt)]
    return photos


def _prior(recipe: Translation, has_prior: bool) -> None:
    if not has_prior:
        for name in ("class_prompt", "class_data_dir", "num_class_images", "prior_loss_weight"):
            if recipe.take(name):
                recipe.drop(name, "the script ignores it without --with_prior_preservation")
        return
    if class_prompt := recipe.text("class_prompt"):
        recipe.put("class_prompt", class_prompt, "class_prompt", "with_prior_preservation")
        subsets.put_class_folder(recipe, recipe.text("class_data_dir"), "class_data_dir")
    elif not any(concept.get("class_prompt") for concept in recipe.settings.get("concepts", [])):
        recipe.to_check.append("class_prompt: the recipe asks for prior preservation, which needs one. Set it.")
    recipe.put_number("num_class_images", "num_class_images", 100)
    common.put_prior(recipe, "prior_loss_weight")


def _read_photos(recipe: Translation, script: Script, photos: list[Subset]) -> None:
    """Settle how the photos are read. Without --caption_column, only text to image reads a column, which is "text"."""
    if "sources" in recipe.settings:
        subsets.read_as_the_trainer(recipe, [], {})
    elif photos:
        subsets.read_as_the_trainer(recipe, photos)
    else:
        column = "off" if script.is_dreambooth else "text"
        if "dataset_name" in recipe.said and "caption_column" not in recipe.settings:
            recipe.put("caption_column", column)
        subsets.read_as_the_trainer(recipe, [], {"caption_column": column})


def _concepts(recipe: Translation, typed: str, has_prior: bool) -> list[Subset]:
    """Read the JSON list of concepts of ShivamShrirao's fork, which most Colab tutorials used."""
    file = recipe.find(typed, also_by_name=True)
    if not file:
        recipe.to_check.append(f"images: {typed}, which lists the photos and prompts, is not here. Set them.")
        return []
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
            if folder and subsets.entries_in(folder):
                concept["class_images"] = str(folder)
        concepts.append(concept)
    subsets.put_concepts(recipe, concepts, "concepts_list")
    return [Subset(concept["images"], str(concept.get("prompt", ""))) for concept in concepts]


def _adapter(recipe: Translation, model: Model) -> None:
    usual_rank = _RANKS.get(model.family, 4)
    recipe.put_number("rank", "rank", usual_rank)
    recipe.put_number("alpha", "lora_alpha", usual_rank if model.is_flow else recipe.settings["rank"])
    listed = recipe.text("lora_layers")
    if not listed and model.family == "flux1":
        listed = _FLUX_LAYERS
    if not (listed and model.is_flow):
        recipe.put("targets", _TARGETS.get(model.family, "attention"))
        return

    # The script lists the ends of layers' paths. Take the smallest choice of `targets` that misses the fewest.
    base = Base(model.spec.name, model.spec.configs)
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


def _text(recipe: Translation, model: Model) -> None:
    adapters.put_text_encoder(recipe, model, recipe.is_on("train_text_encoder"), "train_text_encoder")
    if model.spec.reads_in_chunks:
        recipe.put("caption_tokens", 75)
        if skip := recipe.number("clip_skip", 0):
            # diffusers counts the layers that are skipped, and SDXL always skips one more.
            usual_layer = 2 if model.family == "sdxl" else 1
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
        pictures = max(job.num_class_images, subsets.photos_in_epoch(recipe) or 0)
        each = math.ceil(math.ceil(pictures / job.batch_size) / job.gradient_accumulation)
        how = f"{epochs:g} x {each}, since the script's epoch is as long as its {pictures} class images or photos"
        recipe.put("steps", math.ceil(epochs * each), "num_train_epochs", how=how)
    else:
        recipe.put("epochs", epochs, "num_train_epochs")
