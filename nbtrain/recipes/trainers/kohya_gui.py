"""The JSON of kohya's GUI, as the script and the settings that the GUI would pass on."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from nbtrain.core.text import tidy
from nbtrain.recipes.commands import flags_of
from nbtrain.recipes.shell import statements
from nbtrain.recipes.translation import is_nothing
from nbtrain.recipes.variables import Variables

_RENAMED = {
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "lora_network_weights": "network_weights",
    "batch_size": "train_batch_size",
    "sdxl_checkbox": "sdxl",
    "sdxl_no_half_vae": "no_half_vae",
    "stop_text_encoder_training_pct": "stop_text_encoder_training",
    "sdxl_cache_text_encoder_outputs": "cache_text_encoder_outputs",
    "sdxl_cache_text_encoder_outputs_to_disk": "cache_text_encoder_outputs",
}
# The GUI saves every control, also those that the chosen kind of training never looks at.
_OF_THE_GUI = "model_list noise_offset_type save_as_bool num_machines main_process_port"
# The controls of one model have its word before their names, as in "anima_vae".
_MODEL_PREFIXES = ("flux1", "sd3", "hunyuan", "anima", "lumina")
_OF_LYCORIS = """decompose_both train_on_input unit constrain rescaled use_cp use_tucker use_scalar train_norm
    rank_dropout_scale bypass_mode dora_wd"""
_OF_FLUX = """ae clip_l t5xxl t5xxl_max_token_length apply_t5_attn_mask discrete_flow_shift guidance_scale
    model_prediction_type timestep_sampling weighting_scheme model_type"""


def is_of_the_gui(options: dict[str, Any]) -> bool:
    """Return whether these options were saved by kohya's GUI, which has names of its own."""
    return not options.keys().isdisjoint(("LoRA_type", "max_resolution", "lr_warmup", "model_list"))


def is_of_its_defaults(options: dict[str, Any]) -> bool:
    """Return whether these options are the GUI's config.toml, which only fills in its controls."""
    return not options.keys().isdisjoint(("use_shell", "models_dir", "config_dir"))


def as_script(saved: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name of the script that the GUI would start for its `saved` controls, and the options for it."""
    options = {_RENAMED.get(name, name): value for name, value in saved.items()}
    if "network_dim" in options:
        options.setdefault("LoRA_type", "standard")
    kind = tidy(str(options.pop("LoRA_type", None) or "")).lower()
    if kind == "locon":  # as older versions call it
        kind = "lycoris/locon"

    models = _ticked_models(options)
    if "flux" in kind and "flux1" not in models:
        models.append("flux1")
    _remove_unused(options, kind, models)

    folder = options.pop("image_folder", None)
    if folder and not options.get("dataset_config"):  # the tab for fine-tunes reads that one folder
        options["datasets"] = [{"subsets": [{"image_dir": folder}]}]
    if kind:
        script = "train_network"
        _network(options, kind)
    elif "token_string" in options:
        script = "train_textual_inversion"
        template = str(options.pop("template", "caption")).partition(" ")[0]
        options[f"use_{template}_template"] = template != "caption"
    elif options.get("sdxl"):
        script = "sdxl_train"
        options.setdefault("train_text_encoder", not _is_zero(options, "learning_rate_te1"))
    elif "image_folder" in saved or "create_caption" in saved:
        script = "fine_tune"
    else:
        script = "train_db"
    _length(options)
    typed = str(options.pop("additional_parameters", None) or "")
    options |= flags_of(next(statements(typed, Variables())))
    return "_".join([*models[:1], script]) + ".py", options


def _ticked_models(options: dict[str, Any]) -> list[str]:
    """Remove the checkboxes that choose a model, and return the words of those that are ticked."""
    models = []
    for name in list(options):
        if name.endswith("_checkbox"):
            is_ticked = not is_nothing(options.pop(name))
            if is_ticked:
                models.append(name.removesuffix("_checkbox"))
    return models


def _remove_unused(options: dict[str, Any], kind: str, models: list[str]) -> None:
    """Remove the controls that this `kind` of training never looks at, and give the model's own their plain names."""
    unused = _OF_THE_GUI.split()
    if "lycoris" not in kind:
        unused += _OF_LYCORIS.split()
    if "lokr" not in kind:
        unused += ["factor", "decompose_both"]
    if "flux1" not in models:
        unused += _OF_FLUX.split()
    for name in unused:
        options.pop(name, None)
    for name in list(options):
        prefix, _, plain_name = name.partition("_")
        if prefix in _MODEL_PREFIXES:
            value = options.pop(name)
            if prefix in models:
                options[plain_name] = value


def _network(options: dict[str, Any], kind: str) -> None:
    """Replace the GUI's controls for this `kind` of LoRA with the script's network options."""
    convolutions = []
    for name in ("conv_dim", "conv_alpha"):
        if name in options:
            convolutions.append(f"{name}={options.pop(name)}")
    preset = options.pop("LyCORIS_preset", None) or "full"
    last_word = kind.replace("/", " ").replace("-", "_").rpartition(" ")[2]
    if "lycoris" in kind:
        arguments = [f"algo={last_word}", f"preset={preset}", *convolutions]
        options |= {"network_module": "lycoris.kohya", "network_args": arguments}
    elif kind.startswith("kohya"):
        options |= {"network_module": f"networks.{last_word}", "network_args": convolutions}
    elif kind in ("standard", "flux1", "anima"):
        options |= {"network_module": "networks.lora", "network_args": []}
    else:
        options |= {"network_module": f"networks.{last_word}", "network_args": []}
    if _is_zero(options, "text_encoder_lr") and _is_zero(options, "unet_lr"):
        for name in ("text_encoder_lr", "unet_lr"):  # both then train at learning_rate
            options.pop(name, None)
    elif _is_zero(options, "text_encoder_lr"):
        options["network_train_unet_only"] = True
    elif _is_zero(options, "unet_lr"):
        options["network_train_text_encoder_only"] = True


def _length(options: dict[str, Any]) -> None:
    """Convert the GUI's epochs and warm-up percentage, and remove the controls that a zero turns off."""
    percent = options.pop("lr_warmup", None)
    for name in ("max_train_epochs", "max_train_steps", "lr_warmup_steps", "seed", "lr_scheduler_num_cycles"):
        if _is_zero(options, name):
            options.pop(name, None)
    # The GUI turns its epochs into steps, which it cannot count for a data set file.
    has_a_length = options.keys() & {"max_train_epochs", "max_train_steps"}
    if not has_a_length and not _is_zero(options, "epoch") and _is_zero(options, "dataset_config"):
        options["max_train_epochs"] = options.pop("epoch")
    with suppress(ValueError, TypeError):
        options.setdefault("lr_warmup_steps", min(float(percent), 99) / 100)


def _is_zero(options: dict[str, Any], name: str) -> bool:
    return is_nothing(options.get(name))
