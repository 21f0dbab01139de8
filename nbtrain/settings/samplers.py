"""List the samplers by the names that image UIs give them, each with its scheduler in diffusers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator


@dataclass(frozen=True)
class SamplerSpec:
    """One sampler."""

    label: str
    """Its name in A1111."""
    scheduler: str
    """The name of its class in diffusers."""
    options: dict[str, Any] = field(default_factory=dict)
    """What it changes in the model's own scheduler config."""


_MULTISTEP = "DPMSolverMultistepScheduler"
_2M = {"algorithm_type": "dpmsolver++", "solver_type": "midpoint", "solver_order": 2}
_2M_SDE = _2M | {"algorithm_type": "sde-dpmsolver++"}
_KARRAS = {"use_karras_sigmas": True}
SAMPLERS = {
    "dpm++": SamplerSpec("DPM++ 2M", _MULTISTEP, _2M),
    "dpm++ 2m karras": SamplerSpec("DPM++ 2M Karras", _MULTISTEP, _2M | _KARRAS),
    "dpm++ 2m sde": SamplerSpec("DPM++ 2M SDE", _MULTISTEP, _2M_SDE),
    "dpm++ 2m sde karras": SamplerSpec("DPM++ 2M SDE Karras", _MULTISTEP, _2M_SDE | _KARRAS),
    "euler": SamplerSpec("Euler", "EulerDiscreteScheduler"),
    "euler a": SamplerSpec("Euler a", "EulerAncestralDiscreteScheduler"),
    "ddim": SamplerSpec("DDIM", "DDIMScheduler", {"clip_sample": False}),
    "unipc": SamplerSpec("UniPC", "UniPCMultistepScheduler"),
    "heun": SamplerSpec("Heun", "HeunDiscreteScheduler"),
    "lcm": SamplerSpec("LCM", "LCMScheduler"),
}
FLOW_SAMPLER = "euler"
"""The only sampler of the flow models."""
_OTHER_NAMES = {"dpm++ 2m": "dpm++", "euler ancestral": "euler a", "uni pc": "unipc"}


def _usual_name(value: Any) -> Any:
    """Accept A1111's "DPM++ 2M Karras" and ComfyUI's "dpmpp_2m" or "euler_ancestral"."""
    if not isinstance(value, str):
        return value
    words = value.lower().replace("_", " ").replace("dpmpp", "dpm++").split()
    name = " ".join(words)
    return _OTHER_NAMES.get(name, name)


SamplerName = Annotated[
    Literal[
        "dpm++",
        "dpm++ 2m karras",
        "dpm++ 2m sde",
        "dpm++ 2m sde karras",
        "euler",
        "euler a",
        "ddim",
        "unipc",
        "heun",
        "lcm",
    ],
    BeforeValidator(_usual_name),
]
