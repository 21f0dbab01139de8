"""What ai-toolkit's YAML or JSON config means, with its own defaults."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.text import PLACEHOLDER
from nbtrain.recipes import adapters, base_models, common, documents, names, optimizers, refusals, subsets
from nbtrain.recipes.base_models import Model
from nbtrain.recipes.previews import Sample, put_previews
from nbtrain.recipes.subsets import Subset
from nbtrain.recipes.translation import Translation, as_tables, is_nothing

NAMES = names.table(
    renamed={
        "caption_dropout": "datasets.caption_dropout_rate",
        "flip": "datasets.flip_x",
        "keep_tags": "datasets.keep_tokens",
        "mask_background": "datasets.mask_min_value",
        "min_snr_gamma": "train.min_snr_gamma",
        "noise_offset": "train.noise_offset",
        "shuffle_tags": "datasets.shuffle_tokens",
        "tag_dropout": "datasets.token_dropout_rate",
    },
    planned="""device model.quantize model.quantize_te model.qtype model.qtype_te model.low_vram model.dtype
        model.layer_offloading model.layer_offloading_transformer_percent model.layer_offloading_text_encoder_percent
        train.dtype train.gradient_checkpointing train.xformers train.sdp train.attention_backend
        train.unload_text_encoder train.cache_text_embeddings datasets.cache_latents datasets.cache_latents_to_disk""",
    dropped={
        names.OWN_FILES: "sqlite_db_path performance_log_every logging log_dir datasets.num_workers",
        names.OWN_LAYOUT: "save.dtype save.save_format embedding.save_format meta",
        names.OWN_NOISE: """train.noise_scheduler train.timestep_type train.linear_timesteps train.linear_timesteps2
            train.content_or_style=balanced train.min_denoising_steps train.max_denoising_steps=999""",
        names.OWN_SAMPLING: """sample.sampler sample.sample_start_step sample.format sample.num_frames=1 sample.fps=1
            train.skip_first_sample train.force_first_sample""",
        names.OWN_SAVING: "save.max_step_saves_to_keep",
        names.ONE_LOSS: "train.loss_type=mse train.snr_gamma datasets.network_weight=1 datasets.loss_multiplier=1",
        names.ONLY_FLIPS: "datasets.flip_y datasets.augmentations datasets.random_crop datasets.random_scale",
        names.PLAIN_ADAPTER: "network.dropout",
        "compile = true turns torch.compile on": "model.compile model.block_compile",
        "merge it into the base model first": "model.lora_path",
        "nbtrain adapts only the sets of layers that targets names": """*.only_if_contains *.ignore_if_contains
            network.all_layers""",
        "it has no effect with the recipe's other settings": """network.lokr_factor network.lokr_full_rank
            train.diff_output_preservation_class train.diff_output_preservation_multiplier=1 train.ema_config.ema_decay
            train.switch_boundary_every=1 datasets.shrink_video_to_frames datasets.num_frames=1""",
        "training never uploads; run.push() does": "save.hf_private",
    },
)
_SECTIONS = (
    "model",
    "model_kwargs",
    "network",
    "network_kwargs",
    "embedding",
    "save",
    "sample",
    "train",
    "ema_config",
    "optimizer_params",
    "lr_scheduler_params",
)
_TRAINERS = ("sd_trainer", "ui_trainer", "diffusion_trainer", "textual_inversion_trainer")
_FAMILIES = {
    "sd1": "sd15",
    "sd15": "sd15",
    "sd2": "sd21",
    "sdxl": "sdxl",
    "flux": "flux1",
    "flux2_klein_4b": "flux2-klein",
    "flux2_klein_9b": "flux2-klein-9b",
    "flux3": "flux3-klein",
    "zimage": "z-image",
    "qwen_image_2": "qwen-image-2.1",
    "krea2": "krea2",
    "anima": "anima",
}
# The switches that older configs have in place of `arch`.
_ARCH_SWITCHES = {"is_v2": "sd2", "is_v3": "sd3", "is_xl": "sdxl"} | {
    f"is_{arch}": arch for arch in ("pixart", "pixart_sigma", "auraflow", "flux", "lumina2", "vega", "ssd")
}
_CONTROLS = ("datasets.control_path_1", "datasets.control_path_2", "datasets.control_path_3")
_VARY_CAPTIONS = "datasets.caption_dropout_rate datasets.token_dropout_rate datasets.shuffle_tokens"
_OF_CAPTIONS = ("datasets.caption_ext", "datasets.dataset_path")
_OF_ONE_DATA_SET = (
    *_OF_CAPTIONS,
    "datasets.folder_path",
    "datasets.default_caption",
    "datasets.num_repeats",
    "datasets.is_reg",
)
_SAMPLE_DEFAULTS = {"width": 512, "height": 512, "neg": "", "guidance_scale": 7, "sample_steps": 20}
_SAMPLE_OPTIONS = {f"--{letter}": letter for letter in "nwhsld"} | {
    "neg": "n",
    "width": "w",
    "height": "h",
    "sample_steps": "s",
    "guidance_scale": "l",
    "seed": "d",
    "--steps": "s",
    "--cfg": "l",
    "--seed": "d",
}


def is_its_own(tree: dict[str, Any]) -> bool:
    """Return whether a document is ai-toolkit's."""
    return isinstance(tree.get("config"), dict) and ("job" in tree or "process" in tree["config"])


def options_of(tree: dict[str, Any]) -> dict[str, Any]:
    """Return the options of a config's one process, under names such as "train.lr"."""
    name = str(tree["config"].get("name") or "imported")
    config = json.loads(json.dumps(tree["config"]).replace("[name]", json.dumps(name)[1:-1]))
    processes = as_tables(config.pop("process", None), "config.process")
    kinds = [str(process.pop("type", "") or tree.get("job")) for process in processes]
    for kind in kinds:
        if kind not in _TRAINERS:
            raise UserError(
                f"This config runs ai-toolkit's {kind[:80]}, which nbtrain lacks. Use one of the type sd_trainer.",
                code="unsupported_recipe",
            )
    if len(processes) != 1:
        raise UserError(
            f"This config has {len(processes)} items under config.process, and a job is one. Keep one of them.",
            code="invalid_recipe_layout",
        )
    [process] = processes
    options = config | process | {"name": name, "meta": tree.get("meta")}
    return documents.dotted(options, _SECTIONS)


def translate(recipe: Translation) -> None:
    """Fill in `recipe`, which has the `options_of` a config, as ai-toolkit would train."""
    recipe.names = NAMES
    has_network = any(name.startswith("network.") for name in recipe.said)
    has_embedding = any(name.startswith("embedding.") for name in recipe.said)
    model = _model(recipe, has_network, has_embedding)
    folder = recipe.text("training_folder") or "output"
    common.put_output(recipe, folder, recipe.text("name"), "training_folder", "name")
    if has_network:
        _adapter(recipe, model)
    if has_embedding:
        options = ("embedding.trigger", "embedding.tokens", "embedding.init_words")
        adapters.put_embedding(recipe, model, options, ("custom_embedding", 4))
    elif trigger := recipe.text("trigger_word"):
        recipe.put("trigger", trigger, "trigger_word")
    if "trigger" in recipe.settings:
        recipe.put("add_trigger", True, "trigger_word", how="as ai-toolkit does")
        recipe.put("keep_tags", 0)

    photos, has_class_images = _photos(recipe, model)
    _preservation(recipe, has_class_images)
    _rates(recipe, model)
    _schedule(recipe, _length(recipe, has_class_images))
    if recipe.is_on("train.ema_config.use_ema"):
        recipe.put("ema", True, "train.ema_config.use_ema")
        recipe.put_number("ema_decay", "train.ema_config.ema_decay", 0.999)
    common.put_clipping(recipe, "train.max_grad_norm")
    common.put_seed(recipe, "training_seed")
    common.put_hub_repo(recipe, "save.hf_repo_id", recipe.is_on("save.push_to_hub"))
    _previews(recipe, model)
    recipe.sort_the_rest()
    subsets.read_as_the_trainer(recipe, photos)


def _model(recipe: Translation, has_network: bool, has_embedding: bool) -> Model:
    """Set the model and the method. Raises `UserError` if nbtrain lacks either."""
    switched = [arch for name, arch in _ARCH_SWITCHES.items() if recipe.is_on(f"model.{name}")]
    arch = recipe.text("model.arch").partition(":")[0] or next(iter(switched), "sd1")
    if arch not in _FAMILIES:
        raise refusals.other_model(arch)
    for name, title in (("adapter", "an image adapter"), ("decorator", "a decorator"), ("slider", "a slider")):
        if recipe.is_on(name):
            raise refusals.other_method(title)

    if has_network:
        method = "lora"
    elif has_embedding:
        method = "embedding"
    else:
        method = "full"
    model = base_models.put_model(recipe, _FAMILIES[arch], method, "model.name_or_path")
    base_models.put_parts(recipe, model, ("model.vae_path",), ("model.te_name_or_path",))
    base_models.put_training_adapter(recipe, model, "model.assistant_lora_path")
    if model.is_flow:
        common.drop_all(recipe, "model.is_v_pred", "it is for Stable Diffusion only")
        if recipe.options.get("train.timestep_type", "sigmoid") == "sigmoid":
            recipe.take("train.timestep_type")
            recipe.put("timestep_shift", 1, "train.timestep_type")
    elif recipe.is_on("model.is_v_pred"):
        recipe.put("prediction_type", "v_prediction", "model.is_v_pred")
    return model


def _adapter(recipe: Translation, model: Model) -> None:
    kind = recipe.text("network.type").lower() or "lora"
    if kind == "dora":
        recipe.put("dora", True, "network.type")
    else:
        adapters.put_kind(recipe, "locon" if kind == "lycoris" else kind, "network.type")
    rank = recipe.number("network.rank", 0) or recipe.number("network.linear", 4)
    alpha = recipe.number("network.linear_alpha", recipe.number("network.alpha", 1))
    conv_rank = recipe.number("network.conv", 0)
    conv_alpha = recipe.number("network.conv_alpha", conv_rank)
    if adapters.is_lokr(recipe):
        recipe.put_number("lokr_factor", "network.lokr_factor", -1)
        if recipe.switch("network.lokr_full_rank", True):
            rank = adapters.FULL_RANK
            conv_rank = adapters.FULL_RANK

    alpha_name = "network.linear_alpha"
    if model.is_flow and alpha != rank:
        if alpha_name in recipe.said:
            recipe.drop(alpha_name, "ai-toolkit ignores it for a transformer, whose alpha is the rank")
        alpha = rank
        alpha_name = "network.linear"
    adapters.put_size(recipe, rank, alpha, ("network.linear", alpha_name))
    if conv_rank and model.spec.convolution_targets:
        adapters.put_size(recipe, conv_rank, conv_alpha, ("network.conv", "network.conv_alpha"), prefix="conv_")
    recipe.put("targets", "kohya")
    recipe.put_place("init_lora", "network.pretrained_lora_path")


def _photos(recipe: Translation, model: Model) -> tuple[list[Subset], bool]:
    """Set the photos and the class images. Return the subsets of photos, and whether there are class images."""
    data_sets = [documents.dotted(data_set, (), "datasets.") for data_set in recipe.tables("datasets")]
    of_class = [one for one in data_sets if not is_nothing(one.get("datasets.is_reg"))]
    photos = []
    for reader in recipe.add_data_sets([one for one in data_sets if one not in of_class], _OF_ONE_DATA_SET):
        if reader.number("datasets.num_frames", 1) > 1:
            raise refusals.other_method("on videos", "Use a recipe for pictures.")
        photos.append(_subset(recipe, reader))
    own_names = ("datasets.folder_path", "datasets.default_caption", "datasets.num_repeats")
    photos = subsets.put_subsets(recipe, photos, *own_names)

    controls = recipe.take("datasets.control_path") or []
    if not isinstance(controls, list):
        controls = [controls]
    numbered = [folder for folder in map(recipe.text, _CONTROLS) if folder]
    subsets.put_sources(recipe, model, numbered or list(map(str, controls)), "datasets.control_path", *_CONTROLS)
    if recipe.is_on("datasets.alpha_mask"):
        recipe.put("masks", "alpha", "datasets.alpha_mask")
    else:
        recipe.put_place("masks", "datasets.mask_path")
    if "masks" not in recipe.settings:
        recipe.take("datasets.mask_min_value")
    if not is_nothing(recipe.options.get("train.cache_text_embeddings")):
        common.drop_all(recipe, _VARY_CAPTIONS, "ai-toolkit ignores it with cache_text_embeddings")
    recipe.put("buckets", recipe.switch("datasets.buckets", True), "datasets.buckets")
    common.put_largest_resolution(recipe, model, "datasets.resolution")

    if of_class:
        first = Translation(of_class[0], recipe.folders)
        folder = first.text("datasets.folder_path")
        subsets.put_class(recipe, folder, first.text("datasets.default_caption"), "datasets.is_reg")
        common.put_prior(recipe, "train.reg_weight")
    if len(of_class) > 1:
        recipe.drop("the other data sets with is_reg", "the first one's class images serve for all; see concepts")
    return photos, bool(of_class)


def _subset(recipe: Translation, reader: Translation) -> Subset:
    """Return the subset whose options are in `reader`. It is a folder, or a JSON file of captions by path."""
    typed = reader.text("datasets.dataset_path", "datasets.folder_path") or "photos"
    file = recipe.find(typed)
    if file and file.suffix == ".json":
        records = documents.read_document(file)
        rows = as_tables(list(records.values()), file.name)
        captions = {path: str(row.get("caption", "")) for path, row in zip(records, rows, strict=True)}
        subset = subsets.of_listed_photos(recipe, captions)
    else:
        subset = Subset(recipe.place(typed, "images"), reads="subfolders")
    return replace(
        subset,
        prompt=_with_trigger(recipe, reader.text("datasets.default_caption")),
        repeats=max(1, round(reader.number("datasets.num_repeats", 1))),
        extension=reader.text("datasets.caption_ext") or "txt",
        options=_OF_CAPTIONS,
    )


def _with_trigger(recipe: Translation, text: str) -> str:
    """Return `text` with the trigger in place of [trigger], or with nothing there if the recipe has none."""
    return PLACEHOLDER.sub(lambda _: str(recipe.settings.get("trigger", "")), text).strip()


def _preservation(recipe: Translation, has_class_images: bool) -> None:
    """Turn differential output preservation into the prior teacher, which also asks the frozen base about the class."""
    name = "train.diff_output_preservation"
    if not recipe.is_on(name):
        return
    class_prompt = recipe.text(f"{name}_class")
    if has_class_images or not class_prompt or "sources" in recipe.settings:
        recipe.drop(name, "prior_teacher needs a class, and takes the place of class images; pairs have no prior")
        return
    recipe.put("class_prompt", class_prompt, f"{name}_class")
    recipe.put("prior_teacher", True, name)
    recipe.put("num_class_images", 0, name)
    common.put_prior(recipe, f"{name}_multiplier")


def _rates(recipe: Translation, model: Model) -> None:
    """Set the optimizer, the learning rates, and whether the text encoder is trained."""
    typed = recipe.text("train.optimizer") or "adamw"
    has_a_rate = optimizers.put_optimizer_with_options(recipe, typed, "train.optimizer", "train.optimizer_params")

    rate = recipe.number("train.lr", 1e-6)
    text_rate = recipe.number("train.text_encoder_lr", rate)
    own_name = "train.embedding_lr"
    if recipe.settings["method"] != "embedding":
        own_name = "train.unet_lr"
        adapters.require_denoiser(recipe.switch("train.train_unet", True), "train.train_unet")
        trains_text = recipe.is_on("train.train_text_encoder")
        adapters.put_text_encoder(recipe, model, trains_text, "train.train_text_encoder")
    rate = recipe.number(own_name, rate)
    if has_a_rate and recipe.settings.get("optimizer") == "prodigy" and rate < 0.1:
        recipe.put("learning_rate", 1, "train.lr", how="to which ai-toolkit raises it for this optimizer")
    elif has_a_rate:
        recipe.put("learning_rate", rate, "train.lr", own_name)
        optimizers.put_text_rate(recipe, text_rate, "train.text_encoder_lr")


def _length(recipe: Translation, has_class_images: bool) -> float:
    """Set the batch and everything that is counted in steps. Return how many updates one of ai-toolkit's steps is.

    With `gradient_accumulation_steps`, it counts each batch as a step. With class images, every other batch is theirs.
    """
    recipe.put_number("batch_size", "train.batch_size", 1)
    batches_in_step = max(1, recipe.number("train.gradient_accumulation", 1))
    steps_in_update = max(1, recipe.number("train.gradient_accumulation_steps", 1))
    accumulation_names = ("train.gradient_accumulation", "train.gradient_accumulation_steps")
    recipe.put("gradient_accumulation", batches_in_step * steps_in_update, *accumulation_names)
    scale = 1 / steps_in_update
    if has_class_images:
        scale /= 2

    steps = recipe.number("train.steps", 1000)
    how = ""
    if scale != 1:
        how = f"{steps} of ai-toolkit's see as many pictures"
    recipe.put("steps", math.ceil(steps * scale), "train.steps", how=how)
    for setting, name in (("checkpoint_every", "save.save_every"), ("preview_every", "sample.sample_every")):
        if every := recipe.number(name, 0):
            recipe.put(setting, math.ceil(every * scale), name)
    if recipe.is_on("train.disable_sampling"):
        recipe.put("preview_every", 0, "train.disable_sampling")
    return scale


def _schedule(recipe: Translation, scale: float) -> None:
    """Set the schedule. ai-toolkit's "linear" is torch's, which raises the rate and never lowers it."""
    name = "train.lr_scheduler"
    kind = recipe.text(name) or "constant"
    if kind in ("cosine", "cosine_with_restarts"):  # its first cycle lasts the whole run
        recipe.put("lr_schedule", "cosine", name)
    elif kind == "constant_with_warmup":
        recipe.put("lr_schedule", kind, name)
        warmup_name = f"{name}_params.num_warmup_steps"
        recipe.put("warmup_steps", round(recipe.number(warmup_name, 1000) * scale), warmup_name)
    else:
        recipe.put("lr_schedule", "constant", name)
        if kind != "constant":
            recipe.drop(name, f"nbtrain has no schedule like ai-toolkit's {kind[:40]}, so the rate is constant")


def _previews(recipe: Translation, model: Model) -> None:
    shared = {}
    for name, default in _SAMPLE_DEFAULTS.items():
        value = recipe.take(f"sample.{name}")
        shared[name] = default if value is None else value
    seed = recipe.number("sample.seed", 0)
    walks = recipe.is_on("sample.walk_seed")
    prompts = recipe.take("sample.prompts") or []
    if not isinstance(prompts, list):
        prompts = [prompts]
    items = recipe.tables("sample.samples") or [{"prompt": prompt} for prompt in prompts]

    samples = []
    for index, item in enumerate(items):
        own = {name: value for name, value in item.items() if name != "prompt" and value is not None}
        options = shared | {"seed": seed + index if walks else seed} | own
        samples.append(Sample.of(_with_trigger(recipe, str(item.get("prompt") or "")), options))
    name = "sample.samples" if "sample.samples" in recipe.said else "sample.prompts"
    put_previews(recipe, model, samples, _SAMPLE_OPTIONS, name)
