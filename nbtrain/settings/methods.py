"""`Method`: all that follows from training an adapter or the whole model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from nbtrain.core.default_sources import DIFFUSERS_DREAMBOOTH, NO_EFFECT_ON_WEIGHTS, Default, from_source

Layout = Literal["lora", "folder", "single_file"]


@dataclass(frozen=True)
class Method:
    """The capabilities and defaults of one value of `method`. Code asks for these, and never for the name."""

    name: str
    has_frozen_base: bool
    """Adapters are trained, over a base that stays as it is. Otherwise every weight is trained, in fp32."""
    has_small_state: bool
    """Checkpoints are cheap enough to keep for comparing, to mirror whole, and to export at every stop."""
    layouts: tuple[Layout, ...]
    """What a run can be exported as. Training writes the first."""
    file_layout: Layout
    """The layout that is one file, for a download."""
    optimizer: str
    """What `auto` starts from."""
    defaults: dict[str, Default]
    """The recipe that diffusers publishes for Stable Diffusion."""
    practice_rate: float
    sane_rates: tuple[float, float]
    """Outside these, a learning rate is more likely a mistake than a choice."""
    adapts_layers: bool = True
    """False if the denoiser stays just as it is."""
    prior_may_be_sparse: bool = False
    """Whether the prior has been shown to work as well in only some of the steps."""
    lighter: str | None = None
    """The method to propose when this one does not fit."""

    @property
    def usual_layout(self) -> Layout:
        """Return the layout that training exports."""
        return self.layouts[0]


LORA = Method(
    name="lora",
    has_frozen_base=True,
    has_small_state=True,
    layouts=("lora", "folder", "single_file"),
    file_layout="lora",
    optimizer="adamw",
    defaults={
        **from_source(DIFFUSERS_DREAMBOOTH, learning_rate=1e-4, steps=500, num_class_images=100),
        **from_source(NO_EFFECT_ON_WEIGHTS, checkpoint_every=100, keep_checkpoints=10, checkpoint_minutes=4.0),
    },
    practice_rate=3e-3,
    sane_rates=(1e-5, 5e-3),
    prior_may_be_sparse=True,
)
FULL = Method(
    name="full",
    has_frozen_base=False,
    has_small_state=False,
    layouts=("folder", "single_file"),
    file_layout="single_file",
    optimizer="adamw8bit",
    defaults={
        **from_source(DIFFUSERS_DREAMBOOTH, learning_rate=5e-6, steps=400, num_class_images=200),
        **from_source(NO_EFFECT_ON_WEIGHTS, checkpoint_every=0, keep_checkpoints=3, checkpoint_minutes=15.0),
    },
    practice_rate=2e-4,
    sane_rates=(1e-7, 5e-5),
    lighter="lora",
)
EMBEDDING = replace(
    LORA,
    name="embedding",
    adapts_layers=False,
    layouts=("lora",),
    defaults=LORA.defaults
    | from_source("diffusers' textual inversion example", learning_rate=2e-3, steps=3000)
    | from_source("kohya's guide to textual inversion", embedding_vectors=4),
    practice_rate=3e-2,
    sane_rates=(1e-4, 5e-2),
)
METHODS = {method.name: method for method in (LORA, FULL, EMBEDDING)}
