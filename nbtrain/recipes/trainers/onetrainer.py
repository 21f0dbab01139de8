"""What a config or a preset of OneTrainer means, with its own defaults."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from nbtrain.core.text import clean_location
from nbtrain.recipes import adapters, base_models, common, documents, names, optimizers, refusals, subsets
from nbtrain.recipes.base_models import Model
from nbtrain.recipes.previews import Sample, put_previews
from nbtrain.recipes.subsets import Subset
from nbtrain.recipes.translation import Translation, as_tables, is_nothing

# "*.name" stands for that option of every part of the model.
NAMES = names.table(
    renamed={"noise_offset": "offset_noise_weight"},
    planned="""train_device temp_device train_dtype fallback_train_dtype weight_dtype *.weight_dtype lora_weight_dtype
        embedding_weight_dtype quantization gradient_checkpointing *.gradient_checkpointing *.offload_fraction
        *.activation_offloading layer_offload_fraction async_offloading enable_async_offloading
        enable_activation_offloading enable_autocast_cache latent_caching attention_mechanism""",
    dropped={
        names.OWN_FILES: """workspace_dir cache_dir debug_dir debug_mode dataloader_threads tensorboard tensorboard_port
            clear_cache_before_training samples_to_tensorboard cloud secrets""",
        names.OWN_LAYOUT: "output_model_format output_dtype include_train_config bundle_additional_embeddings",
        names.OWN_NOISE: """timestep_distribution=uniform timestep_shift=1 dynamic_timestep_shifting noising_weight
            noising_bias min_noising_strength max_noising_strength=1 perturbation_noise_weight""",
        names.OWN_SAMPLING: "sample_image_format sample_video_format sample_audio_format non_ema_sampling",
        names.OWN_SAVING: "backup_after backup_after_unit backup_before_save rolling_backup rolling_backup_count",
        names.ONE_LOSS: """mse_strength=1 mae_strength log_cosh_strength huber_strength huber_delta=1 vb_loss_strength=1
            loss_scaler concepts.loss_weight=1""",
        names.ONLY_FLIPS: """*.enable_crop_jitter *.enable_fixed_flip *.enable_random_rotate *.enable_random_brightness
            *.enable_random_contrast *.enable_random_saturation *.enable_random_hue""",
        names.PLAIN_ADAPTER: "dropout_probability lokr_decompose_both lokr_use_tucker",
        "compile = true turns torch.compile on": "compile",
        "every part trains for the whole run": "*.stop_training_after *.stop_training_after_unit=never",
        "all text encoders train together, at one rate": "text_encoder_2.learning_rate",
    },
)
MARKS = frozenset({"training_method", "base_model_name", "peft_type", "concept_file_name", "output_model_destination"})
"""Options that only OneTrainer has."""

_SECTIONS = ("unet", "transformer", "prior", "vae", "text_encoder", "text_encoder_2", "optimizer", "embedding")
_FAMILIES = {
    "STABLE_DIFFUSION_15": "sd15",
    "STABLE_DIFFUSION_20": "sd21",
    "STABLE_DIFFUSION_20_BASE": "sd21",
    "STABLE_DIFFUSION_21": "sd21",
    "STABLE_DIFFUSION_21_BASE": "sd21",
    "STABLE_DIFFUSION_XL_10_BASE": "sdxl",
    "FLUX_DEV_1": "flux1",
    "FLUX_2": "flux2-klein",
    "Z_IMAGE": "z-image",
    "KREA_2": "krea2",
    "ANIMA": "anima",
}
_METHODS = {"LORA": "lora", "EMBEDDING": "embedding", "FINE_TUNE": "full"}
_OF_CAPTIONS = ("concepts.text.prompt_source", "concepts.text.prompt_path")
_OF_ONE_CONCEPT = (
    *_OF_CAPTIONS,
    "concepts.name",
    "concepts.path",
    "concepts.seed",
    "concepts.enabled",
    "concepts.type",
    "concepts.include_subdirectories",
    "concepts.concept_stats",
    "concepts.balancing",
    "concepts.balancing_strategy",
    "concepts.repeats",
)
_SAMPLE_OPTIONS = {
    "negative_prompt": "n",
    "width": "w",
    "height": "h",
    "diffusion_steps": "s",
    "cfg_scale": "l",
    "seed": "d",
}


def is_its_own(tree: dict[str, Any]) -> bool:
    """Return whether a document is OneTrainer's. Its model types are in capitals."""
    return not MARKS.isdisjoint(tree) or str(tree.get("model_type")).isupper() or tree.keys() == {"concepts"}


def options_of(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a config's options, with those of the model's parts under names such as "text_encoder.train"."""
    return _without_versions(documents.dotted(tree, _SECTIONS))


def _without_versions(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if not name.endswith("__version")}


def translate(recipe: Translation) -> None:
    """Fill in `recipe`, which has the `options_of` a config, as OneTrainer would train."""
    recipe.names = NAMES
    model = _model(recipe)
    destination = PurePosixPath(clean_location(recipe.text("output_model_destination") or "models/model"))
    name = destination.name.removesuffix(".safetensors") or "model"
    common.put_output(recipe, str(destination.parent), name, "output_model_destination")
    if recipe.settings["method"] == "lora":
        _adapter(recipe, model)
    _embedding(recipe, model)
    photos = _photos(recipe)
    recipe.put("buckets", recipe.switch("aspect_ratio_bucketing", True), "aspect_ratio_bucketing")
    common.put_largest_resolution(recipe, model, "resolution")
    if model.is_flow:
        _flow_noise(recipe)
    else:
        _stable_diffusion(recipe, model)

    _length(recipe)
    _rates(recipe, model)
    warmup = _schedule(recipe)
    if _choice(recipe, "ema") not in ("", "OFF"):
        recipe.put("ema", True, "ema")
        recipe.put_number("ema_decay", "ema_decay", 0.999)
    common.put_clipping(recipe, "clip_grad_norm")
    _previews(recipe, model)
    recipe.sort_the_rest()
    subsets.read_as_the_trainer(recipe, photos)
    if 0 < warmup <= 1:
        common.put_warmup_share(recipe, warmup, "learning_rate_warmup_steps")


def _choice(recipe: Translation, name: str) -> str:
    """Consume an option that has one of OneTrainer's constants, and return that in capitals."""
    return recipe.text(name).strip().upper()


def _model(recipe: Translation) -> Model:
    """Set the model and the method. Raises `UserError` if nbtrain lacks either."""
    if recipe.said.isdisjoint({*MARKS, "model_type"}):
        raise refusals.incomplete("which model it is for")
    model_type = _choice(recipe, "model_type") or "STABLE_DIFFUSION_15"
    if model_type not in _FAMILIES:
        raise refusals.other_model(model_type)
    method = _choice(recipe, "training_method") or "FINE_TUNE"
    if method not in _METHODS:
        raise refusals.other_method(f"by the method {method}")

    family = _FAMILIES[model_type]
    base_name = str(recipe.options.get("base_model_name") or "")
    if model_type == "FLUX_2":  # which stands for dev and for both sizes of klein
        if "klein" not in base_name.lower():
            raise refusals.other_model(f"FLUX_2 {base_models.name_of(base_name)}")
        family = base_models.klein_of(base_name)
    model = base_models.put_model(recipe, family, _METHODS[method], "transformer.model_name", "base_model_name")
    base_models.put_parts(recipe, model, ("vae.model_name",))
    base_models.put_training_adapter(recipe, model)
    return model


def _adapter(recipe: Translation, model: Model) -> None:
    adapters.put_kind(recipe, recipe.text("peft_type") or "LORA", "peft_type")
    rank_name = "lora_rank"
    if adapters.is_lokr(recipe):
        rank_name = "lokr_dim"
        adapters.put_dora(recipe, "lokr_weight_decompose")
        recipe.put_number("lokr_factor", "lokr_decompose_factor", -1)
    elif "adapter" not in recipe.settings:
        adapters.put_dora(recipe, "lora_decompose")
    rank = recipe.number(rank_name, 16)
    if adapters.is_lokr(recipe) and recipe.is_on("lokr_full_matrix"):
        rank = adapters.FULL_RANK
    alpha = recipe.number("lora_alpha", 1)
    adapters.put_size(recipe, rank, alpha, (rank_name, "lora_alpha"))
    recipe.put_place("init_lora", "lora_model_name")

    preset_names = ("layer_filter_preset", "lora_layer_preset")
    preset = recipe.text(*preset_names)
    patterns = recipe.text("layer_filter", "lora_layers")
    recipe.take("layer_filter_regex", "lora_layers_regex")
    if preset == "attn-only":
        recipe.put("targets", "attention", *preset_names)
    elif preset == "attn-mlp" and model.is_flow:
        recipe.put("targets", "all", *preset_names)
    else:
        recipe.put("targets", "kohya", *preset_names)
    if preset in ("attn-only", "attn-mlp", "blocks"):
        return
    if patterns:
        recipe.drop("layer_filter", "nbtrain adapts only the sets of layers that targets names")
    elif model.spec.convolution_targets:
        adapters.put_size(recipe, rank, alpha, (rank_name, "lora_alpha"), prefix="conv_")


def _embedding(recipe: Translation, model: Model) -> None:
    """Set the embedding that is trained alone, or the one beside a LoRA."""
    method = recipe.settings["method"]
    further = [one for one in recipe.tables("additional_embeddings") if one.get("train", True)]
    if further and (method != "lora" or len(further) > 1):
        raise refusals.other_method("additional embeddings", "Keep one beside a LoRA, or train one alone.")
    if further:
        recipe.add(_without_versions(documents.dotted(further[0], (), "embedding.")))
    if further or method == "embedding":
        options = ("embedding.placeholder", "embedding.token_count", "embedding.initial_embedding_text")
        adapters.put_embedding(recipe, model, options, ("<embedding>", 1))
    else:
        recipe.take(*(name for name in recipe.said if name.startswith("embedding.")))


def _listed(recipe: Translation, name: str, file_name: str) -> list[dict[str, Any]]:
    """Return the enabled concepts or samples. They are in the option `name`, or in the file that `file_name` gives."""
    items = recipe.tables(name)
    typed = recipe.text(file_name)
    file = recipe.find(typed or f"training_{name}/{name}.json", also_by_name=True)
    if not items and file:
        items = as_tables(documents.read_json_file(file), file.name)
    elif not items and typed:
        recipe.drop(file_name, "it is not on this machine; import it together with the config")
    return [item for item in items if item.get("enabled", True)]


def _photos(recipe: Translation) -> list[Subset]:
    """Set the photos, their captions and their masks, and return their subsets."""
    concepts = []
    for concept in _listed(recipe, "concepts", "concept_file_name"):
        kind = concept.get("type", "STANDARD")
        if concept.get("validation_concept"):
            kind = "VALIDATION"
        if kind != "STANDARD":
            recipe.drop(f"the concepts of the type {kind}", "only standard concepts are trained on; see class_prompt")
        elif concept.get("balancing") != 0:
            concepts.append(_without_versions(documents.dotted(concept, ("image", "text"), "concepts.")))
    photos = [_subset(recipe, reader) for reader in recipe.add_data_sets(concepts, _OF_ONE_CONCEPT)]
    photos = subsets.put_subsets(recipe, photos, "concepts.path", "concepts.balancing")
    if photos:
        recipe.put("caption_lines", "separate")

    if recipe.is_on("concepts.image.enable_random_flip"):
        recipe.put("flip", True, "concepts.image.enable_random_flip")
    if recipe.is_on("concepts.text.enable_tag_shuffling"):
        recipe.put("shuffle_tags", True, "concepts.text.enable_tag_shuffling")
    if recipe.is_on("concepts.text.tag_dropout_enable"):
        recipe.put_number("tag_dropout", "concepts.text.tag_dropout_probability", 0)
    if recipe.settings.keys() & {"shuffle_tags", "tag_dropout"}:
        recipe.put_number("keep_tags", "concepts.text.keep_tags_count", 1)
    if dropout := recipe.number("text_encoder.dropout_probability", 0):
        recipe.put("caption_dropout", dropout, "text_encoder.dropout_probability")
    if recipe.is_on("masked_training"):
        recipe.put("masks", "masklabel", "masked_training")
        recipe.put_number("mask_background", "unmasked_weight", 0.1)
    return photos


def _subset(recipe: Translation, reader: Translation) -> Subset:
    """Return the subset of the concept whose options are in `reader`."""
    balancing = reader.number("concepts.balancing", reader.number("concepts.repeats", 1))
    repeats = max(1, round(balancing))
    if reader.text("concepts.balancing_strategy") == "SAMPLES":
        repeats = 1
    if repeats != balancing:
        recipe.drop("concepts.balancing", "an epoch has every photo a whole number of times; see repeats")
    subset = Subset(
        recipe.place(reader.text("concepts.path") or "photos", "images"),
        repeats=repeats,
        reads="subfolders" if reader.is_on("concepts.include_subdirectories") else "top",
        lines="separate",
        options=_OF_CAPTIONS,
    )

    source = reader.text("concepts.text.prompt_source")
    if source == "filename":
        return replace(subset, names_are_captions=True)
    if source != "concept":
        return replace(subset, extension="txt")
    typed = reader.text("concepts.text.prompt_path")
    if file := recipe.find(typed, also_by_name=True):
        return replace(subset, prompt=documents.read_text(file).strip())
    recipe.to_check.append(f"prompt: {typed}, which has the photos' captions, is not here. Set one.")
    return subset


def _flow_noise(recipe: Translation) -> None:
    """Set a transformer's `timestep_shift`, if the recipe draws its timesteps as nbtrain does."""
    if _choice(recipe, "timestep_distribution") != "LOGIT_NORMAL":
        recipe.drop("timestep_distribution", "a transformer's timesteps are always logit-normal")
    elif recipe.is_on("dynamic_timestep_shifting"):
        recipe.put("timestep_shift", "scheduler", "timestep_distribution", "dynamic_timestep_shifting")
    else:
        recipe.put("timestep_shift", recipe.number("timestep_shift", 1), "timestep_distribution", "timestep_shift")


def _stable_diffusion(recipe: Translation, model: Model) -> None:
    """Set what only Stable Diffusion has."""
    recipe.put("caption_tokens", 75)
    if skip := recipe.number("text_encoder_layer_skip", 0):
        usual_layer = 2 if model.family == "sdxl" else 1
        recipe.put("clip_skip", skip + usual_layer, "text_encoder_layer_skip", how="counted as in A1111")
    rescale_name = "rescale_noise_scheduler_to_zero_terminal_snr"
    if recipe.is_on(rescale_name):  # which also turns the model to v-prediction
        recipe.put("zero_terminal_snr", True, rescale_name)
        recipe.put("prediction_type", "v_prediction", rescale_name)
    for name, prediction in (("force_v_prediction", "v_prediction"), ("force_epsilon_prediction", "epsilon")):
        if recipe.is_on(name):
            recipe.put("prediction_type", prediction, name)
    weighting = _choice(recipe, "loss_weight_fn")
    strength = recipe.number("loss_weight_strength", 5)
    if weighting == "MIN_SNR_GAMMA":
        recipe.put("min_snr_gamma", strength, "loss_weight_fn", "loss_weight_strength")
    elif weighting not in ("", "CONSTANT"):
        recipe.drop("loss_weight_fn", names.ONE_LOSS)


def _length(recipe: Translation) -> None:
    recipe.put_number("batch_size", "batch_size", 1)
    if recipe.is_on("multi_gpu"):
        recipe.to_check.append("batch_size: it is that of one GPU. Multiply it by as many as the recipe was made for.")
    recipe.put_number("gradient_accumulation", "gradient_accumulation_steps", 1)
    recipe.put_number("epochs", "epochs", 100)
    for setting, name in (("checkpoint_every", "save_every"), ("preview_every", "sample_after")):
        every = recipe.number(name, 0)
        unit = _choice(recipe, f"{name}_unit")
        if every and unit == "STEP":  # it counts batches
            recipe.put(setting, math.ceil(every / max(1, recipe.settings["gradient_accumulation"])), name)
        elif every and unit != "NEVER":
            recipe.drop(name, f"nbtrain counts that in steps; see {setting}")


def _rates(recipe: Translation, model: Model) -> None:
    """Set the optimizer, the learning rates, and whether the text encoder is trained."""
    typed = recipe.text("optimizer.optimizer", "optimizer") or "ADAMW"
    has_a_rate = optimizers.put_optimizer_with_options(recipe, typed, "optimizer.optimizer", "optimizer")

    rate = recipe.number("learning_rate", 3e-6)
    text_rate = recipe.number("text_encoder.learning_rate", rate)
    own_name = "embedding_learning_rate"
    if recipe.settings["method"] != "embedding":
        part = model.spec.denoiser
        own_name = f"{part}.learning_rate"
        adapters.require_denoiser(recipe.switch(f"{part}.train", True), f"{part}.train")
        trains_text = recipe.switch("text_encoder.train", True)
        if model.family == "sdxl" and recipe.switch("text_encoder_2.train", True) != trains_text:
            recipe.drop("text_encoder_2.train", "all text encoders train together, at one rate")
        adapters.put_text_encoder(recipe, model, trains_text, "text_encoder.train")
    rate = recipe.number(own_name, rate)

    scaler = _choice(recipe, "learning_rate_scaler").removeprefix("GLOBAL_")
    pictures = 1
    if scaler in ("BATCH", "BOTH"):
        pictures *= recipe.settings["batch_size"]
    if scaler in ("GRADIENT_ACCUMULATION", "BOTH"):
        pictures *= recipe.settings["gradient_accumulation"]
    factor = math.sqrt(max(1, pictures))
    if has_a_rate:
        recipe.put("learning_rate", rate * factor, "learning_rate", own_name, "learning_rate_scaler")
        optimizers.put_text_rate(recipe, text_rate * factor, "text_encoder.learning_rate")


def _schedule(recipe: Translation) -> float:
    """Set the schedule, and return the recipe's warm-up. That counts batches, or is a share of the run if at most 1."""
    name = "learning_rate_scheduler"
    kind = _choice(recipe, name) or "CONSTANT"
    cycles = recipe.number("learning_rate_cycles", 1)
    warmup = recipe.number("learning_rate_warmup_steps", 200)
    if kind.startswith("COSINE_WITH") and cycles > 1:
        schedule = "cosine_with_restarts"
        if cycles != 3:
            recipe.drop("learning_rate_cycles", "cosine_with_restarts always has 3 cycles")
    elif kind.startswith("COSINE"):
        schedule = "cosine"
    elif kind == "LINEAR":
        schedule = "linear"
    else:
        schedule = "constant_with_warmup" if warmup > 0 else "constant"
        if kind != "CONSTANT":
            recipe.drop(name, f"nbtrain has no {kind[:40]} schedule, so the rate is constant")
    recipe.put("lr_schedule", schedule, name)
    if warmup > 1:
        updates = int(warmup / max(1, recipe.settings["gradient_accumulation"]))
        recipe.put("warmup_steps", updates, "learning_rate_warmup_steps")
    return warmup


def _previews(recipe: Translation, model: Model) -> None:
    samples = []
    for item in _listed(recipe, "samples", "sample_definition_file_name"):
        options = {}
        for name, value in _without_versions(item).items():
            if name not in ("prompt", "enabled") and (name in _SAMPLE_OPTIONS or not is_nothing(value)):
                options[name] = value
        samples.append(Sample(str(item.get("prompt") or "").strip(), options))
    put_previews(recipe, model, samples, _SAMPLE_OPTIONS, "samples")
