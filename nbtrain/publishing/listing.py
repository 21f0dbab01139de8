"""Remember what the user says about a LoRA on Civitai, and write its description."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Self

from pydantic import BaseModel, ValidationError

from nbtrain.core.errors import UserError
from nbtrain.core.files import read_json, write_json
from nbtrain.core.secrets import refuse_tokens
from nbtrain.data.captions.subject_prompts import subject_prompts
from nbtrain.publishing.caveats import caveats
from nbtrain.runs.record import Record
from nbtrain.settings.job import Job
from nbtrain.settings.samplers import SAMPLERS

FILE = "civitai.json"
_MOST_CHARACTERS = 20_000


class Listing(BaseModel):
    """The user's words about a run's LoRA. They are kept in the run's folder, for the next export."""

    title: str = ""
    author: str = ""
    description: str = ""
    licence: str = ""
    written: dict[str, str] = {}
    """The hash of each file that an export wrote, by its path in the run. Only such a file is ever replaced."""

    @classmethod
    def load(cls, run: Path, record: Record) -> Self:
        """Return the run's stored listing, or at first one with the run's name and its base model's licence."""
        if not os.path.lexists(run / FILE):
            return cls(title=record.name or run.name, licence=record.base.licence or "")
        try:
            return cls(**read_json(run / FILE))
        except (ValueError, TypeError, RecursionError, IsADirectoryError):
            raise UserError(f"{run / FILE} is damaged. Mend it, or delete it and give the title again.") from None

    def save(self, run: Path) -> None:
        """Write the listing to the run's folder."""
        write_json(run / FILE, self.model_dump())

    def changed(self, **words: str | None) -> Self:
        """Return a copy with these words. None leaves one as it is."""
        given = {name: text for name, text in words.items() if text is not None}
        refuse_tokens(given)
        try:
            listing = self.model_validate(self.model_dump() | given)
        except ValidationError as error:
            raise UserError(f"{error.errors()[0]['loc'][0]} has to be text.") from None
        for name, text in given.items():
            if len(text) > _MOST_CHARACTERS:
                raise UserError(f"{name} has more than {_MOST_CHARACTERS:,} characters. Shorten it.")
        if not listing.title.strip():
            raise UserError("The title is empty. Give the LoRA a title.", code="no_title")
        return listing

    def metadata(self) -> dict[str, str]:
        """Return the words under ModelSpec's keys, for the LoRA file."""
        words = {"title": self.title, "author": self.author, "description": self.description, "license": self.licence}
        return {f"modelspec.{name}": text.strip() for name, text in words.items() if text.strip()}

    def as_text(self, record: Record, step: int) -> str:
        """Return the description to paste: the user's words, how to use the LoRA, and how it was trained."""
        job = Job(**record.job)
        use = {
            "Base model": base_name(record),
            "Trigger words": ", ".join(record.trigger_words),
            "Example prompt": next(iter(subject_prompts(job)), job.instruction),
            "Strength": "1",
            "Sampler": f"{SAMPLERS[job.sampler].label}, {job.sample_steps} steps, CFG scale {job.guidance:g}",
            "Size": f"{record.resolution}x{record.resolution}",
            "Clip skip": job.clip_skip,
        }
        training = {
            "Steps": step,
            "Pictures": sum(not name.startswith("class image ") for name in record.photos),
            "Rank and alpha": f"{job.rank} and {job.alpha:g}" if job.training_method.adapts_layers else None,
            "Embedding vectors": job.embedding_vectors,
            "Learning rate": f"{job.learning_rate:g}",
            "Trainer": "nbtrain",
        }
        sections = [
            self.title.strip(),
            self.description.strip(),
            f"How to use it\n{_as_lines(use)}",
            *caveats(record, "lora"),
            f"How it was trained\n{_as_lines(training)}",
            _as_lines({"Author": self.author.strip(), "Licence": self.licence.strip()}),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"


def base_name(record: Record) -> str:
    """Return the base model's name, without any folder of this machine."""
    if record.base.file:
        return PureWindowsPath(record.base.file).stem
    # This splits at both kinds of slash, since the run may come from another system.
    return PureWindowsPath(record.base.repo or record.job["model"]).name


def _as_lines(values: Mapping[str, object]) -> str:
    return "\n".join(f"- {name}: {value}" for name, value in values.items() if value)
