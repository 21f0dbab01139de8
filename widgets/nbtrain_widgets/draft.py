"""`Draft`: what has been typed into a form, kept in its project folder, and the `Job` that it stands for."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from nbtrain import Job, UserError
from nbtrain.core.files import digest, read_json, write_json
from nbtrain.core.secrets import without_tokens

KINDS = {"subject": "A subject: a person, pet or thing", "style": "A style", "captioned": "A captioned set"}
DRAFT_FILE, JOB_FILE = "form.json", "job.toml"


@dataclass
class Draft:
    kind: str = "subject"
    name: str = "sks"
    category: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """Job settings as typed, which may be wrong. They overrule what the answers above imply."""
    saved_job: str = ""
    """A hash of job.toml as the form last wrote it, to notice a later edit by hand."""

    def implied(self) -> dict[str, Any]:
        usual = {"model": "sd15", "images": "./photos", "output": "./run"}
        name, category = self.name.strip(), self.category.strip()
        if self.kind == "captioned":
            return usual | {"steps": 1500, "rank": 16, "flip": True, "min_snr_gamma": 5.0, "caption_dropout": 0.05}
        if self.kind == "style":
            return usual | {
                "prompt": f"a picture in {name} style" if name else None,
                "steps": 1000,
                "rank": 16,
                "flip": True,
            }
        prompt = f"a photo of {name} {category}".strip() if name else None
        return usual | {"prompt": prompt, "class_prompt": f"a photo of {category}" if category else None}

    def merged(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in (self.implied() | self.settings).items()
            if value not in (None, "none") or name == "quantize"
        }

    def job(self, folder: Path) -> Job:
        return Job(**self.merged()).anchored(folder)

    def adopt(self, job: Job) -> None:
        """Stand for exactly this job, whatever the first screen's answers would add."""
        given = job.given()
        self.kind = "subject"
        unwanted = {name: "none" for name, value in self.implied().items() if value and name not in given}
        self.settings = {name: value for name, value in given.items() if value != self.implied().get(name)} | unwanted

    def save(self, folder: Path) -> None:
        """Also writes job.toml, while the draft is a valid job."""
        try:
            self.job(folder).save(folder / JOB_FILE)
            self.saved_job = _job_hash(folder)
        except UserError:
            pass
        write_json(folder / DRAFT_FILE, {"format": 1, **asdict(self)})

    def restored(self, folder: Path) -> Draft:
        """The draft that was saved in `folder`, or else this one."""
        draft = self
        if (folder / DRAFT_FILE).exists():
            try:
                draft = TypeAdapter(Draft).validate_python(without_tokens(read_json(folder / DRAFT_FILE)))
            except ValueError:
                raise UserError(
                    f"{folder / DRAFT_FILE} is damaged. Delete it; the form then starts from job.toml."
                ) from None
        if (folder / JOB_FILE).exists() and _job_hash(folder) != draft.saved_job:
            draft.adopt(Job.load(folder / JOB_FILE))
        return draft


def as_python(job: Job) -> str:
    lines = [f"    {name}={value!r}," for name, value in job.given().items()]
    return "\n".join(["job = nbtrain.Job(", *lines, ")", "run = nbtrain.train(job)"])


def _job_hash(folder: Path) -> str:
    return digest((folder / JOB_FILE).read_bytes().hex())
