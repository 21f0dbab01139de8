"""Which model writes captions on this machine, in which precision, and roughly for how long."""

from __future__ import annotations

from dataclasses import dataclass

from nbtrain.core.errors import UserError
from nbtrain.core.files import GIB
from nbtrain.core.text import counted
from nbtrain.models.helpers import LARGE_CAPTIONER, SMALL_CAPTIONER, CaptionModel
from nbtrain.planning.hardware import Hardware
from nbtrain.planning.search import CUDA_CONTEXT_GIB, usual_precision
from nbtrain.planning.setup import Setup
from nbtrain.settings.job import Job

_SIDE = 512
_WORKING_GIB = 1.0
_ROOM_FOR_THE_LARGE_GIB = 6.0
# For a picture. The CPU's is SmolVLM-256M's, measured on one core and scaled; the others are guesses.
_SECONDS_PER_BILLION = {"cpu": 20.0, "mps": 3.0, "cuda": 0.8}
_TAGGER_SECONDS = 1.5


@dataclass(frozen=True)
class CaptionPlan:
    setup: Setup
    summary: str


def usual_model(machine: Hardware, job: Job) -> str:
    is_roomy = machine.device == "cuda" and _room_gib(machine, job) >= _ROOM_FOR_THE_LARGE_GIB
    return LARGE_CAPTIONER if is_roomy else SMALL_CAPTIONER


def plan(model: CaptionModel, machine: Hardware, job: Job, photos: int) -> CaptionPlan:
    def needs_gib(precision: str) -> float:
        return model.parameters * (4 if precision == "fp32" else 2) / GIB + _WORKING_GIB * bool(model.parameters)

    # Language models are trained in bf16, and can overflow in fp16, so that comes last.
    choices = {"bf16": ["bf16"], "fp16": ["fp32", "fp16"], "fp32": ["fp32", "bf16"]}[usual_precision(machine)]
    precision = next((one for one in choices if needs_gib(one) <= _room_gib(machine, job)), None)
    if precision is None:
        raise UserError(
            f"{model.name} does not fit on the {machine.name}: it needs {needs_gib(choices[-1]):.1f} GiB, and there is"
            f' room for {max(0, _room_gib(machine, job)):.1f}. Set caption_model = "{SMALL_CAPTIONER}", or make room.'
        )
    each = (
        _TAGGER_SECONDS if model.is_tagger else max(0.3, model.parameters / 1e9 * _SECONDS_PER_BILLION[machine.device])
    )
    where = "CPU" if model.is_tagger else f"{machine.name}, in {precision}"
    minutes = max(1, round(photos * each / 60))
    summary = f"{model.name} captions {counted(photos, 'photo')} on the {where}. That takes roughly {minutes} min."
    return CaptionPlan(Setup(_SIDE, "cpu" if model.is_tagger else machine.device, precision=precision), summary)


def _room_gib(machine: Hardware, job: Job) -> float:
    free = machine.free_gib - CUDA_CONTEXT_GIB * (machine.device == "cuda")
    return free if job.memory_limit == "auto" else min(free, job.memory_limit)
