"""run.json: what a run folder says about itself."""

from __future__ import annotations

import os
import re
import uuid
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.spec import Terms
from nbtrain.core.files import LONGEST_NAME, digest, read_json, write_json
from nbtrain.core.run_folder import FORM, RECORD
from nbtrain.data.captions.triggers import trigger_words
from nbtrain.migrations import run_records
from nbtrain.models.base import Base, HubLocation, LoraShape
from nbtrain.runs import manifest, placing
from nbtrain.runs.lineage import Leg
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.methods import METHODS, Layout
from nbtrain.settings.policy import Resume

FORMAT = 3
_CHANGE_BETWEEN_LEGS = (*POLICIES.where(lambda policy: policy.resume is Resume.ADJUSTABLE), "steps", "optimizer")


class BaseRecord(BaseModel):
    family: str
    identity: str
    prediction_type: str
    repo: str | None = None
    revision: str | None = None
    file: str | None = None
    """The name of a single-file checkpoint."""
    licence: str | None = None
    terms: Terms | None = None
    """The base's own licence, as a model card states it. None in a record that gave it its family's."""
    page: str | None = None
    """For a model from another site than the Hub."""
    vae: tuple[str, str] | None = None
    """The repo and file of the job's `vae`, if that is on the Hub."""
    pinned_vae: str | None = None
    """A link to the version of it that the run began with."""
    ends_in_pure_noise: bool = False
    """Its schedule has zero terminal SNR."""

    @classmethod
    def of(cls, base: Base) -> Self:
        named, vae = base.link or base.single_file, base.vae and base.vae.source
        return cls(
            family=base.family,
            identity=base.identity,
            prediction_type=base.prediction_type,
            repo=base.hub.repo if base.hub else None,
            revision=base.revision,
            file=base.hub.file if base.hub else named.name if named else None,
            licence=base.terms.get("license_name") or base.terms.get("license"),
            terms=base.terms,
            page=base.link.page if base.link else None,
            vae=(vae.repo, vae.file or "") if isinstance(vae, HubLocation) else None,
            pinned_vae=base.vae.pinned if base.vae else None,
            ends_in_pure_noise=bool(base.configs["scheduler"].get("rescale_betas_zero_snr")),
        )


class Record(BaseModel):
    model_config = ConfigDict(extra="allow")

    format: int = FORMAT
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    lineage: list[Leg] = Field(min_length=1)
    """The last leg is the one that this record describes."""
    name: str = ""
    """What its exports are called."""
    revision: int = 0
    """Counts that leg's changes to the record."""
    job: dict[str, Any]
    """Every setting, defaults included, so that a later release's defaults cannot change the run."""
    given: list[str]
    """The settings that the user gave."""
    base: BaseRecord
    resolution: int
    photos: dict[str, str]
    """For each photo, a hash of its bytes and one of its caption and repeats. A checkpoint's copy leaves them out."""
    photos_mark: str
    """One hash of all those."""
    data_set: str = ""
    """The name of the zip in the manifest folder that lists the photos with their captions."""
    triggers: list[str] | None = None
    """The trigger words that it was trained with. None if it did not record them."""
    tags: dict[str, int] = {}
    """The captions' most common comma-separated parts, each with its number of photos."""
    kept_photos: dict[int, str] = {}
    """For the job's places of pictures, by their order: where the run keeps a copy."""
    init_lora: str | None = None
    """The fingerprint of the file that the run began with."""
    adapters: dict[str, LoraShape] = {}
    """The layers that it gave the run. Without them, the job's settings say."""
    plan: dict[str, Any] = {}
    status: Literal["training", "stopped", "failed", "finished"] = "training"
    sound_step: int | None = None
    """After training has diverged: the last step whose weights are of any use."""
    from_step: int | None = None
    """The step that the user asked to go back to."""
    is_branch: bool = False
    """It was set aside from another run."""
    exports: dict[int, str] = {}
    """File or folder names, by step."""
    resumed_from: int = 0
    exact: bool = True
    processes: int = 1
    class_images: dict[str, int] = {"generated": 0, "reused": 0}

    @property
    def leg(self) -> Leg:
        return self.lineage[-1]

    @property
    def leg_ids(self) -> list[str]:
        return [leg.id for leg in self.lineage]

    @property
    def leg_settings(self) -> dict[str, Any]:
        """The values of the settings that a later leg may change."""
        return {name: self.job[name] for name in _CHANGE_BETWEEN_LEGS if name in self.job}

    @property
    def trigger_words(self) -> list[str]:
        return trigger_words(Job(**self.job)) if self.triggers is None else self.triggers

    @property
    def photo_hashes(self) -> set[str]:
        """The first 12 digits of each photo's hash."""
        return {mark.split()[0] for mark in self.photos.values()}

    def leg_at(self, step: int) -> Leg:
        return next((leg for leg in reversed(self.lineage) if leg.start < step), self.lineage[0])

    def holds(self, leg: str, step: int) -> bool:
        """Whether that leg's work at that step is part of this history."""
        return self.leg_at(step).id == leg

    def holds_noted(self, leg: str, step: int) -> bool:
        """For a line of the log or a picture. Those of format 1 name no leg."""
        return self.holds(leg, step) if leg else step >= 0 and self.leg_at(step).adopted is not None

    def drew(self, picture: Path) -> bool:
        """Whether a preview or sample is whole, and of this history."""
        return self.holds_noted(*pictures.origin(picture)) and pictures.is_whole(picture)

    def for_checkpoint(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | {"photos": {}, "exports": {}}

    def save(self, run: Path) -> None:
        exports = [
            entry
            for entry in manifest.read(run)
            if entry.is_export and self.holds(entry.leg, entry.step) and entry.path.exists()
        ]
        usual = METHODS[self.job["method"]].usual_layout
        listed = {
            "exports": {str(entry.step): entry.name for entry in exports if entry.kind == usual},
            "manifest": [entry.model_dump(mode="json") for entry in exports],
        }
        stored = self.model_dump(mode="json") | listed
        try:
            if read_record(run) and digest(read_json(run / RECORD)) == digest(stored):
                return
        except DamagedRecordError:
            _clear_away(run)
        write_json(run / RECORD, stored)


class DamagedRecordError(UserError):
    pass


def read_record(run: Path) -> Record | None:
    """What run.json alone says. `History` knows better."""
    if not os.path.lexists(run / RECORD):
        return None
    try:
        stored = read_json(run / RECORD)
        if stored["format"] <= FORMAT:
            return parse_record(stored)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, IsADirectoryError):
        raise DamagedRecordError(
            f"{run / RECORD} is damaged, or was not written by nbtrain. Restore it, or choose another output."
        ) from None
    raise UserError(
        f"{run} has format {stored['format']}, from a newer nbtrain; this one reads up to {FORMAT}. Upgrade nbtrain."
    )


def parse_record(stored: dict[str, Any]) -> Record:
    stored = run_records.upgraded(stored)
    record = Record.model_validate({name: value for name, value in stored.items() if name != "manifest"})
    Job(**record.job)
    names = [*record.exports.values(), *record.leg_ids, record.data_set]
    escapes = any(Path(kept).anchor or ".." in Path(kept).parts for kept in record.kept_photos.values())
    if record.base.family not in FAMILIES or escapes or any(Path(name).name != name for name in names):
        raise ValueError
    return record


def is_cut_off(run: Path) -> bool:
    """Whether run.json is the mere start of a record."""
    if not (run / RECORD).is_file():
        return False
    text = (run / RECORD).read_bytes().replace(b"\r", b"")
    openings = [f'{{\n "format": {number},'.encode() for number in range(2, FORMAT + 1)]
    is_ours = any(opening.startswith(text[: len(opening)]) for opening in openings)
    return is_ours and not text.rstrip().endswith(b"\n}")


def _clear_away(run: Path) -> None:
    if (run / RECORD).is_dir() or (run / RECORD).stat().st_size:
        placing.set_aside(run, run / RECORD)


def run_name(output: Path) -> str:
    """A project's attempts, in run, run-2 and so on, go by the project's name."""
    attempt = re.fullmatch(r"run(?:-(\d+))?", output.name)
    if not (attempt and (output.parent / FORM).is_file()):
        return output.name
    return output.parent.name + (f"-attempt{attempt[1]}" if attempt[1] else "")


def weights_name(record: Record, step: int, layout: Layout) -> str:
    """Each export has its step in its name, so a longer run never overwrites an earlier result."""
    name = re.sub(r"[^\w-]+", "-", record.name or Path(record.job["output"]).name).strip("-") or "run"
    room = LONGEST_NAME - len(f"-{step}-99.diffusers.safetensors")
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
