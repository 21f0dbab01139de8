"""The JSON of kohya's GUI, as the script and the settings that the GUI would pass on."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from nbtrain.recipes.commands import flags_of, statements
from nbtrain.recipes.translation import is_nothing
from nbtrain.recipes.variables import Variables

_RENAMED = {
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "lora_network_weights": "network_weights",
    "batch_size": "train_batch_size",
    "image_folder": "train_data_dir",
    "sdxl_checkbox": "sdxl",
    "sdxl_no_half_vae": "no_half_vae",
    "stop_text_encoder_training_pct": "stop_text_encoder_training",
    **{
        f"{model}_cache_text_encoder_outputs{end}": "cache_text_encoder_outputs"
        for model in ("sdxl", "flux1", "sd3")
        for end in ("", "_to_disk")
    },
}
# The GUI saves every control, also those that the chosen kind of training never looks at.
_OF_THE_GUI = (
    "model_list",
    "noise_offset_type",
    "save_as_bool",
    "num_machines",
    "gpu_ids",
    "multi_gpu",
    "main_process_port",
)
_OF_LYCORIS = (
    *(
        "factor",
        "decompose_both",
        "train_on_input",
        "unit",
        "constrain",
        "rescaled",
        "use_cp",
        "use_tucker",
        "use_scalar",
    ),
    *("train_norm", "rank_dropout_scale", "bypass_mode", "dora_wd"),
)
_OF_FLUX = (
    *("ae", "clip_l", "t5xxl", "t5xxl_max_token_length", "apply_t5_attn_mask", "discrete_flow_shift", "guidance_scale"),
    *("model_prediction_type", "timestep_sampling", "weighting_scheme"),
)


def is_of_the_gui(options: dict[str, Any]) -> bool:
    return not options.keys().isdisjoint(("LoRA_type", "max_resolution", "lr_warmup", "model_list"))


def as_script(saved: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    options = {_RENAMED.get(name, name): value for name, value in saved.items() if name not in _OF_THE_GUI}
    kind = str(options.pop("LoRA_type", "Standard" if "network_dim" in options else ""))
    ticked = [
        name.removesuffix("_checkbox") for name in list(options) if name.endswith("_checkbox") and options.pop(name)
    ]
    is_flux, is_lycoris = "flux1" in ticked or "flux" in kind.lower(), kind.startswith("LyCORIS")
    for name in (*(() if is_lycoris else _OF_LYCORIS), *(() if is_flux else _OF_FLUX)):
        options.pop(name, None)
    convolutions = [f"{name}={options.pop(name)}" for name in ("conv_dim", "conv_alpha") if name in options]
    preset = options.pop("LyCORIS_preset", None) or "full"
    if is_lycoris:
        arguments = [f"algo={kind.partition('/')[2] or 'lora'}", f"preset={preset}", *convolutions]
        options |= {"network_module": "lycoris.kohya", "network_args": arguments}
    elif kind:
        is_plain = kind in ("Standard", "Kohya LoCon", "Kohya DyLoRA", "LoRA-FA", "Flux1")
        options["network_module"] = "networks." + ("lora" if is_plain else kind.split()[-1].lower())
        options["network_args"] = convolutions if kind in ("Kohya LoCon", "Kohya DyLoRA") else []
    if kind and _is_zero(options, "text_encoder_lr") and _is_zero(options, "unet_lr"):
        options.pop("text_encoder_lr", None)  # both then train at learning_rate
    elif kind and _is_zero(options, "text_encoder_lr"):
        options["network_train_unet_only"] = True
    elif kind and _is_zero(options, "unet_lr"):
        options["network_train_text_encoder_only"] = True
    _length(options)
    typed = str(options.pop("additional_parameters", None) or "")
    options |= flags_of(next(statements(typed, Variables())))
    whole = (
        "sdxl_train"
        if options.get("sdxl")
        else "fine_tune"
        if saved.keys() & {"image_folder", "create_caption"}
        else "train_db"
    )
    if whole == "sdxl_train" and "train_text_encoder" not in options and not kind:
        options["train_text_encoder"] = not _is_zero(options, "learning_rate_te1")
    return "_".join([*ticked, *["flux"] * is_flux, "train_network" if kind else whole]) + ".py", options


def _length(options: dict[str, Any]) -> None:
    """A zero leaves a control out."""
    epochs, share = options.pop("epoch", None), options.pop("lr_warmup", None)
    for name in ("max_train_epochs", "max_train_steps", "lr_warmup_steps", "seed", "lr_scheduler_num_cycles"):
        if _is_zero(options, name):
            options.pop(name, None)
    if not options.keys() & {"max_train_epochs", "max_train_steps"} and not is_nothing(epochs):
        options["max_train_epochs"] = epochs
    with suppress(ValueError, TypeError):
        options.setdefault("lr_warmup_steps", min(float(share), 99) / 100)


def _is_zero(options: dict[str, Any], name: str) -> bool:
    return is_nothing(options.get(name))
