"""Fine-tune an image model from a notebook."""

from nbtrain.api import cache_priors, check, plan, train
from nbtrain.errors import NbtrainError, TrainingError, UserError
from nbtrain.job import Concept, Job
from nbtrain.launch import events
from nbtrain.launch.doctor import doctor
from nbtrain.launch.hosts import flush_drive, project
from nbtrain.launch.standby import release
from nbtrain.memory.plan import Plan
from nbtrain.practice import practice_model
from nbtrain.practice.demo import demo, practice_job
from nbtrain.results.run import Run

__all__ = [
    "Concept",
    "Job",
    "NbtrainError",
    "Plan",
    "Run",
    "TrainingError",
    "UserError",
    "cache_priors",
    "check",
    "demo",
    "doctor",
    "events",
    "flush_drive",
    "plan",
    "practice_job",
    "practice_model",
    "project",
    "release",
    "train",
]
