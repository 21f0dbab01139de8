"""Choose the defaults that depend on other settings, on the base model or on the photos."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core.default_sources import DIFFUSERS_DREAMBOOTH, PRACTICE, Default, from_source
from nbtrain.core.families.catalog import preset_of
from nbtrain.core.families.spec import FamilySpec
from nbtrain.core.practice import PRACTICE_MARK
from nbtrain.settings import fast_recipe
from nbtrain.settings.methods import METHODS
from nbtrain.settings.objectives.catalog import objective_for
from nbtrain.settings.preview_spacing import default_spacing

Defaults = dict[str, Default]

SHARED: Defaults = {
    **from_source(
        DIFFUSERS_DREAMBOOTH,
        rank=4,
        targets="attention",
        batch_size=1,
        lr_schedule="constant",
        caption_dropout=0.0,
        source_dropout=0.0,
        prior_teacher=False,
        prior_every=1,
        stratified_timesteps=False,
        ema=False,
        embedding_vectors=0,
    ),
    **from_source("A1111's first settings", sampler="dpm++", sample_steps=20),
    **from_source("Stable Diffusion's pipeline in diffusers", guidance=7.5),
    **from_source("the model's own scheduler", timestep_shift="scheduler"),
}
WITH_PRIOR = from_source(DIFFUSERS_DREAMBOOTH, steps=800)
SPARSE_PRIOR = from_source("as good as in every step, on google/ddpm-cifar10-32", prior_every=4)
FOR_ZERO_TERMINAL_SNR = from_source("NoobAI v-pred's model card", sampler="euler", sample_steps=28, guidance=4.5)
# The practice model is a two-hundredth of the size, and learns at other rates.
FOR_PRACTICE = from_source(PRACTICE, rank=8, steps=400, num_class_images=64, guidance=3.0, sample_steps=12)

FULL_MATRIX = 1024
"""The rank at which a LoKr's large matrix is never split in two."""
USUAL_EPOCHS = 10
"""As in kohya's docs and hollowstrawberry's notebooks."""
MOST_USUAL_STEPS = 3000
"""ai-toolkit's default length."""


@dataclass(frozen=True)
class Facts:
    """What is known of a job's base model and photos. The more is known, the closer the defaults fit."""

    family: FamilySpec | None = None
    has_zero_terminal_snr: bool = False
    is_distilled: bool = False
    photos: int = 0
    photos_in_epoch: int = 0
    """The number of photos, counting their repeats."""


def choose_defaults(settings: Mapping[str, Any], facts: Facts) -> Defaults:
    """Return the default of every setting that depends on other `settings` or on the `facts`.

    Each layer overrules those above it, so a family's own value holds in every recipe.
    """
    model = settings.get("model", "")
    method = METHODS[settings.get("method", "lora")]
    practice = is_practice(model)
    is_fast = fast_recipe.applies(settings.get("recipe"), method.name)

    chosen = SHARED | method.defaults
    if _has_class_prompt(settings):
        chosen |= WITH_PRIOR
    # A weight that is given is meant for a prior in every step, as in the published recipe.
    if method.prior_may_be_sparse and not practice and "prior_weight" not in settings:
        chosen |= SPARSE_PRIOR
    if practice:
        chosen |= FOR_PRACTICE | from_source(PRACTICE, learning_rate=method.practice_rate)
    if is_fast:
        chosen |= fast_recipe.defaults(practice, facts.photos, chosen["rank"])
    if facts.family:
        chosen |= facts.family.defaults_for(facts.is_distilled)
    if settings.get("adapter") == "lokr":
        chosen |= from_source("ai-toolkit's LoKr", rank=FULL_MATRIX)
    if facts.has_zero_terminal_snr:
        chosen |= FOR_ZERO_TERMINAL_SNR
    chosen |= objective_for(settings).defaults(settings, facts.family, practice)

    values = {name: default.value for name, default in chosen.items()} | dict(settings)
    chosen |= _following_from(values, is_fast)
    if facts.photos_in_epoch:
        chosen["steps"] = _length(chosen["steps"], values, facts.photos_in_epoch, is_fast)
        values["steps"] = settings.get("steps", chosen["steps"].value)
    chosen["preview_every"] = default_spacing(values, _has_class_prompt(settings))
    return chosen


def facts_from_name(model: str) -> Facts:
    """Return what a preset's name or Hub id tells about the model, without a look at any file."""
    preset = preset_of(model)
    if preset is None:
        return Facts()
    return Facts(preset.spec, preset.scheduler.get("rescale_betas_zero_snr", False), preset.spec.names_turbo(model))


def default(name: str) -> Callable[[dict[str, Any]], Any]:
    """Return a pydantic default factory for the field `name`. `resolve` chooses again, once it knows more."""

    def factory(earlier_fields: dict[str, Any]) -> Any:
        facts = facts_from_name(earlier_fields.get("model", ""))
        return choose_defaults(earlier_fields, facts)[name].value

    return factory


def is_practice(model: str) -> bool:
    """Return whether `model` is the practice model, or a copy or fine-tune of it."""
    if model == "practice":
        return True
    try:
        return PRACTICE_MARK in Path(model, "model_index.json").read_text(encoding="utf-8")
    except (OSError, ValueError):
        return False


def _has_class_prompt(settings: Mapping[str, Any]) -> bool:
    return any(dict(owner).get("class_prompt") for owner in (settings, *settings.get("concepts", ())))


def _following_from(values: Mapping[str, Any], is_fast: bool) -> Defaults:
    """Return the defaults that are worked out from other settings' values."""
    every = values["prior_every"]
    chosen = {
        "alpha": Default(float(values["rank"]), "the rank, as in diffusers and ai-toolkit"),
        "keep_tags": Default(int(values.get("add_trigger", False)), "the tag that add_trigger adds"),
        "prior_weight": Default(math.sqrt(every), "the square root of prior_every; 1 is DreamBooth's"),
    }
    if values["prior_teacher"] and is_fast:
        chosen |= from_source(fast_recipe.SOURCE, num_class_images=0, prior_weight=fast_recipe.TEACHER_WEIGHT * every)
    elif values["prior_teacher"]:
        chosen |= from_source(PRACTICE, num_class_images=16)
    elif every > 1:
        count = max(1, values["num_class_images"] // every)
        chosen["num_class_images"] = Default(count, "so that each is seen as often as with the prior in every step")
    if values.get("optimizer") == "prodigy":
        chosen |= from_source("Prodigy's authors", learning_rate=1.0)
    return chosen


def _length(usual: Default, values: Mapping[str, Any], photos_in_epoch: int, is_fast: bool) -> Default:
    """Return the number of steps: the `usual` one, or more for a data set that is too large for it."""
    steps_in_epoch = photos_in_epoch / (values["batch_size"] * values.get("gradient_accumulation", 1))
    lengths = [usual, Default(math.ceil(steps_in_epoch), "one pass through the photos")]
    if not is_fast:
        steps = min(math.ceil(USUAL_EPOCHS * steps_in_epoch), MOST_USUAL_STEPS)
        reason = f"{USUAL_EPOCHS} epochs as in kohya's docs, up to ai-toolkit's {MOST_USUAL_STEPS:,} steps"
        lengths.append(Default(steps, reason))
    return max(lengths, key=lambda length: length.value)
