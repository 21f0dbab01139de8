"""run.json: what a run folder says about itself."""

from __future__ import annotations

import re
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.files import LONGEST_NAME, read_json, write_json
from nbtrain.core.job import Job
from nbtrain.core.methods import Layout
from nbtrain.core.secrets import without_tokens
from nbtrain.models.base import Base
from nbtrain.runs import first_release

FORMAT = 1
FILE = "run.json"


class BaseRecord(BaseModel):
    family: str
    identity: str
    prediction_type: str
    repo: str | None = None
    revision: str | None = None
    file: str | None = None
    """The name of a single-file checkpoint."""
    licence: str | None = None

    @classmethod
    def of(cls, base: Base, job: Job) -> Self:
        licence = "apache-2.0" if job.model == "practice" else base.licence
        known = {
            "family": base.family,
            "identity": base.identity,
            "prediction_type": base.prediction_type,
            "licence": licence,
        }
        return cls(**known | (asdict(base.hub) if base.hub else {"file": base.single_file and base.single_file.name}))


class Record(BaseModel):
    model_config = ConfigDict(extra="allow")

    format: int = FORMAT
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    job: dict[str, Any]
    """Every setting, defaults included, so that a later release's defaults cannot change the run."""
    given: list[str]
    """The settings that the user gave."""
    base: BaseRecord
    resolution: int
    photos: dict[str, str]
    """For each photo, a hash of its bytes and one of its caption and repeats."""
    init_lora: str | None = None
    """The fingerprint of the file that the run began with."""
    plan: dict[str, Any] = {}
    status: Literal["training", "stopped", "failed", "finished"] = "training"
    exports: dict[int, str] = {}
    """File or folder names, by step."""
    resumed_from: int = 0
    exact: bool = True
    processes: int = 1
    class_images: dict[str, int] = {"generated": 0, "reused": 0}

    def save(self, run: Path) -> None:
        write_json(run / FILE, self.model_dump(mode="json"))


def read_record(run: Path) -> Record | None:
    if not (run / FILE).is_file():
        return None
    try:
        stored = read_json(run / FILE)
        if stored["format"] <= FORMAT:
            return _checked(Record.model_validate(_upgraded(stored)))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UserError(
            f"{run / FILE} is damaged, or was not written by nbtrain. Restore it, or choose another output."
        ) from None
    raise UserError(
        f"{run} has format {stored['format']}, from a newer nbtrain; this one reads up to {FORMAT}. Upgrade nbtrain."
    )


def _upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """The first release stored whatever was typed, and did not note which settings were given."""
    job = without_tokens(stored["job"])
    given = stored["given"] if "given" in stored else first_release.given(job, stored["base"]["family"])
    return stored | {"job": job, "given": given}


def _checked(record: Record) -> Record:
    Job(**record.job)
    if record.base.family not in FAMILIES or any(Path(name).name != name for name in record.exports.values()):
        raise ValueError
    return record


def weights_name(job: Job, step: int, layout: Layout) -> str:
    """Each export has its step in its name, so a longer run never overwrites an earlier result."""
    name = re.sub(r"[^\w-]+", "-", Path(job.output).name).strip("-") or "run"
    room = LONGEST_NAME - len(f"-{step}.diffusers.safetensors")
    name = name.encode()[:room].decode(errors="ignore")
    names = {
        "lora": f"{name}-{step}.safetensors",
        "folder": f"model-{step}",
        "single_file": f"{name}-{step}-model.safetensors",
    }
    return names[layout]


def diffusers_twin(lora: Path) -> Path:
    """A DoRA's second file, in the layout that diffusers reads."""
    return lora.with_suffix(".diffusers.safetensors")
