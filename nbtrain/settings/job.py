"""`Job`: every setting, once, with its default, range, help text and policy."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import clean_location, with_trigger
from nbtrain.settings import fast_recipe, jobfile
from nbtrain.settings.conflicts import LENGTHS, conflicts
from nbtrain.settings.defaults import default, is_practice
from nbtrain.settings.field_types import (
    AdapterName,
    Amount,
    AsNumber,
    Auto,
    Chance,
    Choice,
    Count,
    Layer,
    Location,
    Locations,
    MethodName,
    Natural,
    Numeric,
    OneOrMore,
    Optimizer,
    OptionalLocation,
    OptionalText,
    Positive,
    Precision,
    Quality,
    Quantize,
    Rank,
    Rate,
    SampleSteps,
    Scale,
    Schedule,
    Share,
    Side,
    Targets,
    Tracker,
    Trigger,
    as_list,
    as_trigger,
)
from nbtrain.settings.methods import METHODS, Method
from nbtrain.settings.objectives.catalog import objective_for
from nbtrain.settings.objectives.pairs import names_sources
from nbtrain.settings.objectives.spec import ObjectiveSpec
from nbtrain.settings.places import anchor
from nbtrain.settings.policy import Group, PathKind, Policies, Policy, Resume
from nbtrain.settings.samplers import SamplerName
from nbtrain.settings.validation import as_user_error

NO_TRIGGER = "off"
_MODEL = PathKind("base-model", takes_hub_id=True, takes_preset=True)
_PHOTOS = PathKind("photos", takes_hub_id=True, holds_pictures=True)
_CLASS_IMAGES = PathKind("class-images", holds_pictures=True)
_VAE = PathKind("vae", takes_hub_id=True)
_TEXT_ENCODER = PathKind("text-encoder", takes_hub_id=True)
_TRAINING_ADAPTER = PathKind("training-adapter.safetensors", takes_hub_id=True, words=("auto", "off"))
_MASKS = PathKind("masks", holds_pictures=True, words=("auto", "alpha", "off", "masklabel", "-masklabel"))
_SOURCES = PathKind("sources", holds_pictures=True, words=("auto", "off"), takes_name=True)
_CAPTION_MODEL = PathKind("caption-model", takes_hub_id=True, words=("auto", "wd"))
_RUN = PathKind("run", is_created=True)
_LORA_FILE = PathKind("start.safetensors")


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Concept(_Settings):
    """A further subject or style that the same job teaches, with its own photos and prompts."""

    images: Location
    """Its photos: a folder, a zip or a data set."""
    prompt: OptionalText = None
    """The caption for its photos that have none."""
    class_prompt: OptionalText = None
    """Its class, if not the job's."""
    class_images: OptionalLocation = None
    """Your own pictures of that class."""
    trigger: Trigger = None
    """The word that each of its captions should hold, or `off`."""
    repeats: Count = 1
    """How often each of its photos is used in one epoch."""


class Job(_Settings):
    """All the settings of one fine-tuning job.

    Pass the settings as keyword arguments. `model`, `images` and `output` are required, and so is `prompt` unless the
    photos have captions. An unknown, invalid or conflicting setting raises `UserError`. A job is frozen; `replace`
    makes a changed copy.
    """

    # `nbtrain.api` sets this for `from_recipe`. The recipe importers build jobs, so this module cannot import them.
    _recipe_reader: ClassVar[Callable[..., Job]]

    # What to teach
    model: Annotated[Location, Policy(Group.FIRST_SCREEN, Resume.BY_EFFECT, path=_MODEL, photos=True, pace=True)]
    """A preset such as `sd15`, a Hub id, a Civitai or other https link, a diffusers folder or a single file."""
    images: Annotated[OptionalLocation, Policy(Group.FIRST_SCREEN, Resume.BY_EFFECT, path=_PHOTOS, photos=True)] = None
    """The photos: a folder, a zip, parquet files or a Hub data set. Required unless there are `concepts`."""
    prompt: Annotated[OptionalText, Policy(Group.PROMPTS, Resume.FIXED, photos=True)] = None
    """The caption for photos that have none, with a rare trigger word: "a photo of sks dog"."""
    output: Annotated[Location, Policy(Group.SAVING, Resume.FREE, path=_RUN)]
    """The run's folder."""
    method: Annotated[MethodName, Choice, Policy(Group.TRAINING, Resume.FIXED, pace=True)] = "lora"
    """`lora` trains a small adapter, `embedding` only a new word, and `full` the whole model.

    Pairs on a plain SD1.x base are always trained whole."""
    recipe: Annotated[Literal["classic", "fast"], Choice, Policy(Group.TRAINING, Resume.FIXED, pace=True)] = "classic"
    """Where a LoRA's other defaults come from. `classic` follows the published recipe; `fast` learns sooner."""
    class_prompt: Annotated[OptionalText, Policy(Group.PROMPTS, Resume.FIXED, photos=True, pace=True)] = None
    """The prompt without the trigger word: "a photo of dog". Turns prior preservation on."""

    # Pairs
    sources: Annotated[Locations, Policy(Group.PAIRS, Resume.BY_EFFECT, path=_SOURCES, photos=True, pace=True)] = None
    """The before pictures of `images`: a folder or zip, a column, the ending of their names, `auto` or `off`.

    A list of them, or `person | jacket`, gives each picture several sources."""
    degrade: Annotated[Scale | None, Policy(Group.PAIRS, Resume.FIXED, photos=True, pace=True)] = None
    """In place of `sources`: make them by shrinking each picture this many times. 4 teaches 4x super-resolution."""
    degrade_blur: Annotated[Amount, Field(le=64), Policy(Group.PAIRS, Resume.FIXED, photos=True)] = 0.0
    """Also blur them, by a radius of up to this many pixels."""
    degrade_noise: Annotated[Amount, Field(le=255), Policy(Group.PAIRS, Resume.FIXED, photos=True)] = 0.0
    """Also add noise, with a deviation of up to this much of 255."""
    degrade_jpeg: Annotated[Quality | None, Policy(Group.PAIRS, Resume.FIXED, photos=True)] = None
    """Also compress them as JPEG, down to this quality."""
    held_out: Annotated[Natural | None, Policy(Group.PAIRS, Resume.FIXED)] = None
    """Pairs that are kept out of training, for previews and scores. Default: a tenth, from 1 to 8; none of under 5."""
    source_dropout: Annotated[Chance, Policy(Group.PAIRS, Resume.ADJUSTABLE)] = Field(
        default_factory=default("source_dropout")
    )
    """The share of draws with neither source nor caption, which `source_guidance` needs. Default: 0.05 for SD1.x."""
    source_guidance: Annotated[float, Field(ge=1), Numeric, Policy(Group.PAIRS, Resume.LISTED)] = 1.5
    """How closely a sample of SD1.x keeps to its source, where `guidance` is over 1."""

    # Prior preservation
    prior_teacher: Annotated[bool, Policy(Group.PROMPTS, Resume.ADJUSTABLE, pace=True)] = Field(
        default_factory=default("prior_teacher")
    )
    """Keep the class as the frozen base predicts it, which needs few class images or none. Default: only if fast."""
    prior_every: Annotated[Count, Policy(Group.PROMPTS, Resume.ADJUSTABLE, pace=True)] = Field(
        default_factory=default("prior_every")
    )
    """The prior's loss is taken once for this many photos. Default: 4 for a LoRA, and else 1.

    The classic recipe also has 1 on the practice model, and if `prior_weight` is given."""
    num_class_images: Annotated[Natural, Policy(Group.PROMPTS, Resume.FIXED)] = Field(
        default_factory=default("num_class_images")
    )
    """Class images to train on. Default: 100 for LoRA, 200 for full or 24 for transformers, over `prior_every`.

    With `prior_teacher`, 16, or 0 if fast.
    With 0 none are made: the teacher works on your own class images, or else on the photos."""
    class_images: Annotated[OptionalLocation, Policy(Group.PROMPTS, Resume.BY_EFFECT, path=_CLASS_IMAGES)] = None
    """Your own folder or zip of class images. It is never written to."""
    generate_class_images: Annotated[bool, Policy(Group.PROMPTS, Resume.FIXED)] = True
    """Have the base model draw what `class_images` lacks of `num_class_images`."""
    prior_weight: Annotated[Amount, Policy(Group.PROMPTS, Resume.ADJUSTABLE)] = Field(
        default_factory=default("prior_weight")
    )
    """The weight of the prior's loss. Default: the square root of `prior_every`; if fast, twice `prior_every`."""
    class_guided_share: Annotated[Share, Numeric, Policy(Group.PROMPTS, Resume.ADJUSTABLE)] = 1.0
    """The share of a class image's sampling steps, the first, that use guidance. The others cost half as much."""

    # Photos and captions
    resolution: Annotated[Side | None, Policy(Group.CROPS, Resume.BY_EFFECT, photos=True)] = None
    """The side of a square training picture, in pixels. Default: the base model's own; 512 for the transformers."""
    buckets: Annotated[bool, Policy(Group.CROPS, Resume.FIXED, photos=True)] = True
    """Keep each photo's shape, at about the same area. Off crops every photo to a square."""
    flip: Annotated[bool, Policy(Group.CROPS, Resume.FIXED)] = False
    """Mirror half of the draws. Leave it off for faces and lettering."""
    caption_dropout: Annotated[Chance, Policy(Group.CROPS, Resume.ADJUSTABLE)] = Field(
        default_factory=default("caption_dropout")
    )
    """The share of draws that are trained with an empty caption. Default: 0; 0.05 for pairs on SD1.x."""
    shuffle_tags: Annotated[bool, Policy(Group.CROPS, Resume.ADJUSTABLE)] = False
    """Vary the order of a caption's tags: its parts between commas."""
    tag_dropout: Annotated[Chance, Policy(Group.CROPS, Resume.ADJUSTABLE)] = 0.0
    """The chance that a tag is left out of a draw. The trigger's tag always stays."""
    add_trigger: Annotated[bool, Policy(Group.CROPS, Resume.BY_EFFECT, photos=True)] = False
    """Put the trigger word before each caption that lacks it."""
    keep_tags: Annotated[Natural, Policy(Group.CROPS, Resume.ADJUSTABLE)] = Field(default_factory=default("keep_tags"))
    """How many of the first tags are neither shuffled nor dropped. Default: 1 with `add_trigger`, and else 0."""
    caption_tokens: Annotated[Literal[75, 150, 225], AsNumber, Policy(Group.CROPS, Resume.FIXED, text=True)] = 225
    """The most tokens of a caption or prompt that CLIP reads, 75 at a time. The transformers read about 500."""
    caption_model: Annotated[Location, Policy(Group.CROPS, Resume.FREE, path=_CAPTION_MODEL)] = "auto"
    """What `nbtrain.caption` writes with: `auto`, `wd` for booru tags, or an image-text model's Hub id or folder."""
    use_model_captions: Annotated[Auto | bool, Choice, Policy(Group.CROPS, Resume.BY_EFFECT, photos=True)] = "auto"
    """Give photos without a caption the one that `nbtrain.caption` wrote. True also takes those of a run beside it."""
    caption_lines: Annotated[
        Literal["auto", "join", "separate"], Choice, Policy(Group.CROPS, Resume.BY_EFFECT, photos=True)
    ] = "auto"
    """Whether a caption file's lines `join` into one caption, or are `separate` ones. `auto` asks where in doubt."""
    kohya_folders: Annotated[Auto | bool, Choice, Policy(Group.CROPS, Resume.BY_EFFECT, photos=True)] = "auto"
    """Whether a folder such as `10_sks dog` gives repeats and a caption. `auto` asks unless that is plain."""
    masks: Annotated[OptionalLocation, Policy(Group.CROPS, Resume.BY_EFFECT, path=_MASKS, photos=True)] = None
    """Where the subject is: `auto`, `alpha`, a folder or zip, or `off`. Default: masks that lie with the photos."""
    mask_background: Annotated[Share, Numeric, Policy(Group.CROPS, Resume.ADJUSTABLE)] = 0.0
    """The loss's weight outside a mask."""
    crop_to_subject: Annotated[bool, Policy(Group.CROPS, Resume.FIXED, photos=True)] = False
    """Crop each photo that has a mask to its subject, with a margin."""
    repeats: Annotated[Count, Policy(Group.CROPS, Resume.BY_EFFECT)] = 1
    """How often each photo of `images` is used in one epoch, beside those of `concepts`."""
    trigger: Annotated[Trigger, Policy(Group.PROMPTS, Resume.FREE, photos=True)] = None
    """The word that each caption should hold, or `off`. Default: taken from `prompt`, if that leaves no doubt."""
    concepts: Annotated[tuple[Concept, ...], Policy(Group.NO_FIELD, Resume.BY_EFFECT, photos=True)] = ()
    """More things to teach, each with `images`, `prompt`, `class_prompt`, `class_images`, `trigger`, `repeats`."""
    captions: Annotated[dict[str, str], Policy(Group.NO_FIELD, Resume.BY_EFFECT, private=True, photos=True)] = Field(
        default={}
    )
    """Captions by file name, which overrule all others, as edited in the form. `2:a.png` is the second concept's."""
    excluded: Annotated[
        tuple[str, ...], OneOrMore, Policy(Group.NO_FIELD, Resume.BY_EFFECT, private=True, photos=True)
    ] = ()
    """Photos to leave out, named as in `captions`, or by their source. The form keeps those that you remove here."""
    image_column: Annotated[OptionalText, Policy(Group.CROPS, Resume.BY_EFFECT, photos=True)] = None
    """The column of a data set or caption table that holds the pictures or file names. Default: detected."""
    caption_column: Annotated[OptionalText, Policy(Group.CROPS, Resume.BY_EFFECT, photos=True)] = None
    """The column that holds the captions, or `off`. Default: the one with a caption's name, such as `text`."""
    split: Annotated[str, Policy(Group.CROPS, Resume.BY_EFFECT, photos=True)] = "train"
    """The data set's split."""

    # What is trained
    adapter: Annotated[AdapterName, Choice, Policy(Group.TRAINING, Resume.FIXED, pace=True)] = "lora"
    """The kind of adapter that `method = "lora"` trains: `lora`, or LyCORIS' `lokr` or `loha`."""
    lokr_factor: Annotated[int, Field(ge=-1), Numeric, Policy(Group.TRAINING, Resume.FIXED, pace=True)] = -1
    """The longest side of a LoKr's small matrix. A lower one gives more weights, and -1 the fewest."""
    rank: Annotated[Rank, Policy(Group.TRAINING, Resume.FIXED)] = Field(default_factory=default("rank"))
    """The LoRA's rank. Default: 4 for SD1.x and 2.x, 16 for SDXL, FLUX.1 and Qwen-Image, and else 32.

    For a LoKr it is 1024, which stands for full matrices."""
    alpha: Annotated[Positive, Policy(Group.TRAINING, Resume.FIXED)] = Field(default_factory=default("alpha"))
    """The LoRA is scaled by alpha / rank. Default: the rank."""
    targets: Annotated[Targets, Choice, Policy(Group.TRAINING, Resume.FIXED)] = Field(
        default_factory=default("targets")
    )
    """The layers to adapt: `attention` (q, k, v, out), `attention_ff` (feed-forward too), `kohya`'s usual, or `all`.

    Default: `attention`; `attention_ff` for SDXL and FLUX.3."""
    conv_rank: Annotated[Rank | None, Policy(Group.TRAINING, Resume.FIXED)] = None
    """Also adapt a UNet's 3x3 convolutions, at this rank: a LoCon."""
    conv_alpha: Annotated[Positive | None, Policy(Group.TRAINING, Resume.FIXED)] = None
    """Their alpha. Default: the one that gives them the other layers' scale."""
    dora: Annotated[bool, Policy(Group.TRAINING, Resume.FIXED)] = False
    """Train a DoRA: a LoRA that also learns the length of each weight's rows."""
    train_text_encoder: Annotated[bool, Policy(Group.TRAINING, Resume.FIXED)] = False
    """Train the text encoder too."""
    embedding_vectors: Annotated[Natural, Field(le=75), Policy(Group.TRAINING, Resume.FIXED)] = Field(
        default_factory=default("embedding_vectors")
    )
    """The vectors that are learned for the trigger word. Default: 4 for `embedding`, and none beside a LoRA."""
    embedding_start: Annotated[OptionalText, Policy(Group.TRAINING, Resume.FIXED)] = None
    """The word that those vectors start from, such as "dog". Default: the trigger as the model reads it now."""
    init_lora: Annotated[OptionalLocation, Policy(Group.TRAINING, Resume.BY_EFFECT, path=_LORA_FILE)] = None
    """A LoRA to start from, in kohya's, diffusers' or peft's layout. It decides the layers and their ranks."""
    ema: Annotated[bool, Policy(Group.TRAINING, Resume.FIXED)] = Field(default_factory=default("ema"))
    """Export a moving average of the weights. Default: only if fast."""
    ema_decay: Annotated[float, Field(gt=0, lt=1), Policy(Group.TRAINING, Resume.ADJUSTABLE)] = 0.9999
    """The average's decay, which it approaches as training goes on."""

    # Optimisation
    steps: Annotated[Count, Policy(Group.TRAINING, Resume.LISTED)] = Field(default_factory=default("steps"))
    """Optimizer updates. Default: 500 for LoRA, 400 for full, 800 with a class prompt, and more for many photos."""
    epochs: Annotated[Positive | None, Policy(Group.TRAINING, Resume.FREE)] = None
    """In place of `steps`: how often training goes through the photos, with their repeats."""
    minutes: Annotated[Positive | None, Policy(Group.TRAINING, Resume.FREE)] = None
    """In place of `steps`: how long the job may take, from its download to its file. The first steps are timed."""
    batch_size: Annotated[Count, Policy(Group.TRAINING, Resume.FIXED, pace=True)] = Field(
        default_factory=default("batch_size")
    )
    """Subject photos in a batch, over all processes. The prior's pictures come on top. Default: 1."""
    gradient_accumulation: Annotated[Count, Policy(Group.TRAINING, Resume.FIXED, pace=True)] = 1
    """Batches in one update."""
    optimizer: Annotated[Auto | Optimizer, Choice, Policy(Group.TRAINING, Resume.BY_EFFECT, switch=True)] = "auto"
    """`auto` starts from AdamW for LoRA, Muon if fast, and 8-bit AdamW for full. `prodigy` finds its own rate.

    `adafactor` fits a full fine-tune in little more than its weights. It learns differently, so it is only proposed.
    """
    learning_rate: Annotated[Rate, Policy(Group.TRAINING, Resume.ADJUSTABLE)] = Field(
        default_factory=default("learning_rate")
    )
    """Default: 1e-4 for LoRA, 4e-4 if fast, 2e-5 for Anima, 5e-6 for full, 1 for Prodigy."""
    text_encoder_learning_rate: Annotated[Rate | None, Policy(Group.TRAINING, Resume.ADJUSTABLE)] = None
    """Default: `learning_rate`."""
    lr_schedule: Annotated[Schedule, Choice, Policy(Group.TRAINING, Resume.ADJUSTABLE)] = Field(
        default_factory=default("lr_schedule")
    )
    """How the learning rate changes over the run. Default: `constant`; `linear` for a full fine-tune on pairs."""
    warmup_steps: Annotated[Natural | None, Policy(Group.TRAINING, Resume.ADJUSTABLE)] = None
    """Updates over which the rate rises from zero. Default: none, or 5% of `steps` for `constant_with_warmup`."""
    weight_decay: Annotated[Amount, Policy(Group.TRAINING, Resume.ADJUSTABLE)] = 0.01
    """The optimizer's decoupled weight decay."""
    max_grad_norm: Annotated[Positive, Policy(Group.TRAINING, Resume.ADJUSTABLE)] = 1.0
    """Gradients are clipped to this norm. With `adafactor`, each layer's is."""
    stratified_timesteps: Annotated[bool, Policy(Group.TRAINING, Resume.ADJUSTABLE)] = Field(
        default_factory=default("stratified_timesteps")
    )
    """Spread the noise levels of successive draws evenly, and not by chance. Default: only if fast."""
    timestep_shift: Annotated[Literal["scheduler"] | Positive, Choice, Policy(Group.TRAINING, Resume.ADJUSTABLE)] = (
        Field(default_factory=default("timestep_shift"))
    )
    """For the transformers: how far training leans toward high noise. Default: the `scheduler`'s; 2 for Z-Image.

    For Qwen-Image it is 1."""
    min_snr_gamma: Annotated[Positive | None, Policy(Group.TRAINING, Resume.ADJUSTABLE)] = None
    """Turns min-SNR loss weighting on; 5 is usual."""
    noise_offset: Annotated[Share, Numeric, Policy(Group.TRAINING, Resume.ADJUSTABLE)] = 0.0
    """Offset noise, for very dark or bright pictures; 0.05 to 0.1 is usual."""
    seed: Annotated[int, Field(ge=0, lt=2**63), Numeric, Policy(Group.TRAINING, Resume.FIXED)] = 0
    """Decides the order of the photos and all noise."""

    # The base model
    revision: Annotated[OptionalText, Policy(Group.MODEL, Resume.BY_EFFECT)] = None
    """A branch, tag or commit of a Hub model, or the number of a Civitai model's version."""
    family: Annotated[Literal["auto", "sd15", "sd21", "sdxl"], Choice, Policy(Group.MODEL, Resume.BY_EFFECT)] = "auto"
    """Overrides the family detected in a single file."""
    prediction_type: Annotated[
        Literal["auto", "epsilon", "v_prediction"], Choice, Policy(Group.MODEL, Resume.BY_EFFECT)
    ] = "auto"
    """Overrides what the model is taken to predict."""
    zero_terminal_snr: Annotated[bool, Policy(Group.MODEL, Resume.FIXED)] = False
    """End the noise schedule in pure noise, for a v-prediction model whose file does not say so."""
    clip_skip: Annotated[Layer | None, Policy(Group.MODEL, Resume.FIXED, text=True)] = None
    """CLIP's layer, counted from the last as in A1111: 2 for most SD1 anime models. SDXL never takes the last."""
    config_from: Annotated[OptionalLocation, Policy(Group.MODEL, Resume.BY_EFFECT, path=_MODEL)] = None
    """A diffusers folder or Hub id that lends a single file its configs, its tokenizers and any parts it lacks."""
    vae: Annotated[OptionalLocation, Policy(Group.MODEL, Resume.BY_EFFECT, path=_VAE)] = None
    """A VAE in place of the model's own, or for a file without one: a file, a folder, a Hub id or a link."""
    text_encoder: Annotated[Locations, Policy(Group.MODEL, Resume.BY_EFFECT, path=_TEXT_ENCODER)] = None
    """A transformer's text encoder, in place of the preset's: a file, a folder or a Hub id. FLUX.1 takes two."""
    training_adapter: Annotated[Location, Policy(Group.MODEL, Resume.FIXED, path=_TRAINING_ADAPTER)] = "auto"
    """A frozen LoRA under which a Turbo model trains: `auto` for the published one, a file, or `off` to do without."""
    safety_checker: Annotated[bool, Policy(Group.SAVING, Resume.LISTED)] = True
    """Screen generated pictures with the base model's safety checker, if it has one."""

    # Previews and saves
    preview_prompts: Annotated[tuple[str, ...], OneOrMore, Policy(Group.SAVING, Resume.FREE)] = ()
    """Each may end in kohya's `--n`, `--w`, `--h`, `--s`, `--l` and `--d`. Default: the prompt."""
    preview_negative_prompt: Annotated[OptionalText, Policy(Group.SAVING, Resume.FREE)] = None
    """What previews steer away from."""
    sampler: Annotated[SamplerName, Policy(Group.SAVING, Resume.LISTED)] = Field(default_factory=default("sampler"))
    """For class images, previews and samples. Default: `dpm++`; `euler` for NoobAI v-pred and the transformers."""
    sample_steps: Annotated[SampleSteps, Policy(Group.SAVING, Resume.LISTED)] = Field(
        default_factory=default("sample_steps")
    )
    """The sampler's steps. Default: 20; 28 for NoobAI v-pred and most transformers; 8 for a Turbo."""
    guidance: Annotated[Amount, Policy(Group.SAVING, Resume.LISTED)] = Field(default_factory=default("guidance"))
    """Its guidance scale, counted as in the model's own pipeline. Default: 7.5 for SD1.x and 2.x; else 1 to 5."""
    preview_every: Annotated[Natural, Policy(Group.SAVING, Resume.FREE)] = Field(
        default_factory=default("preview_every")
    )
    """Steps between previews. 0 turns them off. Default: 100, or more so that they are at most a tenth of the work."""
    checkpoint_every: Annotated[Natural, Policy(Group.SAVING, Resume.FREE)] = Field(
        default_factory=default("checkpoint_every")
    )
    """Steps between checkpoints; 0 saves by time alone. Default: 100 for LoRA, 0 for full."""
    keep_checkpoints: Annotated[Literal["all"] | Count, Choice, Policy(Group.SAVING, Resume.LISTED)] = Field(
        default_factory=default("keep_checkpoints")
    )
    """The most to keep, evenly spread, beside the best and the last two; or `all`. Default: 10 for LoRA, 3 for full."""
    checkpoint_minutes: Annotated[Positive, Policy(Group.SAVING, Resume.FREE)] = Field(
        default_factory=default("checkpoint_minutes")
    )
    """The longest time between checkpoints. Default: 4 for LoRA, 15 for full."""
    mirror: Annotated[Auto | bool, Choice, Policy(Group.SAVING, Resume.FREE)] = "auto"
    """Work on the local disk and copy to `output`. `auto` does so for Drive and other network mounts."""
    trackers: Annotated[tuple[Tracker, ...], OneOrMore, Policy(Group.SAVING, Resume.FREE)] = ()
    """Also log to `tensorboard` (in the run's `logs` folder), `wandb`, `trackio`, `mlflow` or `comet_ml`."""
    tags_in_file: Annotated[bool, Policy(Group.SAVING, Resume.FREE)] = False
    """Write the captions' most common tags into the LoRA file, where A1111 shows them to anyone who has the file."""
    hub_repo: Annotated[OptionalText, Policy(Group.SAVING, Resume.FREE)] = None
    """Where `run.push()` uploads to, as owner/name. Write access is checked before training."""

    # Hardware and memory: the planner decides whatever is left on `auto`
    device: Annotated[Literal["auto", "cuda", "mps", "cpu"], Choice, Policy(Group.HARDWARE, Resume.FREE)] = "auto"
    """A full-size model runs on a CPU only if this says `cpu`."""
    processes: Annotated[Auto | Count, Choice, Policy(Group.HARDWARE, Resume.FREE, per_machine=True)] = "auto"
    """GPUs to train on. `auto` is one."""
    memory_limit: Annotated[Auto | Positive, Choice, Policy(Group.HARDWARE, Resume.FREE)] = "auto"
    """GiB of tensors that one process may hold. `auto` is what the card has free."""
    precision: Annotated[Auto | Precision, Choice, Policy(Group.HARDWARE, Resume.FREE, switch=True)] = "auto"
    """`auto` is bf16 from compute capability 8, fp16 on older cards, and fp32 elsewhere."""
    quantize: Annotated[Quantize, Choice, Policy(Group.HARDWARE, Resume.FIXED)] = "auto"
    """A LoRA's frozen base: `none` (16 bits), `stored` (as its file has it) or `nf4`. `auto` is `nf4` only to fit."""
    int8_products: Annotated[Auto | bool, Choice, Policy(Group.HARDWARE, Resume.FREE, pace=True)] = "auto"
    """Multiply in int8 where the base is stored so, if the gradient stays right. `auto` does if a card gains by it."""
    attention: Annotated[
        Literal["auto", "sdpa", "xformers"], Choice, Policy(Group.HARDWARE, Resume.FREE, per_machine=True)
    ] = "auto"
    """`auto` is torch's SDPA."""
    compile: Annotated[bool, Policy(Group.HARDWARE, Resume.FREE)] = False
    """Run the blocks through `torch.compile`, from compute capability 8. If that fails, the job goes on without."""
    gradient_checkpointing: Annotated[Auto | bool | Share, Choice, Policy(Group.HARDWARE, Resume.FREE, switch=True)] = (
        "auto"
    )
    """Recompute blocks in the backward pass: true for all, false, or the share of blocks."""
    micro_batch: Annotated[Auto | Count, Choice, Policy(Group.HARDWARE, Resume.FREE, switch=True)] = "auto"
    """Images in one pass, class images included."""
    offload_optimizer: Annotated[Auto | bool, Choice, Policy(Group.HARDWARE, Resume.FREE, switch=True)] = "auto"
    """Keep the optimizer's state in host RAM."""
    offload_ema: Annotated[Auto | bool, Choice, Policy(Group.HARDWARE, Resume.FREE, switch=True)] = "auto"
    """Keep the moving average in host RAM."""
    shard_optimizer: Annotated[Auto | bool, Choice, Policy(Group.HARDWARE, Resume.FREE, switch=True)] = "auto"
    """Split the optimizer's state between the processes."""
    vae_tiling: Annotated[Auto | bool, Choice, Policy(Group.HARDWARE, Resume.FREE, switch=True)] = "auto"
    """Encode and decode pictures in tiles."""

    def __init__(self, /, **settings: Any) -> None:
        refuse_tokens(settings)
        try:
            super().__init__(**_with_trigger_in_prompts(settings))
        except ValidationError as error:
            raise as_user_error(error, type(self), Concept) from None
        self._require_photos()
        for setting, message in conflicts(vars(self), self.model_fields_set):
            raise UserError.about(setting, f"{message}.")

    def _require_photos(self) -> None:
        if not self.images and not self.concepts:
            raise UserError.about(
                "images", 'images: missing. Name the folder that holds your photos: images = "photos".'
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str], **changes: Any) -> Self:
        """Read the TOML job file at `path`, and return its job with absolute paths.

        Relative paths in the file start at the file's folder. `changes` overrule the file's settings, and None resets
        one to its default. Relative paths in `changes` start at the working directory. Raises `UserError` if the file
        cannot be read or does not describe a valid job.
        """
        file = Path(clean_location(path)).absolute()
        if file.is_dir():
            raise UserError(
                f"{file} is a folder, and not a job file. For a folder of photos, write a job file that names it as"
                " images, with a model, a prompt and an output.",
                code="job_file_is_a_folder",
            )
        stored = read_settings(file)
        try:
            settings = {name: value for name, value in merged(stored, changes).items() if value is not None}
            job = cls(**settings)
            changed = {name: value for name, value in job.given().items() if name in changes}
            job = job.replace(**_anchored(changed, Path.cwd()))
            return job.anchored(file.parent)
        except UserError as error:
            raise UserError(f"{file}: {error}", error.findings, code=error.code) from None

    @classmethod
    def from_recipe(cls, source: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Self:
        """Return a job made from another trainer's command, config or LoRA, and print what became of each setting.

        `source` is a file or the text itself, and is never run. `more` are further sources, such as the data set file
        that goes with a config. Raises `UserError` if they hold no recipe that nbtrain can train.
        """
        return cls(**Job._recipe_reader(source, *more).given())

    @classmethod
    def from_stored(cls, settings: dict[str, Any], given: Collection[str] = ()) -> Self:
        """Rebuild a job from all of its stored `settings`, including those that were defaults.

        `given` names the settings that the user set. Only those carry over when `replace` makes a copy.
        """
        job = cls(**settings)
        job.model_fields_set.intersection_update(given)
        return job

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings that were given to a TOML job file at `path`, replacing any file there.

        Paths inside the file's folder are written relative to it, and others are absolute. So the file means the same
        job from any working directory.
        """
        jobfile.write(Path(clean_location(path)).absolute(), self.anchored().given(), POLICIES)

    def given(self) -> dict[str, Any]:
        """Return the settings that were not left to their defaults, as a dict of JSON values."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy of the job with the settings in `changes`.

        Defaults that depend on them are chosen again. Setting one of `steps`, `epochs` and `minutes` clears the
        other two.
        """
        return type(self)(**merged(self.given(), changes))

    def without(self, *names: str) -> Self:
        """Return a copy in which the settings called `names` are left to their defaults."""
        kept = self.model_dump(mode="json", exclude=set(names), exclude_unset=True, exclude_none=True)
        return type(self)(**kept)

    def with_values(self, values: dict[str, Any]) -> Self:
        """Return a copy whose settings have these `values`. A setting that has its value by default stays a default."""
        job = self
        # A change can move the default of another of the settings, which then has to be set too.
        while True:
            differing = {name: value for name, value in values.items() if getattr(job, name) != value}
            if not differing:
                return job
            job = job.replace(**differing)
            values = {name: value for name, value in values.items() if name not in differing}

    def anchored(self, folder: Path | None = None) -> Self:
        """Return a copy whose paths are absolute. Relative ones start at `folder`, or else at the working directory."""
        return type(self)(**_anchored(self.given(), folder or Path.cwd()))

    @property
    def training_method(self) -> Method:
        """Return the `Method` that describes the job's `method`."""
        return METHODS[self.method]

    @property
    def trains_through_text(self) -> bool:
        """Return whether the text encoders run in every step, since they or an embedding are trained."""
        return self.train_text_encoder or self.embedding_vectors > 0

    @property
    def is_fast(self) -> bool:
        """Return whether the job uses the fast recipe. A full fine-tune never does."""
        return fast_recipe.applies(self.recipe, self.method)

    @property
    def first_optimizer(self) -> str:
        """Return the optimizer that planning starts from. The planner may choose another form of AdamW to fit."""
        if self.optimizer != "auto":
            return self.optimizer
        if self.is_fast:
            return fast_recipe.OPTIMIZER
        return self.objective.optimizer(self.training_method.optimizer, is_practice(self.model))

    @property
    def all_concepts(self) -> list[Concept]:
        """Return the job's own photos and its `concepts` as one list. Each inherits the prompts that it leaves out."""
        found = []
        if self.images:
            found.append(Concept(**{name: getattr(self, name) for name in Concept.model_fields}))
        for concept in self.concepts:
            inherited: dict[str, str | None] = {}
            if not concept.class_prompt:
                inherited |= {"class_prompt": self.class_prompt, "class_images": self.class_images}
            if not (concept.prompt or concept.trigger):
                inherited |= {"prompt": self.prompt, "trigger": self.trigger}
            elif not (concept.trigger or self.images):  # the job's trigger has no other photos to be about
                inherited["trigger"] = self.trigger
            found.append(concept.model_copy(update=inherited))
        return found

    @property
    def preserves_prior(self) -> bool:
        """Return whether prior preservation is on, which any class prompt turns on."""
        return bool(self.class_prompt or any(concept.class_prompt for concept in self.concepts))

    @property
    def objective(self) -> ObjectiveSpec:
        """Return what the job teaches: a subject, or an edit from pairs."""
        return objective_for(vars(self))

    @property
    def has_source_files(self) -> bool:
        """Return whether each picture comes with a source picture, as `sources` says."""
        return names_sources(self.sources)

    @property
    def first_source(self) -> str | None:
        """Return the first of `sources`, which gives the picture that is edited."""
        return next(iter(as_list(self.sources)), None)

    @property
    def further_sources(self) -> list[str]:
        """Return the rest of `sources`, which give the pictures that an edit refers to."""
        return as_list(self.sources)[1:]

    @property
    def source_folder(self) -> str | None:
        """Return the absolute path of the first sources, or None unless they have a folder or zip of their own."""
        first = self.first_source
        if first and os.path.isabs(first) and first != self.images:
            return first
        return None

    @property
    def source_word(self) -> str | None:
        """Return the column, subfolder or name ending that marks the first sources among the pictures, or None."""
        return source_word(self.first_source)

    @property
    def text_encoders(self) -> list[str]:
        """Return the places that `text_encoder` names."""
        return as_list(self.text_encoder)

    @property
    def instruction(self) -> str | None:
        """Return the prompt, or else the objective's general instruction, if it has one."""
        return self.prompt or self.objective.instruction(vars(self))

    @property
    def kept_every(self) -> int:
        """Return the steps between the checkpoints that are kept for comparing, or 0 if none are.

        A full model's checkpoints are large, so they are kept only where right answers tell the best one.
        """
        if self.training_method.has_small_state or self.objective.has_right_answers:
            return self.checkpoint_every
        return 0

    @property
    def varies_tags(self) -> bool:
        """Return whether a caption's tags are shuffled or dropped during training."""
        return self.shuffle_tags or self.tag_dropout > 0

    @property
    def mask_folder(self) -> str | None:
        """Return the folder or zip of masks, or None if `masks` is unset or a word such as `auto`."""
        if self.masks in _MASKS.words:
            return None
        return self.masks

    @property
    def places_of_pictures(self) -> list[str]:
        """Return each place that the job reads photos, class images, masks or sources from, once."""
        # A run's kept copies rely on this order.
        places: list[str | None] = []
        for concept in self.all_concepts:
            places += [concept.images, concept.class_images]
        places += [self.mask_folder, self.source_folder]
        places += [place for place in self.further_sources if os.path.isabs(place)]
        return [place for place in dict.fromkeys(places) if place]

    def in_steps(self, photos_in_epoch: int) -> Self:
        """Return the job with any `epochs` converted to `steps`. `photos_in_epoch` counts the photos with repeats."""
        if not self.epochs:
            return self
        photos_per_step = self.batch_size * self.gradient_accumulation
        return self.replace(steps=math.ceil(self.epochs * photos_in_epoch / photos_per_step))

    @property
    def images_per_batch(self) -> int:
        """Return the most pictures in one batch, class images included."""
        return self._with_class_images(self.batch_size)

    @property
    def images_per_step(self) -> int:
        """Return the most pictures in one optimizer update, class images included."""
        return self._with_class_images(self.batch_size * self.gradient_accumulation)

    def _with_class_images(self, photos: int) -> int:
        if not self.preserves_prior:
            return photos
        return photos + math.ceil(photos / self.prior_every)


class ModelJob(Job):
    """The settings for loading, tracing or sampling a model, where there are no photos and no run."""

    output: str = ""

    def __init__(self, /, **settings: Any) -> None:  # so that type checkers take a path for a place, as for a `Job`
        super().__init__(**settings)

    def _require_photos(self) -> None:
        """Accept a job without photos."""


POLICIES = Policies(Job)
"""Each setting's policy. A concept's field has the policy of the job's field of the same name."""


def source_word(source: str | None) -> str | None:
    """Return the column, subfolder or name ending that one of `sources` stands for, or None if it is no such word."""
    if not source or source in _SOURCES.words or os.path.isabs(source):
        return None
    return source.lower().strip("-_. ")


def read_settings(file: Path) -> dict[str, Any]:
    """Return the settings in a job file, as they were typed."""
    settings = jobfile.read(file, POLICIES)
    settings.pop("reading", None)  # stored job files may have it: it chose between two readers of the photos
    return settings


def merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` updated with `changes`. A change of `steps`, `epochs` or `minutes` removes the other two."""
    if any(changes.get(name) is not None for name in LENGTHS):
        settings = {name: value for name, value in settings.items() if name not in LENGTHS}
    return settings | changes


def _with_trigger_in_prompts(settings: dict[str, Any]) -> dict[str, Any]:
    """Replace [trigger] in the prompt and the preview prompts, whose types have not been validated yet."""
    trigger = as_trigger(settings.get("trigger"))
    if not isinstance(trigger, str) or trigger == NO_TRIGGER:
        return settings

    def filled(text: Any) -> Any:
        if isinstance(text, str):
            return with_trigger(text, trigger)
        return text

    settings = dict(settings)
    if "prompt" in settings:
        settings["prompt"] = filled(settings["prompt"])
    previews = settings.get("preview_prompts")
    if isinstance(previews, list | tuple):
        settings["preview_prompts"] = [filled(prompt) for prompt in previews]
    elif previews:
        settings["preview_prompts"] = filled(previews)
    return settings


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    return POLICIES.with_paths(settings, functools.partial(anchor, folder=folder))
