"""`Job`: every setting, once, with its default, range, help text and policy."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from nbtrain.core import fast_recipe, jobfile, pairs
from nbtrain.core.bars import say
from nbtrain.core.defaults import default, is_practice, usual_values
from nbtrain.core.errors import UserError
from nbtrain.core.families.spec import FamilySpec
from nbtrain.core.field_types import (
    Amount,
    AsNumber,
    Auto,
    Chance,
    Choice,
    Count,
    Layer,
    Location,
    Natural,
    Numeric,
    OneOrMore,
    Optimizer,
    OptionalLocation,
    OptionalText,
    Positive,
    Precision,
    Quality,
    Rank,
    Rate,
    SampleSteps,
    Scale,
    Schedule,
    Share,
    Side,
    Targets,
    Tracker,
)
from nbtrain.core.methods import METHODS, Method
from nbtrain.core.places import anchor
from nbtrain.core.policy import Group, PathKind, Policies, Policy, Resume
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import clean_location, with_trigger
from nbtrain.core.validation import explain

_MODEL = PathKind("base-model", takes_hub_id=True, takes_preset=True)
_PHOTOS = PathKind("photos", takes_hub_id=True, holds_pictures=True)
_CLASS_IMAGES = PathKind("class-images", holds_pictures=True)
_VAE = PathKind("vae", takes_hub_id=True)
_MASKS = PathKind("masks", holds_pictures=True, words=("auto", "alpha", "off", "masklabel", "-masklabel"))
_SOURCES = PathKind("sources", holds_pictures=True, words=("auto", "off"), takes_name=True)
_CAPTION_MODEL = PathKind("caption-model", takes_hub_id=True, words=("auto", "wd"))
_RUN = PathKind("run", is_created=True)
_LORA_FILE = PathKind("start.safetensors")


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Concept(_Settings):
    """One more thing to teach in the same job."""

    images: Location
    """Its photos: a folder, a zip or a data set."""
    prompt: OptionalText = None
    """The caption for its photos that have none."""
    class_prompt: OptionalText = None
    """Its class, if not the job's."""
    class_images: OptionalLocation = None
    """Your own pictures of that class."""
    trigger: OptionalText = None
    """The word that each of its captions should hold."""
    repeats: Count = 1
    """How often each of its photos is used in one epoch."""


class Job(_Settings):
    """Everything about one fine-tuning job. A job is frozen; `replace` makes a changed copy."""

    # What to teach
    model: Annotated[Location, Policy(Group.FIRST_SCREEN, Resume.BY_EFFECT, path=_MODEL, photos=True, pace=True)]
    """A preset such as `sd15`, a Hub id, a Civitai or other https link, a diffusers folder or a single file."""
    images: Annotated[OptionalLocation, Policy(Group.FIRST_SCREEN, Resume.BY_EFFECT, path=_PHOTOS, photos=True)] = None
    """The photos: a folder, a zip, parquet files or a Hub data set. Required unless there are `concepts`."""
    prompt: Annotated[OptionalText, Policy(Group.PROMPTS, Resume.FIXED, photos=True)] = None
    """The caption for photos that have none, with a rare trigger word: "a photo of sks dog"."""
    output: Annotated[Location, Policy(Group.SAVING, Resume.FREE, path=_RUN)]
    """The run's folder."""
    method: Annotated[Literal["lora", "full"], Choice, Policy(Group.TRAINING, Resume.FIXED, pace=True)] = "lora"
    """`lora` trains a small adapter; `full` trains the whole model, as pairs on a plain SD1.x base always do."""
    recipe: Annotated[Literal["classic", "fast"], Choice, Policy(Group.TRAINING, Resume.FIXED, pace=True)] = "classic"
    """Where a LoRA's other defaults come from. `classic` is the published recipe, and `fast` learns sooner."""
    class_prompt: Annotated[OptionalText, Policy(Group.PROMPTS, Resume.FIXED, photos=True, pace=True)] = None
    """The prompt without the trigger word: "a photo of dog". Turns prior preservation on."""

    # Pairs
    sources: Annotated[
        OptionalLocation, Policy(Group.PAIRS, Resume.BY_EFFECT, path=_SOURCES, photos=True, pace=True)
    ] = None
    """The before pictures of `images`: a folder or zip, a column, the ending of their names, `auto` or `off`."""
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
    """The prior's loss is taken once for this many photos. Default: 1; 4 if fast."""
    num_class_images: Annotated[Natural, Policy(Group.PROMPTS, Resume.FIXED)] = Field(
        default_factory=default("num_class_images")
    )
    """Class images to train on. Default: 100 for LoRA, 200 for full, 24 for transformers.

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
    keep_tags: Annotated[Natural, Policy(Group.CROPS, Resume.ADJUSTABLE)] = Field(
        default_factory=lambda job: int(job.get("add_trigger", False))
    )
    """How many of the first tags are neither shuffled nor dropped. Default: 1 with `add_trigger`, and else 0."""
    caption_tokens: Annotated[Literal[75, 150, 225], AsNumber, Policy(Group.CROPS, Resume.FIXED, text=True)] = 225
    """The most tokens of a caption or prompt that CLIP reads, 75 at a time. The transformers read about 500."""
    caption_model: Annotated[Location, Policy(Group.CROPS, Resume.FREE, path=_CAPTION_MODEL)] = "auto"
    """What `nbtrain.caption` writes with: `auto`, `wd` for booru tags, or an image-text model's Hub id or folder."""
    use_model_captions: Annotated[bool, Policy(Group.CROPS, Resume.BY_EFFECT, photos=True)] = True
    """Give photos without a caption of their own the one that `nbtrain.caption` wrote."""
    masks: Annotated[OptionalLocation, Policy(Group.CROPS, Resume.BY_EFFECT, path=_MASKS, photos=True)] = None
    """Where the subject is: `auto`, `alpha`, a folder or zip, or `off`. Default: masks that lie with the photos."""
    mask_background: Annotated[Share, Numeric, Policy(Group.CROPS, Resume.ADJUSTABLE)] = 0.0
    """The loss's weight outside a mask."""
    crop_to_subject: Annotated[bool, Policy(Group.CROPS, Resume.FIXED, photos=True)] = False
    """Crop each photo that has a mask to its subject, with a margin."""
    repeats: Annotated[Count, Policy(Group.CROPS, Resume.BY_EFFECT)] = 1
    """How often each photo of `images` is used in one epoch, beside those of `concepts`."""
    trigger: Annotated[OptionalText, Policy(Group.PROMPTS, Resume.FREE, photos=True)] = None
    """The word that each caption should hold. Default: taken from `prompt`."""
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
    """The column that holds the captions. Default: detected."""
    split: Annotated[str, Policy(Group.CROPS, Resume.BY_EFFECT, photos=True)] = "train"
    """The data set's split."""
    reading: Annotated[Literal[1, 2], Policy(Group.NO_FIELD, Resume.BY_EFFECT, photos=True)] = 2
    """The rules by which folders, captions and colours are read. A run keeps those that it began with."""

    # What is trained
    rank: Annotated[Rank, Policy(Group.TRAINING, Resume.FIXED)] = Field(default_factory=default("rank"))
    """The LoRA's rank. Default: 4; 16 for the transformers. If fast, at least 8 from 15 photos on, and 16 from 50."""
    alpha: Annotated[Positive, Policy(Group.TRAINING, Resume.FIXED)] = Field(
        default_factory=lambda job: float(job.get("rank", 1))
    )
    """The LoRA is scaled by alpha / rank. Default: the rank."""
    targets: Annotated[Targets, Choice, Policy(Group.TRAINING, Resume.FIXED)] = "attention"
    """The layers to adapt: `attention` (q, k, v, out), `attention_ff` (feed-forward too), `kohya`'s usual, or `all`."""
    conv_rank: Annotated[Rank | None, Policy(Group.TRAINING, Resume.FIXED)] = None
    """Also adapt a UNet's 3x3 convolutions, at this rank: a LoCon."""
    conv_alpha: Annotated[Positive | None, Policy(Group.TRAINING, Resume.FIXED)] = None
    """Their alpha. Default: the one that gives them the other layers' scale."""
    dora: Annotated[bool, Policy(Group.TRAINING, Resume.FIXED)] = False
    """Train a DoRA: a LoRA that also learns the length of each weight's rows."""
    train_text_encoder: Annotated[bool, Policy(Group.TRAINING, Resume.FIXED)] = False
    """Train the text encoder too."""
    init_lora: Annotated[OptionalLocation, Policy(Group.TRAINING, Resume.BY_EFFECT, path=_LORA_FILE)] = None
    """A LoRA to start from, in kohya's, diffusers' or peft's layout. It decides the layers and their ranks."""
    ema: Annotated[bool, Policy(Group.TRAINING, Resume.FIXED)] = Field(default_factory=default("ema"))
    """Export a moving average of the weights. Default: only if fast."""
    ema_decay: Annotated[float, Field(gt=0, lt=1), Policy(Group.TRAINING, Resume.ADJUSTABLE)] = 0.9999
    """The average's decay, which it approaches as training goes on."""

    # Optimisation
    steps: Annotated[Count, Policy(Group.TRAINING, Resume.LISTED)] = Field(default_factory=default("steps"))
    """Optimizer updates. Default: 500 for LoRA, 400 for full, 800 with a class prompt; if fast, 250 + 10 a photo."""
    epochs: Annotated[Positive | None, Policy(Group.TRAINING, Resume.FREE)] = None
    """In place of `steps`: how often training goes through the photos, with their repeats."""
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
    """Default: 1e-4 for LoRA, 4e-4 if fast, 5e-6 for full, 1 for Prodigy."""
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
    clip_skip: Annotated[Layer | None, Policy(Group.MODEL, Resume.FIXED, text=True)] = None
    """CLIP's layer, counted from the last as in A1111: 2 for most SD1 anime models. SDXL never takes the last."""
    config_from: Annotated[OptionalLocation, Policy(Group.MODEL, Resume.BY_EFFECT, path=_MODEL)] = None
    """A diffusers folder or Hub id that lends a single file its configs and tokenizers."""
    vae: Annotated[OptionalLocation, Policy(Group.MODEL, Resume.BY_EFFECT, path=_VAE)] = None
    """A VAE in place of the model's own, or for a file without one: a file, a folder, a Hub id or a link."""
    safety_checker: Annotated[bool, Policy(Group.SAVING, Resume.LISTED)] = True
    """Screen generated pictures with the base model's safety checker, if it has one."""

    # Previews and saves
    preview_every: Annotated[Natural, Policy(Group.SAVING, Resume.FREE)] = 100
    """Steps between previews. 0 turns them off."""
    preview_prompts: Annotated[tuple[str, ...], OneOrMore, Policy(Group.SAVING, Resume.FREE)] = ()
    """Default: the prompt."""
    preview_negative_prompt: Annotated[OptionalText, Policy(Group.SAVING, Resume.FREE)] = None
    """What previews steer away from."""
    sample_steps: Annotated[SampleSteps, Policy(Group.SAVING, Resume.LISTED)] = Field(
        default_factory=default("sample_steps")
    )
    """Steps for class images, previews and samples. Default: 20 of DPM-Solver++; 28 of Euler for the transformers."""
    guidance: Annotated[Amount, Policy(Group.SAVING, Resume.LISTED)] = Field(default_factory=default("guidance"))
    """Their guidance scale. Default: 7.5; 3.5 to 4.5 for the transformers, counted as in their own pipelines."""
    checkpoint_every: Annotated[Natural, Policy(Group.SAVING, Resume.FREE)] = Field(
        default_factory=default("checkpoint_every")
    )
    """Steps between checkpoints; 0 saves by time alone. Default: 100 for LoRA, 0 for full."""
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
    quantize: Annotated[Literal["none", "nf4"], Choice, Policy(Group.HARDWARE, Resume.FIXED)] = "none"
    """`nf4` keeps a LoRA's frozen base in 4 bits. It changes the result a little, so the planner only proposes it."""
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
            raise UserError(explain(error, type(self), Concept)) from None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        method = self.training_method
        if not self.images and not self.concepts:
            raise ValueError('images: missing. Name the folder that holds your photos: images = "photos"')
        if obstacle := pairs.obstacle(vars(self)):
            raise ValueError(obstacle)
        if self.class_images and not self.class_prompt:
            raise ValueError('class_images needs a class_prompt that describes them, such as "a photo of dog"')
        if self.class_prompt and self.class_prompt == self.prompt:
            raise ValueError('class_prompt equals prompt. Put a trigger word in prompt only: "a photo of sks dog"')
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("steps and epochs both say how long to train. Give only one")
        if self.crop_to_subject and (self.masks or "").lower() == "off":
            raise ValueError('crop_to_subject needs masks. Set masks = "auto", with mask_background = 1 to only crop')
        if self.init_lora and not method.has_frozen_base:
            raise ValueError('init_lora needs method = "lora". To go on from a full model, give its folder as model')
        if self.quantize != "none" and not method.has_frozen_base:
            raise ValueError('quantize needs method = "lora": quantised weights cannot be trained')
        if self.prior_teacher and not method.has_frozen_base:
            raise ValueError('prior_teacher needs method = "lora": a full fine-tune keeps no frozen base')
        if not self.num_class_images and not self.prior_teacher:
            raise ValueError("num_class_images: 0 needs prior_teacher = true. For no prior, leave class_prompt out")
        if self.optimizer == "muon" and not method.has_frozen_base:
            raise ValueError('muon is for method = "lora". Leave optimizer out for a full fine-tune')
        if self.optimizer == "adafactor":
            if method.has_frozen_base:
                raise ValueError('adafactor is for method = "full". Leave optimizer out for a LoRA')
            if not {self.micro_batch, self.processes} <= {"auto", 1} or self.offload_optimizer is True:
                raise ValueError(
                    "adafactor learns from one picture at a time, on one card, and has no state to offload. Leave"
                    " micro_batch, processes and offload_optimizer out"
                )
        if self.optimizer == "prodigy":
            if not method.has_small_state or self.offload_optimizer is True or self.shard_optimizer is True:
                raise ValueError('prodigy is for method = "lora", with its state neither offloaded nor sharded')
            if self.text_encoder_learning_rate:
                raise ValueError("prodigy finds one rate for everything. Leave text_encoder_learning_rate out")
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str], **changes: Any) -> Self:
        """Read a TOML job file. Its relative paths are relative to the file.

        `changes` overrule its settings, and None goes back to the default. Their paths start at the working directory.
        """
        file = Path(clean_location(path)).absolute()
        stored = jobfile.read(file, POLICIES)
        try:
            both = {name: value for name, value in merged(stored, changes).items() if value is not None}
            job = cls(**both)
            here = {name: value for name, value in job.given().items() if name in changes}
            return job.replace(**_anchored(here, Path.cwd())).anchored(file.parent)
        except UserError as error:
            raise UserError(f"{file}: {error}") from None

    @classmethod
    def from_recipe(cls, source: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Self:
        """The job that another trainer's command, config or LoRA describes, with a report of what became of it.

        A source is a file or the text itself, and is never run. `more` are for a data set file beside a config.
        """
        from nbtrain.recipes.importing import import_recipe

        imported = import_recipe(source, *more)
        say(imported.report())
        return cls(**imported.job.given())

    @classmethod
    def from_stored(cls, settings: dict[str, Any], given: Collection[str] = ()) -> Self:
        """The job that has all of `settings`, where those that are neither `given` nor unusual are defaults again."""
        values = dict(cls(**settings))

        def is_usual(name: str) -> bool:
            usual = cls.model_fields[name].get_default(call_default_factory=True, validated_data=values)
            return bool(values[name] == usual)

        unusual = {name for name in settings if name not in BEFORE_THEY_EXISTED and not is_usual(name)}
        job = cls(**{name: value for name, value in settings.items() if name in given or name in unusual})
        if job.is_fast:  # it shows what its photos led to, and a changed copy chooses anew
            job.model_fields_set.difference_update({"steps", "rank"} - set(given))
        return job

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings that were given as a TOML job file, which means the same job wherever it is run from."""
        jobfile.write(Path(clean_location(path)).absolute(), self.anchored().given(), POLICIES)

    def given(self) -> dict[str, Any]:
        """The settings that were not left to their defaults."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. Defaults that depend on them follow."""
        return type(self)(**merged(self.given(), changes))

    def for_family(self, family: FamilySpec) -> Self:
        """A copy with that family's defaults, for a model whose name did not tell its family."""
        usual = usual_values(self.model_dump(), family)
        names = {*family.defaults, *(pairs.SETTINGS if self.has_pairs else ())}
        unset = sorted(names - self.model_fields_set - ({"steps"} if self.epochs else set()))
        return self.replace(**{name: usual[name] for name in unset if usual[name] != getattr(self, name)})

    def for_photos(self, count: int) -> Self:
        """A copy with the steps and rank that its recipe chooses for that many photos. `for_family` comes first."""
        if not self.follows_photos:
            return self
        chosen = {} if self.epochs else {"steps": fast_recipe.steps_for(count, is_practice(self.model))}
        chosen |= {} if self.init_lora else {"rank": max(self.rank, fast_recipe.least_rank_for(count))}
        unset = chosen.keys() - self.model_fields_set
        return self.replace(**{name: chosen[name] for name in unset if chosen[name] != getattr(self, name)})

    def anchored(self, folder: Path | None = None) -> Self:
        """A copy whose paths are absolute, taken from `folder` or the working directory."""
        return type(self)(**_anchored(self.given(), folder or Path.cwd()))

    @property
    def training_method(self) -> Method:
        return METHODS[self.method]

    @property
    def is_fast(self) -> bool:
        """A full fine-tune has only the classic recipe."""
        return fast_recipe.applies(self.recipe, self.method)

    @property
    def follows_photos(self) -> bool:
        return self.is_fast and not {"steps", "rank"} <= self.model_fields_set

    @property
    def first_optimizer(self) -> str:
        """The planner may still put another form of AdamW in its place."""
        usual = fast_recipe.OPTIMIZER if self.is_fast else self.training_method.optimizer
        if usual == "adamw8bit" and self.has_pairs and is_practice(self.model):
            usual = "adamw"  # on a CPU, 8 bits would take half of the time
        return usual if self.optimizer == "auto" else self.optimizer

    @property
    def all_concepts(self) -> list[Concept]:
        """The job's own photos and its `concepts` as one list, with the job's class filled in."""
        own = [Concept(**{name: getattr(self, name) for name in Concept.model_fields})] if self.images else []
        inherited = {"class_prompt": self.class_prompt, "class_images": self.class_images}
        return own + [
            concept if concept.class_prompt else concept.model_copy(update=inherited) for concept in self.concepts
        ]

    @property
    def preserves_prior(self) -> bool:
        return bool(self.class_prompt or any(concept.class_prompt for concept in self.concepts))

    @property
    def has_pairs(self) -> bool:
        return pairs.are_wanted(vars(self))

    @property
    def source_folder(self) -> str | None:
        """Unless the sources lie with the pictures."""
        return self.sources if os.path.isabs(self.sources or "") and self.sources != self.images else None

    @property
    def source_word(self) -> str | None:
        """The column, subfolder or ending that marks the sources among the pictures."""
        is_a_word = self.sources and self.sources not in _SOURCES.words and not os.path.isabs(self.sources)
        return (self.sources or "").lower().strip("-_. ") if is_a_word else None

    @property
    def instruction(self) -> str | None:
        """The prompt. Pairs can do without one."""
        usual = "restore the picture" if self.degrade else "edit the picture"
        return self.prompt or (usual if self.has_pairs else None)

    @property
    def kept_every(self) -> int:
        """Steps between the checkpoints that stay for comparing. A full model's are too large, unless it has pairs."""
        return self.checkpoint_every if self.training_method.has_small_state or self.has_pairs else 0

    @property
    def varies_tags(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0

    @property
    def mask_folder(self) -> str | None:
        return None if self.masks is None or self.masks in _MASKS.words else self.masks

    @property
    def places_of_pictures(self) -> list[str]:
        """In an order that a run's kept copies rely on."""
        places = [place for concept in self.all_concepts for place in (concept.images, concept.class_images)]
        return [place for place in dict.fromkeys([*places, self.mask_folder, self.source_folder]) if place]

    def in_steps(self, photos_in_epoch: int) -> Self:
        """A copy that has its `epochs` as `steps`."""
        if not self.epochs:
            return self
        return self.replace(
            steps=math.ceil(self.epochs * photos_in_epoch / (self.batch_size * self.gradient_accumulation))
        )

    @property
    def images_per_batch(self) -> int:
        """The most pictures in one batch, class images included."""
        return self.batch_size + math.ceil(self.batch_size / self.prior_every) * self.preserves_prior

    @property
    def images_per_step(self) -> int:
        """The most pictures in one update."""
        photos = self.batch_size * self.gradient_accumulation
        return photos + math.ceil(photos / self.prior_every) * self.preserves_prior


POLICIES = Policies(Job)
"""A concept's fields go by the job's of the same name."""
BEFORE_THEY_EXISTED = {"reading": 1, "caption_tokens": 75}
"""What a run did that has no record of these settings, where that is not their default."""


def merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Of steps and epochs, the later one takes the other's place."""
    rivals = [other for name, other in (("steps", "epochs"), ("epochs", "steps")) if changes.get(name) is not None]
    return {name: value for name, value in settings.items() if name not in rivals} | changes


def _with_trigger_in_prompts(settings: dict[str, Any]) -> dict[str, Any]:
    trigger, prompts = settings.get("trigger"), settings.get("preview_prompts")
    if not isinstance(trigger, str) or settings.get("reading") == 1:
        return settings

    def filled(text: Any) -> Any:
        return with_trigger(text, trigger) if isinstance(text, str) else text

    changed = {"prompt": filled(settings.get("prompt"))} if "prompt" in settings else {}
    if prompts:
        changed["preview_prompts"] = (
            list(map(filled, prompts)) if isinstance(prompts, list | tuple) else filled(prompts)
        )
    return settings | changed


def _anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    return POLICIES.with_paths(settings, functools.partial(anchor, folder=folder))
