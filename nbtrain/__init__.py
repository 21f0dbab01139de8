"""Fine-tune an image model from a notebook."""

from importlib import metadata as _metadata

from nbtrain import events
from nbtrain.api import (
    audit,
    cache_priors,
    caption,
    check,
    clean,
    compare,
    demo,
    flush_drive,
    notebook,
    plan,
    train,
    train_all,
)
from nbtrain.core.errors import NbtrainError, TrainingError, UserError
from nbtrain.core.hosts import project
from nbtrain.core.practice import practice_model
from nbtrain.kernel.diagnosis.doctor import doctor
from nbtrain.kernel.lora import Lora
from nbtrain.kernel.run import Run
from nbtrain.kernel.warm_worker import release
from nbtrain.planning.plan import Plan
from nbtrain.practice.demo import practice_job
from nbtrain.practice.pairs import practice_pairs
from nbtrain.settings.job import Concept, Job

try:
    __version__ = _metadata.version("nbtrain")
except _metadata.PackageNotFoundError:  # a checkout that is on the path, but not installed
    __version__ = "0+unknown"

__all__ = [
    "Concept",
    "Job",
    "Lora",
    "NbtrainError",
    "Plan",
    "Run",
    "TrainingError",
    "UserError",
    "audit",
    "cache_priors",
    "caption",
    "check",
    "clean",
    "compare",
    "demo",
    "doctor",
    "events",
    "flush_drive",
    "notebook",
    "plan",
    "practice_job",
    "practice_model",
    "practice_pairs",
    "project",
    "release",
    "train",
    "train_all",
]
