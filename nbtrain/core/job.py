"""`Job`: every setting, once, with its default, range and help text."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from nbtrain.core import jobfile
from nbtrain.core.defaults import default, usual_values
from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import PRESETS
from nbtrain.core.families.spec import FamilySpec
from nbtrain.core.practice import practice_model
from nbtrain.core.text import as_stored, clean_location, is_windows_path, looks_like_hub_id, tidy
from nbtrain.core.validation import explain


def _location(value: Any) -> Any:
    return (clean_location(value) or None) if isinstance(value, str | os.PathLike) else value


def _text(value: Any) -> Any:
    return (tidy(value) or None) if isinstance(value, str) else value


def _choice(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return _choice(value)


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Location = Annotated[str, BeforeValidator(_location)]
OptionalLocation = Annotated[str | None, BeforeValidator(_location)]
OptionalText = Annotated[str | None, BeforeValidator(_text)]
Auto = Literal["auto"]
Choice = BeforeValidator(_choice)
Numeric = BeforeValidator(_not_a_switch)
Count = Annotated[int, Field(ge=1), Numeric]
Natural = Annotated[int, Field(ge=0), Numeric]
Positive = Annotated[float, Field(gt=0), Numeric]
Amount = Annotated[float, Field(ge=0), Numeric]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=1), Numeric]
Schedule = Literal["constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"]
Targets = Literal["attention", "attention_ff", "all"]
Tracker = Literal["tensorboard", "wandb", "trackio", "mlflow", "comet_ml"]
Precision = Literal["fp16", "bf16", "fp32"]
Optimizer = Literal["adamw", "adamw8bit", "paged_adamw8bit", "prodigy"]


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
    model: Location
    """`practice`, `sd15`, `sd21`, `sdxl`, `flux2-klein`, `flux1`, a Hub id, a diffusers folder or a single file."""
    images: OptionalLocation = None
    """The photos: a folder, a zip, parquet files or a Hub data set. Required unless there are `concepts`."""
    prompt: OptionalText = None
    """The caption for photos that have none, with a rare trigger word: "a photo of sks dog"."""
    output: Location
    """The run's folder."""
    method: Annotated[Literal["lora", "full"], Choice] = "lora"
    """`lora` trains a small adapter; `full` trains the whole model."""
    class_prompt: OptionalText = None
    """The prompt without the trigger word: "a photo of dog". Turns prior preservation on."""

    # Prior preservation
    prior_teacher: bool = False
    """On class images, match the frozen base's prediction. That needs far fewer of them. For LoRA only."""
    num_class_images: Count = Field(default_factory=default("num_class_images"))
    """Class images to train on. Default: 100 for LoRA, 200 for full, 24 for FLUX, 16 with `prior_teacher`."""
    class_images: OptionalLocation = None
    """Your own folder or zip of class images. It is never written to."""
    generate_class_images: bool = True
    """Make up a shortfall in `class_images` with the base model."""
    prior_weight: Amount = 1.0
    """The weight of the class images' loss."""
    class_guided_share: Annotated[Share, Numeric] = 1.0
    """The share of a class image's sampling steps, the first, that use guidance. The others cost half as much."""

    # Photos and captions
    resolution: Annotated[int, Field(ge=16, le=4096, multiple_of=8), Numeric] | None = None
    """The side of a square training picture, in pixels. Default: the base model's own; 512 for FLUX."""
    buckets: bool = True
    """Keep each photo's shape, at about the same area. Off crops every photo to a square."""
    flip: bool = False
    """Mirror half of the draws. Leave it off for faces and lettering."""
    caption_dropout: Annotated[float, Field(ge=0, lt=1), Numeric] = 0.0
    """The share of draws that are trained with an empty caption."""
    repeats: Count = 1
    """How often each photo of `images` is used in one epoch, beside those of `concepts`."""
    trigger: OptionalText = None
    """The word that each caption should hold. Default: taken from `prompt`."""
    concepts: tuple[Concept, ...] = ()
    """More things to teach, each with `images`, `prompt`, `class_prompt`, `class_images`, `trigger`, `repeats`."""
    captions: dict[str, str] = Field(default={})
    """Captions by file name, which overrule all others. The form keeps its edits here."""
    image_column: OptionalText = None
    """The column of a data set or caption table that holds the pictures or file names. Default: detected."""
    caption_column: OptionalText = None
    """The column that holds the captions. Default: detected."""
    split: str = "train"
    """The data set's split."""

    # What is trained
    rank: Annotated[int, Field(ge=1, le=1024), Numeric] = Field(default_factory=default("rank"))
    """The LoRA's rank. Default: 4; 16 for FLUX."""
    alpha: Positive = Field(default_factory=lambda job: float(job.get("rank", 1)))
    """The LoRA is scaled by alpha / rank. Default: the rank."""
    targets: Annotated[Targets, Choice] = "attention"
    """The layers to adapt: `attention` (q, k, v, out), `attention_ff` (feed-forward too), or `all`."""
    dora: bool = False
    """Train a DoRA: a LoRA that also learns the length of each weight's rows."""
    train_text_encoder: bool = False
    """Train the text encoder too."""
    init_lora: OptionalLocation = None
    """A LoRA file to start from, in the layout that nbtrain exports for this family."""
    ema: bool = False
    """Export a moving average of the weights."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] = 0.9999
    """The average's decay, which it approaches as training goes on."""

    # Optimisation
    steps: Count = Field(default_factory=default("steps"))
    """Optimizer updates. Default: 500 for LoRA, 400 for full, 800 with a class prompt."""
    batch_size: Count = Field(default_factory=default("batch_size"))
    """Subject photos in a batch, over all processes. Each brings one class image. Default: 1."""
    gradient_accumulation: Count = 1
    """Batches in one update."""
    optimizer: Annotated[Auto | Optimizer, Choice] = "auto"
    """`auto` starts from AdamW for LoRA and 8-bit AdamW for full. `prodigy` finds a LoRA's learning rate itself."""
    learning_rate: Rate = Field(default_factory=default("learning_rate"))
    """Default: 1e-4 for LoRA, 5e-6 for full, 1 for Prodigy."""
    text_encoder_learning_rate: Rate | None = None
    """Default: `learning_rate`."""
    lr_schedule: Annotated[Schedule, Choice] = "constant"
    """How the learning rate changes over the run."""
    warmup_steps: Natural | None = None
    """Updates over which the rate rises from zero. Default: none, or 5% of `steps` for `constant_with_warmup`."""
    weight_decay: Amount = 0.01
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """Gradients are clipped to this norm."""
    min_snr_gamma: Positive | None = None
    """Turns min-SNR loss weighting on; 5 is usual."""
    noise_offset: Annotated[Share, Numeric] = 0.0
    """Offset noise, for very dark or bright pictures; 0.05 to 0.1 is usual."""
    seed: Annotated[int, Field(ge=0, lt=2**63), Numeric] = 0
    """Decides the order of the photos and all noise."""

    # The base model
    revision: OptionalText = None
    """A branch, tag or commit of a Hub model."""
    family: Annotated[Literal["auto", "sd15", "sd21", "sdxl"], Choice] = "auto"
    """Overrides the family detected in a single file."""
    prediction_type: Annotated[Literal["auto", "epsilon", "v_prediction"], Choice] = "auto"
    """Overrides what the model is taken to predict."""
    config_from: OptionalLocation = None
    """A diffusers folder or Hub id that lends a single file its configs and tokenizers."""
    safety_checker: bool = True
    """Screen generated pictures with the base model's safety checker, if it has one."""

    # Previews and saves
    preview_every: Natural = 100
    """Steps between previews. 0 turns them off."""
    preview_prompts: Annotated[tuple[str, ...], BeforeValidator(_one_or_more)] = ()
    """Default: the prompt."""
    sample_steps: Annotated[int, Field(ge=1, le=999), Numeric] = Field(default_factory=default("sample_steps"))
    """Steps for class images, previews and samples. Default: 20 of DPM-Solver++; 28 of Euler for FLUX."""
    guidance: Amount = Field(default_factory=default("guidance"))
    """Their guidance scale. Default: 7.5; 4 for FLUX.2 klein; 3.5 for FLUX.1."""
    checkpoint_every: Natural = Field(default_factory=default("checkpoint_every"))
    """Steps between checkpoints; 0 saves by time alone. Default: 100 for LoRA, 0 for full."""
    checkpoint_minutes: Positive = Field(default_factory=default("checkpoint_minutes"))
    """The longest time between checkpoints. Default: 4 for LoRA, 15 for full."""
    mirror: Annotated[Auto | bool, Choice] = "auto"
    """Work on the local disk and copy to `output`. `auto` does so for Drive and other network mounts."""
    trackers: Annotated[tuple[Tracker, ...], BeforeValidator(_one_or_more)] = ()
    """Also log to `tensorboard` (in the run's `logs` folder), `wandb`, `trackio`, `mlflow` or `comet_ml`."""
    hub_repo: OptionalText = None
    """Where `run.push()` uploads to, as owner/name. Write access is checked before training."""

    # Hardware and memory: the planner decides whatever is left on `auto`
    device: Annotated[Literal["auto", "cuda", "mps", "cpu"], Choice] = "auto"
    """A full-size model runs on a CPU only if this says `cpu`."""
    processes: Annotated[Auto | Count, Choice] = "auto"
    """GPUs to train on. `auto` is one."""
    memory_limit: Annotated[Auto | Positive, Choice] = "auto"
    """GiB of tensors that one process may hold. `auto` is what the card has free."""
    precision: Annotated[Auto | Precision, Choice] = "auto"
    """`auto` is bf16 from compute capability 8, fp16 on older cards, and fp32 elsewhere."""
    quantize: Annotated[Literal["none", "nf4"], Choice] = "none"
    """`nf4` keeps a LoRA's frozen base in 4 bits. It changes the result a little, so the planner only proposes it."""
    attention: Annotated[Literal["auto", "sdpa", "xformers"], Choice] = "auto"
    """`auto` is torch's SDPA."""
    compile: bool = False
    """Run the blocks through `torch.compile`, from compute capability 8. If that fails, the job goes on without."""
    gradient_checkpointing: Annotated[Auto | bool | Share, Choice] = "auto"
    """Recompute blocks in the backward pass: true for all, false, or the share of blocks."""
    micro_batch: Annotated[Auto | Count, Choice] = "auto"
    """Images in one pass, class images included."""
    offload_optimizer: Annotated[Auto | bool, Choice] = "auto"
    """Keep the optimizer's state in host RAM."""
    offload_ema: Annotated[Auto | bool, Choice] = "auto"
    """Keep the moving average in host RAM."""
    shard_optimizer: Annotated[Auto | bool, Choice] = "auto"
    """Split the optimizer's state between the processes."""
    vae_tiling: Annotated[Auto | bool, Choice] = "auto"
    """Encode and decode pictures in tiles."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UserError(explain(error, type(self), Concept)) from None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.images and not self.concepts:
            raise ValueError('images: missing. Name the folder that holds your photos: images = "photos"')
        if self.class_images and not self.class_prompt:
            raise ValueError('class_images needs a class_prompt that describes them, such as "a photo of dog"')
        if self.class_prompt and self.class_prompt == self.prompt:
            raise ValueError('class_prompt equals prompt. Put a trigger word in prompt only: "a photo of sks dog"')
        if self.init_lora and self.method != "lora":
            raise ValueError('init_lora needs method = "lora". To go on from a full model, give its folder as model')
        if self.quantize != "none" and self.method != "lora":
            raise ValueError('quantize needs method = "lora": quantised weights cannot be trained')
        if self.prior_teacher and self.method != "lora":
            raise ValueError('prior_teacher needs method = "lora": a full fine-tune keeps no frozen base')
        if self.optimizer == "prodigy":
            if self.method == "full" or self.offload_optimizer is True or self.shard_optimizer is True:
                raise ValueError('prodigy is for method = "lora", with its state neither offloaded nor sharded')
            if self.text_encoder_learning_rate:
                raise ValueError("prodigy finds one rate for everything. Leave text_encoder_learning_rate out")
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a TOML job file. Its relative paths are relative to the file."""
        file = Path(clean_location(path)).absolute()
        settings = jobfile.read(file)
        try:
            return cls(**settings).anchored(file.parent)
        except UserError as error:
            raise UserError(f"{file}: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings that were given as a TOML job file, which means the same job wherever it is run from."""
        jobfile.write(Path(clean_location(path)).absolute(), self.anchored().given())

    def given(self) -> dict[str, Any]:
        """The settings that were not left to their defaults."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. Defaults that depend on them follow."""
        return type(self)(**(self.given() | changes))

    def for_family(self, family: FamilySpec) -> Self:
        """A copy with that family's defaults, for a model whose name did not tell its family."""
        usual = usual_values(self.model_dump(), family)
        unset = [name for name in family.defaults if name not in self.model_fields_set]
        return self.replace(**{name: usual[name] for name in unset if usual[name] != getattr(self, name)})

    def anchored(self, folder: Path | None = None) -> Self:
        """A copy whose paths are absolute, taken from `folder` or the working directory."""
        base = folder or Path.cwd()

        def anchor(settings: dict[str, Any]) -> dict[str, Any]:
            return settings | {key: _anchor(key, settings[key], base) for key in jobfile.PATH_KEYS & settings.keys()}

        settings = anchor(self.given())
        if self.concepts:
            settings["concepts"] = [anchor(concept) for concept in settings["concepts"]]
        return type(self)(**settings)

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
    def images_per_batch(self) -> int:
        """The most pictures in one batch, class images included."""
        return self.batch_size * (2 if self.preserves_prior else 1)


def _anchor(key: str, value: str, folder: Path) -> str:
    if key in ("model", "config_from") and (value.lower() in PRESETS or Path(value) == practice_model()):
        return value.lower() if value.lower() in PRESETS else "practice"
    if key in ("model", "config_from", "images") and looks_like_hub_id(value, folder):
        return value
    if os.name != "nt" and is_windows_path(value):
        raise UserError(
            f"{key} is the Windows path {value}, which this machine cannot see. Use a path on this machine."
        )
    path = Path(os.path.abspath(folder / value))
    return str(path if key == "output" else as_stored(path))
