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
# Seconds for a picture, per billion parameters. The CPU's is scaled from SmolVLM-256M on one core.
# The others are guesses.
_SECONDS_PER_BILLION = {"cpu": 20.0, "mps": 3.0, "cuda": 0.8}
_TAGGER_SECONDS = 1.5
# The precisions to try, by the machine's usual one. Language models can overflow in fp16, so that comes last.
_PRECISIONS = {"bf16": ["bf16"], "fp16": ["fp32", "fp16"], "fp32": ["fp32", "bf16"]}


@dataclass(frozen=True)
class CaptionPlan:
    """How the worker runs a caption model, and a sentence that tells the user."""

    setup: Setup
    summary: str


def usual_model(machine: Hardware, job: Job) -> str:
    """Return the caption model for `auto`: the large one if a CUDA card has room for it, and else the small one."""
    if machine.device == "cuda" and _room_gib(machine, job) >= _ROOM_FOR_THE_LARGE_GIB:
        return LARGE_CAPTIONER
    return SMALL_CAPTIONER


def plan(model: CaptionModel, machine: Hardware, job: Job, photos: int) -> CaptionPlan:
    """Choose a device and a precision for captioning this many photos. Raises `UserError` if the model does not fit."""
    room = _room_gib(machine, job)
    for precision in _PRECISIONS[usual_precision(machine)]:
        needed = _needed_gib(model, precision)
        if needed <= room:
            break
    else:
        raise UserError(
            f"{model.name} does not fit on the {machine.name}: it needs {needed:.1f} GiB, and there is"
            f' room for {max(0, room):.1f}. Set caption_model = "{SMALL_CAPTIONER}", or make room.',
            code="does_not_fit",
        )
    if model.is_tagger:
        device = "cpu"
        where = "CPU"
        seconds_each = _TAGGER_SECONDS
    else:
        device = machine.device
        where = f"{machine.name}, in {precision}"
        seconds_each = max(0.3, model.parameters / 1e9 * _SECONDS_PER_BILLION[device])
    minutes = max(1, round(photos * seconds_each / 60))
    summary = f"{model.name} captions {counted(photos, 'photo')} on the {where}. That takes roughly {minutes} min."
    return CaptionPlan(Setup(_SIDE, device, precision=precision), summary)


def _needed_gib(model: CaptionModel, precision: str) -> float:
    if not model.parameters:
        return 0.0
    bytes_each = 4 if precision == "fp32" else 2
    return model.parameters * bytes_each / GIB + _WORKING_GIB


def _room_gib(machine: Hardware, job: Job) -> float:
    free = machine.free_gib
    if machine.device == "cuda":
        free -= CUDA_CONTEXT_GIB
    if job.memory_limit == "auto":
        return free
    return min(free, job.memory_limit)
