"""What the settings of kohya's sd-scripts mean, with its own defaults."""

from __future__ import annotations

import math
import re
from pathlib import PurePosixPath

from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.text import clean_location
from nbtrain.recipes import common, kohya_data
from nbtrain.recipes.documents import read_text
from nbtrain.recipes.translation import Translation, is_nothing
from nbtrain.settings.preview_prompts import OPTIONS, split_options

_DEFAULT_RATE = 2e-6
_DEFAULT_STEPS = 1600
_PLAIN_KINDS = ("lora", "locon", "lora_flux", "lora_fa", "dylora")
_PRESETS_WITHOUT_CONVOLUTIONS = ("attn-only", "attn-mlp", "full-lin", "unet-transformer-only")
# What would lead an output_name out of its folder, or hide it: a slash, or leading dots as in "../dog".
_UNSAFE_IN_NAME = re.compile(r"[/\\]|^\.+")
# One name=value, as each of those in "weight_decay=0.1,betas=(0.9, 0.99)".
_ARGUMENT = re.compile(r"""(?<!\w)(\w++)=["']?(\([^()]*+\)|[^\s"']*?)(?=,?\w+=|[\s"']|$)""")
# AdamW in any form, such as "pagedadamw8bit".
_ADAMW = re.compile(r"(paged)?adamw(8bit|32bit)?")


def translate(recipe: Translation, script: str, processes: int) -> None:
    """Fill in `recipe` as kohya's `script` would train in this many `processes`. A config has "" as its script."""
    module = recipe.text("network_module")
    is_lora = "network" in script
    if not script:
        is_lora = bool(module or recipe.options.get("network_dim"))

    clues = [script, module]
    if recipe.is_on("sdxl"):
        clues.append("sdxl")
    if recipe.options.get("ae"):
        clues.append("flux")
    family = common.family_named(" ".join(clues))
    is_v2 = recipe.is_on("v2")
    if not family and is_v2:
        family = "sd21"
    elif not family and not script:
        family = common.family_of_model(recipe)
    common.put_model(recipe, family, "lora" if is_lora else "full")
    if recipe.is_on("v_parameterization"):
        recipe.put("prediction_type", "v_prediction", "v_parameterization")
    elif is_v2:
        recipe.put("prediction_type", "epsilon", "v2")
    has_class_images = kohya_data.put_photos(recipe)

    folder = recipe.text("output_dir") or "runs"
    name = _UNSAFE_IN_NAME.sub("-", recipe.text("output_name") or "last")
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
    answers = {}
    if not has_table:
        answers["caption_column"] = "off"
    common.answer_questions(recipe, answers)


def _take_arguments(recipe: Translation, name: str) -> dict[str, str]:
    """Consume network_args or optimizer_args, and return their name=value items as a dict."""
    return dict(_ARGUMENT.findall(recipe.text(name)[:10_000]))


def _pictures_and_captions(recipe: Translation, family: str) -> None:
    spec = FAMILIES[family or "sd15"]
    recipe.put("buckets", recipe.is_on("enable_bucket"), "enable_bucket")
    if recipe.options.get("resolution"):
        common.put_resolution(recipe, 512, family)
    tokens = recipe.number("max_token_length", 75)
    skip = recipe.number("clip_skip", 1)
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
    arguments = _take_arguments(recipe, "network_args")
    is_lycoris = "lycoris" in module
    usual_kind = "lora"
    if not is_lycoris:
        usual_kind = module.rpartition(".")[2] or "lora"
    kind = arguments.pop("algo", usual_kind)
    preset = arguments.pop("preset", "full")
    recipe.add(arguments)
    if kind.lower() not in _PLAIN_KINDS:
        recipe.drop("network_module", f"nbtrain trains no {kind[:40]}, so the job is a plain LoRA")
        recipe.to_check.append(
            f"rank: it is that of the recipe's {kind[:40]}, and a plain LoRA may need another rank and rate."
        )
    rank = recipe.number("network_dim", 4) or 4
    alpha = recipe.number("network_alpha", 1)
    recipe.put("rank", rank, "network_dim")
    recipe.put("alpha", alpha or rank, "network_alpha")
    if preset == "attn-only":
        recipe.put("targets", "attention", "network_args")
    else:
        recipe.put("targets", "kohya")

    # LyCORIS adapts convolutions unless its preset leaves them out. kohya's own LoRA does so only with conv_dim.
    if is_lycoris:
        conv_rank = recipe.number("conv_dim", rank)
        conv_alpha = recipe.number("conv_alpha", alpha)
        if preset in _PRESETS_WITHOUT_CONVOLUTIONS:
            conv_rank = 0
    else:
        conv_rank = recipe.number("conv_dim", 0)
        conv_alpha = recipe.number("conv_alpha", 1)
    if conv_rank and FAMILIES[family or "sd15"].convolution_targets:
        recipe.put("conv_rank", conv_rank, "conv_dim")
        recipe.put("conv_alpha", conv_alpha or conv_rank, "conv_alpha")
    recipe.put_place("init_lora", "network_weights")
    if "init_lora" in recipe.settings and recipe.is_on("dim_from_weights"):
        for setting in ("rank", "alpha", "targets", "conv_rank", "conv_alpha"):
            recipe.settings.pop(setting, None)


def _optimizer(recipe: Translation, is_lora: bool) -> bool:
    """Set the optimizer and its weight decay, and return whether the recipe's rates hold for that optimizer."""
    typed = recipe.text("optimizer_type", "optimizer") or "AdamW"
    arguments = _take_arguments(recipe, "optimizer_args")
    kind = typed.rpartition(".")[2].lower()
    if recipe.is_on("use_lion_optimizer"):
        kind = "lion"
    is_adamw = _ADAMW.fullmatch(kind)
    finds_its_rate = kind.startswith(("prodigy", "dadapt"))
    recipe.add({"weight_decay": arguments.pop("weight_decay", None)})
    decay = recipe.number("weight_decay", 0.01 if is_adamw or kind == "muon" else 0)
    # These take no rate, or one around 1 that would wreck a model under AdamW.
    ignores_rate = kind == "adafactor" and not is_nothing(arguments.get("relative_step", True))
    has_a_rate = not (ignores_rate or (finds_its_rate and not is_lora))
    if not has_a_rate:
        recipe.drop("optimizer_type", f"{typed[:40]} finds its own rate, so AdamW trains at nbtrain's usual one")
    elif kind == "prodigy":
        recipe.put("optimizer", "prodigy", "optimizer_type")
    elif finds_its_rate:
        recipe.put("optimizer", "prodigy", "optimizer_type", how="the nearest")
    elif kind == "muon" and is_lora:
        recipe.put("optimizer", "muon", "optimizer_type")
        if typed != "nbtrain.Muon":
            recipe.to_check.append("learning_rate: Muons differ in the size of their updates. nbtrain's has AdamW's.")
    elif not is_adamw:
        recipe.drop("optimizer_type", f"nbtrain has no {kind[:40]}, so AdamW trains, which may need another rate")
    elif kind != "adamw":
        recipe.planned.append("optimizer_type")
    if has_a_rate and decay in (0, 0.01):
        recipe.put("weight_decay", decay)
    elif has_a_rate:
        recipe.put("weight_decay", decay, "optimizer_args")
    if arguments:
        recipe.drop("optimizer_args", f"the optimizer keeps its usual {', '.join(arguments)[:200]}")
    return has_a_rate


def _rates(recipe: Translation, script: str, family: str, is_lora: bool) -> None:
    """Set the optimizer, the learning rates, and whether the text encoder is trained."""
    has_a_rate = _optimizer(recipe, is_lora)
    rate = recipe.number("learning_rate", _DEFAULT_RATE)
    unet_rate = recipe.number("unet_lr", -1)
    if unet_rate > 0:
        denoiser_option = "unet_lr"
        denoiser_rate = unet_rate
    else:
        denoiser_option = "learning_rate"
        denoiser_rate = rate or _DEFAULT_RATE
    if recipe.is_on("network_train_text_encoder_only") or unet_rate == 0:
        cause = "unet_lr" if unet_rate == 0 else "network_train_text_encoder_only"
        recipe.drop(cause, "nbtrain always trains the denoiser")
        recipe.to_check.append("learning_rate: the recipe leaves the denoiser as it is, and this job trains it.")

    if "text_encoder_lr1" in recipe.said:
        text_option = "text_encoder_lr1"
    elif is_lora:
        text_option = "text_encoder_lr"
    elif family == "sdxl":
        text_option = "learning_rate_te1"
    else:
        text_option = "learning_rate_te"
    text_rate = recipe.number(text_option, rate or denoiser_rate)
    switch, is_switched_on = _text_encoder_switch(recipe, script, family, is_lora)
    trains_text = is_switched_on and text_rate > 0
    if trains_text and not FAMILIES[family or "sd15"].trains_text_encoders:
        recipe.drop("the text encoder's training", f"nbtrain does not train the text encoders of {family}")
        trains_text = False
    recipe.put("train_text_encoder", trains_text, switch, text_option)

    if not has_a_rate:
        return
    recipe.put("learning_rate", denoiser_rate, denoiser_option)
    if not trains_text or text_rate == denoiser_rate:
        return
    if recipe.settings.get("optimizer") == "prodigy":
        recipe.drop(text_option, "prodigy finds one rate for everything")
    elif text_option in recipe.said:
        recipe.put("text_encoder_learning_rate", text_rate, text_option)
    else:
        recipe.put("text_encoder_learning_rate", text_rate, "learning_rate")


def _text_encoder_switch(recipe: Translation, script: str, family: str, is_lora: bool) -> tuple[str, bool]:
    """Return the option that decides whether this script trains the text encoder, and whether it does."""
    if is_lora:
        return "network_train_unet_only", not recipe.is_on("network_train_unet_only")
    if script:
        is_dreambooth = script == "train_db.py"
    else:
        is_dreambooth = family != "sdxl" and recipe.said.isdisjoint({"in_json", "train_text_encoder"})
    if is_dreambooth:
        return "stop_text_encoder_training", recipe.options.get("stop_text_encoder_training") not in (-1, "-1")
    return "train_text_encoder", recipe.is_on("train_text_encoder")


def _previews(recipe: Translation, family: str) -> None:
    """Set the preview prompts from a file, or from the GUI's text, that has a prompt and its options on each line."""
    text = recipe.text("sample_prompts")
    first_line = text.partition("\n")[0][:200]
    if PurePosixPath(clean_location(first_line)).suffix in (".txt", ".toml", ".json"):
        file = recipe.find(text, also_by_name=True)
        if not file or file.suffix != ".txt":
            recipe.drop("sample_prompts", "only a .txt file on this machine is read; see preview_prompts")
            return
        text = read_text(file)
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    if lines:
        recipe.put("preview_prompts", [_with_known_options(line, family) for line in lines], "sample_prompts")


def _with_known_options(line: str, family: str) -> str:
    """Return a sample prompt with those of its options that mean the same here."""
    text, options = split_options(line)
    known = set(OPTIONS)
    if family == "flux1":  # its guidance is distilled
        known.remove("n")
    return " ".join([text, *(f"--{name} {value}" for name, value in options.items() if name in known)])


def _length(recipe: Translation, processes: int, has_class_images: bool) -> None:
    """Set the batch, and everything that is counted in steps.

    kohya's batch includes the class images, while nbtrain's adds one for each photo. So the batch is halved. If it was
    odd, counts of steps are scaled so that the job sees the same number of pictures.
    """
    pictures = max(1, recipe.number("train_batch_size", 1)) * processes
    batch = pictures
    scale: float = 1
    remarks = []
    if processes > 1:
        remarks.append(f"in each of {processes} processes")
    if has_class_images:
        batch = math.ceil(pictures / 2)
        scale = pictures / (2 * batch)
        remarks.append("without the class images")
    recipe.put("batch_size", batch, "train_batch_size", how=", ".join(remarks))
    recipe.put_number("gradient_accumulation", "gradient_accumulation_steps", 1)

    steps = recipe.number("max_train_steps", _DEFAULT_STEPS) or _DEFAULT_STEPS
    epochs = recipe.number("max_train_epochs", 0)
    if epochs:
        recipe.put("epochs", epochs, "max_train_epochs")
        if "max_train_steps" in recipe.said:
            recipe.drop("max_train_steps", "max_train_epochs overrules it, in kohya too")
    else:
        how = ""
        if scale != 1:
            how = f"{steps} of kohya's see as many pictures"
        recipe.put("steps", math.ceil(steps * scale), "max_train_steps", how=how)
    for setting, name in (("checkpoint_every", "save_every_n_steps"), ("preview_every", "sample_every_n_steps")):
        if every := recipe.number(name, 0):
            recipe.put(setting, math.ceil(every * scale), name)

    warmup = recipe.number("lr_warmup_steps", 0)
    common.put_schedule(recipe, "lr_scheduler_num_cycles", "lr_scheduler_power", warmup * scale / processes)
    if 0 < warmup < 1 and "warmup_steps" in recipe.settings:  # it is a share of all steps
        photos = common.photos_in_epoch(recipe) if epochs else 1
        if photos:
            total = recipe.job().in_steps(photos).steps
            recipe.put("warmup_steps", round(warmup * total), "lr_warmup_steps", how=f"{warmup:.0%} of the steps")
        else:
            del recipe.settings["warmup_steps"]
            recipe.to_check.append(f"warmup_steps: set it to {warmup:.0%} of the steps, which depend on the photos.")
