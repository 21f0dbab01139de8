"""What the settings of kohya's sd-scripts mean, with its own defaults. musubi-tuner shares most of them."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.models.describe import describe
from nbtrain.recipes import adapters, base_models, common, documents, names, optimizers, refusals, subsets
from nbtrain.recipes.base_models import Model
from nbtrain.recipes.previews import Sample, put_previews
from nbtrain.recipes.trainers import kohya_data
from nbtrain.recipes.translation import Translation, as_tables, is_nothing
from nbtrain.settings.job import ModelJob
from nbtrain.settings.other_names import OTHER_NAMES

NAMES = OTHER_NAMES | names.table(
    renamed={},
    planned="""attn_mode split_attn vae_chunk_size vae_disable_cache unsloth_offload_checkpointing fp8_scaled
        bypass_mode""",
    dropped={
        "the base model brings its own parts and text length": """llm_adapter_path t5_tokenizer_path
            qwen3_max_token_length=512 t5_max_token_length=512""",
        names.PLAIN_ADAPTER: "dropout use_tucker use_cp use_scalar decompose_both rank_dropout_scale train_norm",
        "an embedding starts from embedding_start": "weights",
        "compile = true turns torch.compile on": "compile",
    },
)
# Such as "sdxl_train_network.py", whose model is "sdxl".
SCRIPT = re.compile(
    r"(?:(?P<model>\w+?)_)?(?P<task>train_network|train_db|train_textual_inversion|fine_tune|(?<=_)train)"
    r"(?P<xl>_xl)?(?:_fixed|_wrapper)?\.py"
)
MARKS = {
    "network_module",
    "network_dim",
    "network_alpha",
    "unet_lr",
    "dataset_config",
    "datasets",
    "optimizer_type",
    "max_train_epochs",
    "save_model_as",
    "save_every_n_epochs",
    "output_name",
    "enable_bucket",
    "reg_data_dir",
    "in_json",
    "token_string",
    "clip_skip",
    "caption_extension",
}
"""Options that show a config to be kohya's, and no other trainer's."""

_DEFAULT_RATE = 2e-6
_DEFAULT_STEPS = 1600
# By the word in a script's or a network module's name.
_FAMILIES = {"sdxl": "sdxl", "flux": "flux1", "flux1": "flux1", "anima": "anima"}
# Options that only one model's scripts have, each with that model's word.
_MODEL_OPTIONS = {"clip_g": "sd3", "gemma2": "lumina", "byt5": "hunyuan_image", "qwen3": "anima", "clip_l": "flux"}
_METHODS = {"train_network": "lora", "train_textual_inversion": "embedding"}
_OTHER_TASKS = {
    "train_inpainting": "an inpainting model",
    "controlnet_model_name_or_path": "a ControlNet",
    "cond_emb_dim": "a ControlNet-LLLite",
    "prompts_file": "a LECO",
}
_SDXL_MARKS = ("xl", "pony", "illustrious", "noob")
_IGNORED_FOR_FLOW = "min_snr_gamma noise_offset v2 v_parameterization zero_terminal_snr"
_PRESETS_WITHOUT_CONVOLUTIONS = ("attn-only", "attn-mlp", "full-lin", "unet-transformer-only")
# A network module such as "networks.lora_flux", with its kind and its model.
_MODULE = re.compile(r"(?:\w+\.)*networks\.(?P<kind>lora_fa|[a-z\d]+)(?:_(?P<model>\w+))?")
# One name=value, as each of those in "weight_decay=0.1,betas=(0.9, 0.99)".
_ARGUMENT = re.compile(r"""(?<!\w)(\w++)=["']?(\([^()]*+\)|[^\s"']*?)(?=,?\w+=|[\s"']|$)""")
# The options of a sample prompt, as flags and as the keys of a TOML or JSON file.
_SAMPLE_OPTIONS = {f"--{letter}": letter for letter in "nwhsd"} | {
    "negative_prompt": "n",
    "width": "w",
    "height": "h",
    "sample_steps": "s",
    "seed": "d",
}


def translate(recipe: Translation, script: str, family: str = "") -> None:
    """Fill in `recipe` as kohya's `script` would train. A config has "" as its script.

    `family` is for a source that says itself what its model is.
    """
    recipe.names = NAMES
    for name, title in _OTHER_TASKS.items():
        if recipe.is_on(name):
            raise refusals.other_method(title)
    parts = SCRIPT.fullmatch(script)
    if script and not parts:
        raise refusals.other_script(script)
    family = family or _family(recipe, parts)
    task = parts["task"] if parts else _task_of_config(recipe, family)
    method = _METHODS.get(task, "full")

    model = base_models.put_model(recipe, family, method, "pretrained_model_name_or_path", is_local=True)
    base_models.put_parts(recipe, model, ("ae", "vae"), ("clip_l", "t5xxl", "qwen3"))
    prompt = _embedding(recipe, model) if method == "embedding" else ""
    photos, has_class_images = kohya_data.put_photos(recipe, prompt)
    _pictures_and_captions(recipe, model)
    if model.is_flow:
        put_flow_noise(recipe, model, default_sampling="sigmoid" if family == "anima" else "sigma")
    else:
        _noise(recipe)
    if method == "lora":
        put_adapter(recipe, model, "all" if family == "anima" else "kohya")
    _rates(recipe, model, task)
    if has_class_images:
        common.put_prior(recipe, "prior_loss_weight")
    recipe.take("prior_loss_weight")
    # FLUX.1 has its distilled guidance as --g. Its --l is a second kind, which nbtrain lacks.
    put_sample_prompts(recipe, model, ("--g", "guidance_scale") if family == "flux1" else ("--l", "scale"))
    finish(recipe, photos, has_class_images)


def finish(recipe: Translation, photos: list[subsets.Subset], has_class_images: bool) -> None:
    """Set the output and the length, report the remaining options, and settle how the `photos` are read."""
    folder = recipe.text("output_dir") or "runs"
    common.put_output(recipe, folder, recipe.text("output_name") or "last", "output_dir", "output_name")
    common.put_clipping(recipe)
    common.put_seed(recipe)
    common.put_tracker(recipe, "log_with")
    common.put_hub_repo(recipe, "huggingface_repo_id", not is_nothing(recipe.options.get("huggingface_repo_id")))
    warmup = _length(recipe, has_class_images)
    recipe.sort_the_rest()
    subsets.read_as_the_trainer(recipe, photos)
    if 0 < warmup < 1 and "warmup_steps" in recipe.settings:
        common.put_warmup_share(recipe, warmup, "lr_warmup_steps")


def _family(recipe: Translation, script: re.Match[str] | None) -> str:
    """Return the family that the script, the network module or the options imply. Raises `UserError` for another."""
    words = []
    if script:
        words.append("sdxl" if script["xl"] else script["model"])
    if module := _MODULE.fullmatch(str(recipe.options.get("network_module"))):
        words.append(module["model"])
    if not script:
        words += [word for name, word in _MODEL_OPTIONS.items() if recipe.options.get(name)]
        if recipe.options.get("ae"):
            words.append("flux")
    if recipe.is_on("sdxl"):
        words.append("sdxl")
    if model_type := recipe.text("model_type"):
        words.append(model_type)

    stated = [word for word in words if word]
    for word in stated:
        if word not in _FAMILIES:
            raise refusals.other_model(word)
    if stated:
        return _FAMILIES[stated[0]]
    if not is_nothing(recipe.options.get("v2")):
        return "sd21"
    if script:
        return "sd15"
    return _family_of_model(recipe)


def _family_of_model(recipe: Translation) -> str:
    """Return the family of a config's base model. A missing model is judged by its name."""
    typed = str(recipe.options.get("pretrained_model_name_or_path") or "")
    if found := recipe.find(typed):
        with suppress(UserError, OSError):
            return describe(ModelJob(model=found)).family
    name = base_models.name_of(typed)
    if name.startswith(("sd3", "stable-diffusion-3", "stable_cascade", "stable-cascade")):
        raise refusals.other_model(name)
    if name.startswith("flux"):
        return "flux1"
    if any(mark in name for mark in _SDXL_MARKS):
        return "sdxl"
    return "sd15"


def _task_of_config(recipe: Translation, family: str) -> str:
    """Return the script that a config is for, without its model. Raises `UserError` if nothing tells."""
    given = {name for name, value in recipe.options.items() if not is_nothing(value)}
    if "token_string" in given:
        return "train_textual_inversion"
    if given & {"network_module", "network_dim", "network_alpha", "unet_lr"}:
        return "train_network"
    if "pretrained_model_name_or_path" not in given:
        raise refusals.incomplete("which model it is for, or whether it trains a LoRA")
    if family == "sdxl" or recipe.said & {"in_json", "train_text_encoder"}:
        return "fine_tune"
    return "train_db"


def _take_arguments(recipe: Translation, name: str) -> dict[str, str]:
    """Consume network_args or optimizer_args, and return their name=value items as a dict."""
    return dict(_ARGUMENT.findall(recipe.text(name)[:10_000]))


def _embedding(recipe: Translation, model: Model) -> str:
    """Set the embedding. Return the caption that takes the place of all others, or "" if there is none."""
    word = adapters.put_embedding(recipe, model, ("token_string", "num_vectors_per_token", "init_word"), ("", 1))
    for name in ("use_object_template", "use_style_template"):
        if recipe.is_on(name):
            return adapters.template(recipe, word, "style" in name, name)
    return ""


def _pictures_and_captions(recipe: Translation, model: Model) -> None:
    recipe.put("buckets", recipe.is_on("enable_bucket"), "enable_bucket")
    if recipe.options.get("resolution"):
        common.put_resolution(recipe, model, 512)
    tokens = recipe.number("max_token_length", 75)
    skip = recipe.number("clip_skip", 1)
    if model.spec.reads_in_chunks:
        recipe.put("caption_tokens", tokens or 75, "max_token_length")
    if skip > 1 and model.family in ("sd15", "sd21"):
        recipe.put("clip_skip", skip, "clip_skip")
    elif skip > 1:
        recipe.drop("clip_skip", f"the trainer ignores it for {model.family}")
    if recipe.is_on("alpha_mask"):
        recipe.put("masks", "alpha", "alpha_mask")
    elif recipe.is_on("masked_loss"):
        recipe.put_place("masks", "conditioning_data_dir")


def _noise(recipe: Translation) -> None:
    is_v2 = recipe.is_on("v2")
    if recipe.is_on("v_parameterization"):
        recipe.put("prediction_type", "v_prediction", "v_parameterization")
    elif is_v2:
        recipe.put("prediction_type", "epsilon", "v2")
    if recipe.is_on("zero_terminal_snr"):
        recipe.put("zero_terminal_snr", True, "zero_terminal_snr")


def put_flow_noise(recipe: Translation, model: Model, default_sampling: str) -> None:
    """Set a transformer's `timestep_shift`, and drop the options that the trainer ignores for it."""
    common.drop_all(recipe, _IGNORED_FOR_FLOW, f"the trainer ignores it for {model.family}")
    sampling = recipe.options.get("timestep_sampling") or default_sampling
    if sampling == "shift":
        recipe.take("timestep_sampling")
        shift = recipe.number("discrete_flow_shift", 3 if model.family == "flux1" else 1)
        recipe.put("timestep_shift", shift, "timestep_sampling", "discrete_flow_shift")
    elif sampling == "sigmoid":
        recipe.take("timestep_sampling")
        recipe.put("timestep_shift", 1, "timestep_sampling")
        common.drop_all(recipe, "discrete_flow_shift", "the trainer ignores it when timestep_sampling is sigmoid")


def put_adapter(recipe: Translation, model: Model, targets: str) -> None:
    """Set the adapter from the network's options. `targets` are the layers that the trainer usually adapts."""
    module = recipe.text("network_module") or "networks.lora"
    arguments = _take_arguments(recipe, "network_args")
    is_lycoris = "lycoris" in module
    if is_lycoris:
        kind = arguments.pop("algo", "lora")
    elif parts := _MODULE.fullmatch(module):
        kind = parts["kind"]
    else:
        kind = module
    adapters.put_kind(recipe, kind, "network_module", "network_args")
    preset = arguments.pop("preset", "full")
    recipe.add(arguments)
    adapters.put_dora(recipe, "dora_wd")
    if preset == "attn-only":
        recipe.put("targets", "attention", "network_args")
    else:
        recipe.put("targets", targets)
    if preset not in ("full", *_PRESETS_WITHOUT_CONVOLUTIONS):
        recipe.drop("preset", "nbtrain adapts only the sets of layers that targets names")

    rank = recipe.number("network_dim", 4) or 4
    alpha = recipe.number("network_alpha", 1)
    # LyCORIS adapts convolutions unless its preset leaves them out. kohya's own networks do so only with conv_dim.
    conv_rank = recipe.number("conv_dim", rank if is_lycoris else 0)
    conv_alpha = recipe.number("conv_alpha", alpha if is_lycoris else 1)
    has_convolutions = conv_rank and preset not in _PRESETS_WITHOUT_CONVOLUTIONS and model.spec.convolution_targets
    if adapters.is_lokr(recipe):
        recipe.put("lokr_factor", recipe.number("factor", -1) or -1, "factor")
        if recipe.is_on("full_matrix"):
            rank = adapters.FULL_RANK
            conv_rank = adapters.FULL_RANK
    adapters.put_size(recipe, rank, alpha, ("network_dim", "network_alpha"))
    if has_convolutions:
        adapters.put_size(recipe, conv_rank, conv_alpha, ("conv_dim", "conv_alpha"), prefix="conv_")

    recipe.put_place("init_lora", "network_weights")
    if "init_lora" in recipe.settings and recipe.is_on("dim_from_weights"):
        for setting in ("rank", "alpha", "targets", "conv_rank", "conv_alpha"):
            recipe.settings.pop(setting, None)
        for name in sorted(recipe.said & {"network_dim", "network_alpha", "conv_dim", "conv_alpha"}):
            recipe.drop(name, "dim_from_weights overrules it")


def put_optimizer(recipe: Translation) -> bool:
    """Set the optimizer and its weight decay, and return whether the recipe's rates hold for that optimizer."""
    typed = recipe.text("optimizer_type", "optimizer") or "AdamW"
    if recipe.is_on("use_lion_optimizer"):
        typed = "Lion"
    arguments = _take_arguments(recipe, "optimizer_args")
    if "weight_decay" in arguments:
        recipe.add({"weight_decay": arguments.pop("weight_decay")})
    is_relative = not is_nothing(arguments.pop("relative_step", True))
    is_scaled = not is_nothing(arguments.pop("scale_parameter", True))
    if arguments:
        recipe.drop("optimizer_args", f"the optimizer keeps its usual {', '.join(arguments)[:200]}")
    has_a_rate = optimizers.put_optimizer(recipe, typed, "optimizer_type", "weight_decay")
    return has_a_rate and optimizers.adafactor_has_a_rate(recipe, is_relative, is_scaled)


def _rates(recipe: Translation, model: Model, task: str) -> None:
    """Set the optimizer, the learning rates, and whether the text encoder is trained."""
    has_a_rate = put_optimizer(recipe)
    rate = recipe.number("learning_rate", _DEFAULT_RATE)
    unet_rate = recipe.number("unet_lr", -1)
    adapters.require_denoiser(unet_rate != 0, "unet_lr")
    adapters.require_denoiser(not recipe.is_on("network_train_text_encoder_only"), "network_train_text_encoder_only")
    if has_a_rate and unet_rate > 0:
        recipe.put("learning_rate", unet_rate, "unet_lr")
    elif has_a_rate:
        recipe.put("learning_rate", rate or _DEFAULT_RATE, "learning_rate")
    if task == "train_textual_inversion":
        return

    if "text_encoder_lr1" in recipe.said:
        text_option = "text_encoder_lr1"
    elif task == "train_network":
        text_option = "text_encoder_lr"
    elif model.family == "sdxl":
        text_option = "learning_rate_te1"
    else:
        text_option = "learning_rate_te"
    text_rate = recipe.number(text_option, rate or max(unet_rate, _DEFAULT_RATE))
    switch, is_switched_on = _text_encoder_switch(recipe, task)
    adapters.put_text_encoder(recipe, model, is_switched_on and text_rate > 0, switch, text_option)
    if has_a_rate:
        optimizers.put_text_rate(recipe, text_rate, text_option if text_option in recipe.said else "learning_rate")


def _text_encoder_switch(recipe: Translation, task: str) -> tuple[str, bool]:
    """Return the option that decides whether this script trains the text encoder, and whether it does."""
    if task == "train_network":
        return "network_train_unet_only", not recipe.is_on("network_train_unet_only")
    if task == "train_db":
        return "stop_text_encoder_training", recipe.options.get("stop_text_encoder_training") not in (-1, "-1")
    return "train_text_encoder", recipe.is_on("train_text_encoder")


def put_sample_prompts(recipe: Translation, model: Model, guidance_options: tuple[str, str]) -> None:
    """Set the previews from a file of prompts, or from the GUI's text. The model's guidance has these two names."""
    text = recipe.text("sample_prompts")
    prompts: list[Any] = text.splitlines()
    if "\n" not in text and text.strip("\"' ").endswith((".txt", ".toml", ".json")):
        file = recipe.find(text, also_by_name=True)
        if not file:
            recipe.drop("sample_prompts", "its file is not on this machine; see preview_prompts")
            return
        prompts = _read_prompts(file)

    samples = []
    for prompt in prompts:
        if isinstance(prompt, dict):
            options = {name: value for name, value in prompt.items() if name != "prompt"}
            samples.append(Sample.of(str(prompt.get("prompt", "")), options))
        elif not str(prompt).lstrip().startswith("#"):
            samples.append(Sample.of(str(prompt), {}))
    put_previews(recipe, model, samples, _SAMPLE_OPTIONS | dict.fromkeys(guidance_options, "l"), "sample_prompts")


def _read_prompts(file: Path) -> list[Any]:
    """Return the prompts in a file, each as a line or as a table."""
    if file.suffix == ".txt":
        return list(documents.read_text(file).splitlines())
    if file.suffix == ".json":
        prompts = documents.read_json_file(file)
        return prompts if isinstance(prompts, list) else [prompts]
    [shared] = as_tables([documents.read_document(file).get("prompt")], f"prompt in {file.name}")
    own_tables = as_tables(shared.pop("subset", None), f"prompt.subset in {file.name}")
    return [shared | own for own in own_tables]


def _length(recipe: Translation, has_class_images: bool) -> float:
    """Set the batch and everything that is counted in steps, and return the recipe's warm-up.

    kohya's batch includes the class images, while nbtrain's adds one for each photo. So the batch is halved. If it was
    odd, counts of steps are scaled so that the job sees the same number of pictures.
    """
    processes = common.processes(recipe)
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
            recipe.drop("max_train_steps", "max_train_epochs overrules it, in that trainer too")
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
    return warmup
