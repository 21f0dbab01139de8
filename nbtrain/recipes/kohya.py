"""What the settings of kohya's sd-scripts mean, with its own defaults."""

from __future__ import annotations

import math
import re
from pathlib import PurePosixPath
from typing import Any

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.text import clean_location
from nbtrain.recipes import common, kohya_data
from nbtrain.recipes.documents import read_text
from nbtrain.recipes.translation import Translation, is_nothing

_RATE, _STEPS = 2e-6, 1600
_PLAIN_KINDS = ("lora", "locon", "lora_flux", "lora_fa", "dylora")


def translate(recipe: Translation, script: str, processes: int) -> None:
    module = recipe.text("network_module")
    is_lora = "network" in script or (not script and bool(module or recipe.options.get("network_dim")))
    marks = {"sdxl": recipe.is_on("sdxl"), "flux": bool(recipe.options.get("ae"))}
    family = common.family_named(" ".join([script, module, *(mark for mark, holds in marks.items() if holds)]))
    is_v2 = recipe.is_on("v2")
    family = family or ("sd21" if is_v2 else "" if script else common.family_of_model(recipe))
    common.put_model(recipe, family, "lora" if is_lora else "full")
    if recipe.is_on("v_parameterization"):
        recipe.put("prediction_type", "v_prediction", "v_parameterization")
    elif is_v2:
        recipe.put("prediction_type", "epsilon", "v2")
    has_class_images = kohya_data.put_photos(recipe)
    folder, name = recipe.text("output_dir") or "runs", re.sub(r"[/\\]|^\.+", "-", recipe.text("output_name") or "last")
    recipe.put("output", f"{recipe.place(folder, 'output')}/{name}", "output_dir", "output_name")
    _pictures_and_captions(recipe, family)
    if is_lora:
        _adapter(recipe, family, module)
    _rates(recipe, script, family, is_lora)
    common.put_clipping_and_seed(recipe)
    if has_class_images:
        recipe.put_number("prior_weight", "prior_loss_weight", 1)
    recipe.take("prior_loss_weight")
    _previews(recipe, family)
    common.put_tracker(recipe, "log_with")
    common.put_hub_repo(recipe, "huggingface_repo_id", bool(recipe.options.get("huggingface_repo_id")))
    _length(recipe, processes, has_class_images)
    has_table = bool(recipe.options.get("in_json") or recipe.options.get("metadata_file"))
    recipe.sort_the_rest()
    common.answer_questions(recipe, {} if has_table else {"caption_column": "off"})


def arguments_of(value: Any) -> dict[str, str]:
    """From network_args or optimizer_args, which hold name=value."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value or "")
    return dict(re.findall(r"""(?<!\w)(\w++)=["']?(\([^()]*+\)|[^\s"']*?)(?=,?\w+=|[\s"']|$)""", text[:10_000]))


def _pictures_and_captions(recipe: Translation, family: str) -> None:
    spec = FAMILIES[family or "sd15"]
    recipe.put("buckets", recipe.is_on("enable_bucket"), "enable_bucket")
    if recipe.options.get("resolution"):
        common.put_resolution(recipe, 512, family)
    tokens, skip = recipe.number("max_token_length", 75), recipe.number("clip_skip", 1)
    if spec.reads_in_chunks:
        recipe.put("caption_tokens", tokens or 75, "max_token_length")
    if skip > 1 and len(spec.text_encoders) == 1:
        recipe.put("clip_skip", skip, "clip_skip")
    elif skip > 1:
        recipe.drop("clip_skip", f"kohya ignores it for {spec.name}")
    if recipe.is_on("enable_wildcard"):
        recipe.put("caption_lines", "separate", "enable_wildcard")
    if recipe.is_on("alpha_mask"):
        recipe.put("masks", "alpha", "alpha_mask")
    elif recipe.is_on("masked_loss"):
        recipe.put_place("masks", "conditioning_data_dir")


def _adapter(recipe: Translation, family: str, module: str) -> None:
    arguments, is_lycoris = arguments_of(recipe.take("network_args")), "lycoris" in module
    kind, preset = (
        arguments.pop("algo", "lora" if is_lycoris else module.rpartition(".")[2] or "lora"),
        arguments.pop("preset", "full"),
    )
    recipe.add(arguments)
    if kind.lower() not in _PLAIN_KINDS:
        recipe.drop("network_module", f"nbtrain trains no {kind[:40]}, so the job is a plain LoRA")
        recipe.to_check.append(
            f"rank: it is that of the recipe's {kind[:40]}, and a plain LoRA may need another rank and rate."
        )
    rank, alpha = recipe.number("network_dim", 4) or 4, recipe.number("network_alpha", 1)
    recipe.put("rank", rank, "network_dim")
    recipe.put("alpha", alpha or rank, "network_alpha")
    if preset == "attn-only":
        recipe.put("targets", "attention", "network_args")
    else:
        recipe.put("targets", "kohya")
    adapts_convolutions = is_lycoris and preset not in ("attn-only", "attn-mlp", "full-lin", "unet-transformer-only")
    conv_rank = recipe.number("conv_dim", rank if adapts_convolutions else 0)
    conv_alpha = recipe.number("conv_alpha", alpha if is_lycoris else 1)
    if conv_rank and FAMILIES[family or "sd15"].convolution_targets and (adapts_convolutions or not is_lycoris):
        recipe.put("conv_rank", conv_rank, "conv_dim")
        recipe.put("conv_alpha", conv_alpha or conv_rank, "conv_alpha")
    recipe.put_place("init_lora", "network_weights")
    if "init_lora" in recipe.settings and recipe.is_on("dim_from_weights"):
        for setting in ("rank", "alpha", "targets", "conv_rank", "conv_alpha"):
            recipe.settings.pop(setting, None)


def _optimizer(recipe: Translation, is_lora: bool) -> bool:
    """Returns whether the recipe's rates hold for the optimizer that nbtrain will use."""
    typed, arguments = (
        recipe.text("optimizer_type", "optimizer") or "AdamW",
        arguments_of(recipe.take("optimizer_args")),
    )
    kind = "lion" if recipe.is_on("use_lion_optimizer") else typed.rpartition(".")[2].lower()
    is_adamw, finds_its_rate = re.fullmatch(r"(paged)?adamw(8bit|32bit)?", kind), kind.startswith(("prodigy", "dadapt"))
    recipe.add({"weight_decay": arguments.pop("weight_decay", None)})
    decay = recipe.number("weight_decay", 0.01 if is_adamw or kind == "muon" else 0)
    # These take no rate, or one around 1 that would wreck a model under AdamW.
    ignores_rate = kind == "adafactor" and not is_nothing(arguments.get("relative_step", True))
    has_a_rate = not (ignores_rate or (finds_its_rate and not is_lora))
    if not has_a_rate:
        recipe.drop("optimizer_type", f"{typed[:40]} finds its own rate, so AdamW trains at nbtrain's usual one")
    elif finds_its_rate:
        recipe.put("optimizer", "prodigy", "optimizer_type", how="" if kind == "prodigy" else "the nearest")
    elif kind == "muon" and is_lora:
        recipe.put("optimizer", "muon", "optimizer_type")
        if typed != "nbtrain.Muon":
            recipe.to_check.append("learning_rate: Muons differ in the size of their updates. nbtrain's has AdamW's.")
    elif not is_adamw:
        recipe.drop("optimizer_type", f"nbtrain has no {kind[:40]}, so AdamW trains, which may need another rate")
    elif kind != "adamw":
        recipe.planned.append("optimizer_type")
    if has_a_rate:
        recipe.put("weight_decay", decay, "" if decay in (0, 0.01) else "optimizer_args")
    if arguments:
        recipe.drop("optimizer_args", f"the optimizer keeps its usual {', '.join(arguments)[:200]}")
    return has_a_rate


def _rates(recipe: Translation, script: str, family: str, is_lora: bool) -> None:
    has_a_rate = _optimizer(recipe, is_lora)
    rate = recipe.number("learning_rate", _RATE)
    own_rate = recipe.number("unet_lr", -1)
    denoiser_rate = own_rate if own_rate > 0 else rate or _RATE
    if recipe.is_on("network_train_text_encoder_only") or not own_rate:
        recipe.drop("network_train_text_encoder_only" if own_rate else "unet_lr", "nbtrain always trains the denoiser")
        recipe.to_check.append("learning_rate: the recipe leaves the denoiser as it is, and this job trains it.")
    text_name = "text_encoder_lr" if is_lora else "learning_rate_te1" if family == "sdxl" else "learning_rate_te"
    text_name = "text_encoder_lr1" if "text_encoder_lr1" in recipe.said else text_name
    text_rate = recipe.number(text_name, rate or denoiser_rate)
    if is_lora:
        trains, switch = not recipe.is_on("network_train_unet_only"), "network_train_unet_only"
    elif script == "train_db.py" or not (script or family == "sdxl" or recipe.said & {"in_json", "train_text_encoder"}):
        trains, switch = (
            recipe.options.get("stop_text_encoder_training") not in (-1, "-1"),
            "stop_text_encoder_training",
        )
    else:
        trains, switch = recipe.is_on("train_text_encoder"), "train_text_encoder"
    trains = trains and text_rate > 0
    if trains and not FAMILIES[family or "sd15"].trains_text_encoders:
        recipe.drop("the text encoder's training", f"nbtrain does not train the text encoders of {family}")
        trains = False
    recipe.put("train_text_encoder", trains, switch, text_name)
    if has_a_rate:
        recipe.put("learning_rate", denoiser_rate, "unet_lr" if own_rate > 0 else "learning_rate")
    if has_a_rate and trains and text_rate != denoiser_rate:
        if recipe.settings.get("optimizer") == "prodigy":
            recipe.drop(text_name, "prodigy finds one rate for everything")
        else:
            recipe.put(
                "text_encoder_learning_rate", text_rate, text_name if text_name in recipe.said else "learning_rate"
            )


def _previews(recipe: Translation, family: str) -> None:
    """A file, or in the GUI the text itself, with a prompt and its options on each line."""
    text = recipe.text("sample_prompts")
    if PurePosixPath(clean_location(text.partition("\n")[0][:200])).suffix in (".txt", ".toml", ".json"):
        file = recipe.find(text, also_by_name=True)
        if not file or file.suffix != ".txt":
            recipe.drop("sample_prompts", "only a .txt file on this machine is read; see preview_prompts")
            return
        text = read_text(file)
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    if lines:
        recipe.put("preview_prompts", [line.partition(" --")[0] for line in lines], "sample_prompts")
        negative = re.search(r" --n (.+?)(?= --|$)", lines[0])
        if negative and family != "flux1":
            recipe.put("preview_negative_prompt", negative[1], "sample_prompts")


def _length(recipe: Translation, processes: int, has_class_images: bool) -> None:
    """kohya's batch holds the class images too, and nbtrain's brings one for each of its photos."""
    pictures = max(1, recipe.number("train_batch_size", 1)) * processes
    batch = math.ceil(pictures / 2) if has_class_images else pictures
    scale = pictures / (2 * batch) if has_class_images else 1
    how = [f"in each of {processes} processes"] if processes > 1 else []
    how += ["without the class images"] if has_class_images else []
    recipe.put("batch_size", batch, "train_batch_size", how=", ".join(how))
    recipe.put_number("gradient_accumulation", "gradient_accumulation_steps", 1)
    steps, epochs = recipe.number("max_train_steps", _STEPS) or _STEPS, recipe.number("max_train_epochs", 0)
    if epochs:
        recipe.put("epochs", epochs, "max_train_epochs")
        if "max_train_steps" in recipe.said:
            recipe.drop("max_train_steps", "max_train_epochs overrules it, in kohya too")
    else:
        how_long = f"{steps} of kohya's see as many pictures" if scale != 1 else ""
        recipe.put("steps", math.ceil(steps * scale), "max_train_steps", how=how_long)
    for setting, name in (("checkpoint_every", "save_every_n_steps"), ("preview_every", "sample_every_n_steps")):
        if every := recipe.number(name, 0):
            recipe.put(setting, math.ceil(every * scale), name)
    warmup = recipe.number("lr_warmup_steps", 0)
    common.put_schedule(recipe, "lr_scheduler_num_cycles", "lr_scheduler_power", warmup * scale / processes)
    if 0 < warmup < 1 and "warmup_steps" in recipe.settings:
        photos = common.photos_in_epoch(recipe) if epochs else 1
        if photos:
            recipe.put(
                "warmup_steps",
                round(warmup * recipe.job().in_steps(photos).steps),
                "lr_warmup_steps",
                how=f"{warmup:.0%} of the steps",
            )
        else:
            del recipe.settings["warmup_steps"]
            recipe.to_check.append(f"warmup_steps: set it to {warmup:.0%} of the steps, which depend on the photos.")
