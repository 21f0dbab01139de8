"""Read and write run.json, the record of a run's settings, base model, photos and training segments."""

from __future__ import annotations

import os
import re
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import FAMILIES
from nbtrain.core.families.small_files import Packing
from nbtrain.core.families.spec import Terms
from nbtrain.core.files import LONGEST_NAME, digest, read_json, write_json
from nbtrain.core.run_folder import FORM, RECORD
from nbtrain.core.text import safe_name
from nbtrain.data.captions.triggers import trigger_words
from nbtrain.migrations import run_records
from nbtrain.models.base import Base, HubLocation, LoraShape, PartFile
from nbtrain.runs import manifest, safe_files
from nbtrain.settings.job import POLICIES, Job
from nbtrain.settings.methods import METHODS, Layout
from nbtrain.settings.policy import Resume

FORMAT = 3
_ADJUSTABLE = (*POLICIES.where(lambda policy: policy.resume is Resume.ADJUSTABLE), "steps", "optimizer")
_TRAINING_ADAPTER = "training_adapter"
_ATTEMPT_FOLDER = re.compile(r"run(?:-(\d+))?")  # run, run-2


class Segment(BaseModel):
    """One call of `train`. It owns the steps after `start`, up to where the next segment starts."""

    id: str
    start: int = 0
    began: float = 0
    """Seconds since 1970, but always later than every segment that this one knew of."""
    changes: list[str] = []
    """The settings that it changed, in words."""
    settings: dict[str, Any] = {}
    """Its values of the settings that a later segment may change."""
    adopted: list[str] | None = None
    """Only for a run of format 1, whose checkpoints name no segment: their fingerprints."""

    @property
    def is_format_1(self) -> bool:
        """Whether it stands for all that a run did in format 1, which had no segments."""
        return self.adopted is not None


class HubFile(BaseModel):
    """A file or a folder on the Hub that a run took one of its model's parts from."""

    location: HubLocation
    size: int
    packing: Packing

    def as_part(self) -> PartFile:
        """Return it as a part that has yet to be fetched."""
        return PartFile(self.location, size=self.size, packing=self.packing)


class BaseRecord(BaseModel):
    """What a run records of its base model, so that it can find and recognize the model again."""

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
    files: dict[str, HubFile] = {}
    """The parts that came from another repo than the model's own, and any `training_adapter`."""
    lender: HubLocation | None = None
    """The repo that a transformer's single file took its other parts from."""

    def pin(self, base: Base) -> Base:
        """Return the same model as it is described today, with the very files that the run began with."""
        recorded = {part: file.as_part() for part, file in self.files.items()}

        def pinned(part: str, file: PartFile) -> PartFile:
            earlier = self.files.get(part)
            if earlier and replace(earlier.location, revision=None) == file.source:
                return recorded[part]
            return file

        if self.lender and replace(self.lender, revision=None) == base.lender:
            base = replace(base, lender=self.lender)
        if base.training_adapter:
            base = replace(base, training_adapter=recorded.get(_TRAINING_ADAPTER, base.training_adapter))
        parts = {part: pinned(part, file) for part, file in base.parts.items()}
        small_files = {part: file for part, file in recorded.items() if part in base.spec.streamed_parts}
        return replace(base, parts=parts, small_files=small_files)

    @classmethod
    def of(cls, base: Base) -> Self:
        """Return the record of a base model."""
        record = cls(
            family=base.family,
            identity=base.identity,
            prediction_type=base.prediction_type,
            revision=base.revision,
            licence=base.terms.get("license_name") or base.terms.get("license"),
            terms=base.terms,
            ends_in_pure_noise=bool(base.configs["scheduler"].get("rescale_betas_zero_snr")),
        )
        if base.hub:
            record.repo = base.hub.repo
            record.file = base.hub.file
        elif base.link:
            record.file = base.link.name
        elif base.single_file:
            record.file = base.single_file.name
        record.lender = base.lender
        for part, file in {**base.parts, _TRAINING_ADAPTER: base.training_adapter}.items():
            if file and isinstance(file.source, HubLocation):
                record.files[part] = HubFile(location=file.source, size=file.size, packing=file.packing)
        if base.link:
            record.page = base.link.page
        if base.vae:
            record.pinned_vae = base.vae.pinned
            if isinstance(base.vae.source, HubLocation):
                record.vae = (base.vae.source.repo, base.vae.source.file or "")
        return record


class Record(BaseModel):
    """The content of run.json. Every checkpoint holds a copy too."""

    model_config = ConfigDict(extra="allow", populate_by_name=True)

    format: int = FORMAT
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    segments: list[Segment] = Field(min_length=1, validation_alias="lineage", serialization_alias="lineage")
    """The run's history, oldest first. The last segment is the one that wrote this record."""
    name: str = ""
    """What its exports are called."""
    revision: int = 0
    """Counts the last segment's changes to the record, so that the latest copy can be told."""
    job: dict[str, Any]
    """Every setting, defaults included, so that a later release's defaults cannot change the run."""
    given: list[str]
    """The settings that the user gave."""
    minutes: float | None = None
    """The time budget for which the job's `steps` were fixed. None without one, or until the first steps are timed."""
    base: BaseRecord
    resolution: int
    photos: dict[str, str]
    """For each photo, a hash of its bytes and one of its caption and repeats. A checkpoint's copy leaves them out."""
    photos_mark: str
    """One hash of all the values in `photos`."""
    data_set: str = ""
    """The name of the zip in the manifest folder that lists the photos with their captions."""
    triggers: list[str] | None = None
    """The trigger words that it was trained with. None if it did not record them."""
    tags: dict[str, int] = {}
    """The captions' most common comma-separated parts, each with its number of photos."""
    kept_photos: dict[int, str] = {}
    """Where the run keeps a copy of each of the job's picture folders, by its index in `Job.places_of_pictures`."""
    init_lora: str | None = None
    """The fingerprint of the file that the run began with."""
    adapters: dict[str, LoraShape] = {}
    """The layers and ranks that `init_lora` gave the run. If empty, they follow from the job's settings."""
    plan: dict[str, Any] = {}
    status: Literal["training", "stopped", "failed", "finished"] = "training"
    sound_step: int | None = None
    """After training has diverged: the last step whose weights are of any use."""
    from_step: int | None = None
    """The step that the user asked to go back to."""
    is_branch: bool = False
    """Whether this run was set aside from another."""
    exports: dict[int, str] = {}
    """File or folder names, by step."""
    resumed_from: int = 0
    """The step at which the last segment started."""
    exact: bool = True
    """False once the run has continued from a checkpoint that lacked part of the training state."""
    processes: int = 1
    """The number of processes that trained."""
    class_images: dict[str, int] = {"generated": 0, "reused": 0}

    @property
    def segment(self) -> Segment:
        """The segment that wrote this record."""
        return self.segments[-1]

    @property
    def adjustable_settings(self) -> dict[str, Any]:
        """The values of the settings that a later segment may change."""
        return {name: self.job[name] for name in _ADJUSTABLE if name in self.job}

    @property
    def trigger_words(self) -> list[str]:
        """The words that call up what the run learned."""
        if self.triggers is None:
            return trigger_words(Job(**self.job))
        return self.triggers

    @property
    def photo_hashes(self) -> set[str]:
        """The first 12 digits of each photo's hash."""
        return {hashes.split()[0] for hashes in self.photos.values()}

    def has_segment(self, segment_id: str) -> bool:
        """Return whether that segment is one of this history's."""
        return any(segment.id == segment_id for segment in self.segments)

    def segment_at(self, step: int) -> Segment:
        """Return the segment that trained `step` in this history."""
        for segment in reversed(self.segments):
            if segment.start < step:
                return segment
        return self.segments[0]

    def includes(self, segment_id: str, step: int) -> bool:
        """Return whether what that segment saved at that step is part of this history."""
        return self.segment_at(step).id == segment_id

    def includes_output(self, segment_id: str, step: int) -> bool:
        """Return whether a picture or a line of the log is part of this history. In format 1 they name no segment."""
        if segment_id:
            return self.includes(segment_id, step)
        return step >= 0 and self.segment_at(step).is_format_1

    def to_json(self) -> dict[str, Any]:
        """Return the record under the keys that it is stored with."""
        return self.model_dump(mode="json", by_alias=True)

    def for_checkpoint(self) -> dict[str, Any]:
        """Return the copy that a checkpoint stores, which leaves out the lists of photos and exports."""
        return self.to_json() | {"photos": {}, "exports": {}}

    def save(self, run: Path) -> None:
        """Write run.json, with a list of the exports that are in the folder now. A damaged one is set aside."""
        exports = []
        for entry in manifest.read(run):
            if entry.is_export and self.includes(entry.segment_id, entry.step) and entry.path.exists():
                exports.append(entry)
        usual_layout = METHODS[self.job["method"]].usual_layout
        stored = self.to_json()
        stored["exports"] = {str(entry.step): entry.name for entry in exports if entry.kind == usual_layout}
        stored["manifest"] = [entry.to_json() for entry in exports]

        file = run / RECORD
        try:
            if read_record(run) and digest(read_json(file)) == digest(stored):
                return
        except DamagedRecordError:
            if file.is_dir() or file.stat().st_size:
                safe_files.set_aside(run, file)
        write_json(file, stored)


class DamagedRecordError(UserError):
    """run.json exists, but is not a valid record."""


def read_record(run: Path) -> Record | None:
    """Return the record in run.json, or None if there is no such file. It may be stale; `History` finds the current."""
    if not os.path.lexists(run / RECORD):
        return None
    try:
        stored = read_json(run / RECORD)
        if stored["format"] <= FORMAT:
            return parse_record(stored)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, IsADirectoryError):
        raise DamagedRecordError(
            f"{run / RECORD} is damaged, or was not written by nbtrain. Restore it, or choose another output.",
            code="damaged_record",
        ) from None
    raise UserError(
        f"{run} has format {stored['format']}, from a newer nbtrain; this one reads up to {FORMAT}. Upgrade nbtrain.",
        code="newer_format",
    )


def parse_record(stored: dict[str, Any]) -> Record:
    """Validate a stored record of any format, and return it in the current one."""
    stored = run_records.upgraded(stored)
    record = Record.model_validate({name: value for name, value in stored.items() if name != "manifest"})
    Job(**record.job)  # raises if a setting is invalid
    if record.base.family not in FAMILIES:
        raise ValueError(f"unknown family {record.base.family}")

    # A run may come from a stranger, so no path in it may lead out of its folder.
    for name in [*record.exports.values(), *(segment.id for segment in record.segments), record.data_set]:
        if Path(name).name != name:
            raise ValueError(f"{name} is not a plain name")
    for path in map(Path, record.kept_photos.values()):
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{path} is outside the run")
    return record


def is_cut_off(run: Path) -> bool:
    """Return whether run.json is only the start of a record, as after an interrupted upload."""
    if not (run / RECORD).is_file():
        return False
    text = (run / RECORD).read_bytes().replace(b"\r", b"")
    openings = [f'{{\n "format": {number},'.encode() for number in range(2, FORMAT + 1)]
    starts_like_a_record = any(opening.startswith(text[: len(opening)]) for opening in openings)
    return starts_like_a_record and not text.rstrip().endswith(b"\n}")


def run_name(output: Path) -> str:
    """Return the name for a run's exports: its folder's, or for an attempt of a project, the project's."""
    attempt = _ATTEMPT_FOLDER.fullmatch(output.name)
    if not attempt or not (output.parent / FORM).is_file():
        return output.name
    if attempt[1]:
        return f"{output.parent.name}-attempt{attempt[1]}"
    return output.parent.name


def weights_name(record: Record, step: int, layout: Layout) -> str:
    """Return the name of an export. It includes the step, so a longer run never overwrites an earlier result."""
    name = record.name or Path(record.job["output"]).name
    name = safe_name(name).strip("-") or "run"
    room = LONGEST_NAME - len(f"-{step}-99.diffusers.safetensors")
    name = name.encode()[:room].decode(errors="ignore")
    names = {
        "lora": f"{name}-{step}.safetensors",
        "folder": f"model-{step}",
        "single_file": f"{name}-{step}-model.safetensors",
    }
    return names[layout]


def diffusers_twin(lora: Path) -> Path:
    """Return the path of a DoRA's second file, which has the layout that diffusers reads."""
    return lora.with_suffix(".diffusers.safetensors")
