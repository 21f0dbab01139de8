"""The cell that opens the form with a teacher's settings, and without what is the teacher's own."""

from __future__ import annotations

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.families.catalog import HUB_PRESETS, PRESETS
from nbtrain.core.files import digest
from nbtrain.core.text import clean_location
from nbtrain.data.captions.triggers import has_word, replace_word
from nbtrain.models import hub_calls
from nbtrain.models.describe import describe
from nbtrain.practice.demo import PHOTO_SCENES, practice_job, practice_settings
from nbtrain.practice.world import SUBJECTS
from nbtrain.projects.draft import UNSET, Draft
from nbtrain.settings.field_types import as_list
from nbtrain.settings.job import POLICIES, Job, merged, read_settings
from nbtrain.settings.policy import Group
from nbtrain.settings.private import is_private_place, without_private
from nbtrain.settings.validation import did_you_mean
from nbtrain.sharing.tutorials import DATASETS, TAGGER, Tutorial

_OF_THIS_MACHINE = ("device", "memory_limit", "mirror", *POLICIES.where(lambda policy: policy.per_machine))
_ABOUT_THE_MODEL = POLICIES.where(lambda policy: policy.group is Group.MODEL)
_ABOUT_THE_SUBJECT = ("prompt", "class_prompt", "trigger")


@dataclass(frozen=True)
class Lesson:
    """A job's settings as a student gets them."""

    settings: dict[str, Any]
    left_out: dict[str, str]
    """The reason, by setting."""
    toy: int = 0
    """The practice subject whose photos the quickstart draws."""

    @property
    def mark(self) -> str:
        """A short hash that tells two lessons' projects apart."""
        if self.toy:
            return digest([self.settings, self.toy])[:4]
        return digest(self.settings)[:4]

    @property
    def sample_subject(self) -> str:
        """What the f-string of a sample cell begins with. Concepts or captions may stand in for the job's prompt."""
        if self.settings.get("prompt"):
            return "{job.prompt}"
        for index, concept in enumerate(self.settings.get("concepts", [])):
            if concept.get("prompt"):
                return f"{{job.concepts[{index}].prompt}}"
        return "a picture"

    @property
    def extras(self) -> list[str]:
        """The optional packages that it needs. Only photos on the Hub are ever kept."""
        extras = []
        if self.settings.keys() & {"images", "concepts"}:
            extras.append(DATASETS)
        if self.settings.get("caption_model") == "wd":
            extras.append(TAGGER)
        return [*extras, *self.settings.get("trackers", [])]


def read_job(path: str | os.PathLike[str], tutorial: Tutorial) -> Job:
    """Read a job file. One that names no photos or no output is a list of changes to the tutorial's settings."""
    file = Path(clean_location(path)).absolute()
    settings = read_settings(file)
    is_whole = {"model", "output"} <= settings.keys() and settings.keys() & {"images", "concepts"}
    usual = {}
    if not is_whole:
        usual = {name: value for name, value in tutorial.settings().items() if name not in _ABOUT_THE_SUBJECT}
        usual |= {"images": "./photos", "output": "./run"}
        if not settings.keys() & {"prompt", "concepts"}:
            usual |= _tutorials_subject(tutorial, settings)
    try:
        return Job(**merged(usual, settings)).anchored(file.parent)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def lesson_of(job: Job, tutorial: Tutorial, has_practice_model: bool) -> Lesson:
    """Return the job's settings without what is private, or true only of the teacher's machine."""
    _require_a_model(job)
    _require_a_suitable_tutorial(job, tutorial)
    given = job.given()
    left_out = dict.fromkeys(given.keys() - without_private(given).keys(), "they are of your photos")
    left_out |= dict.fromkeys(_private_places(given), "a path, a signed link, or a data set that the Hub does not show")
    left_out |= {name: "it is about your machine" for name in _OF_THIS_MACHINE if name in given}
    if job.precision == "bf16":
        left_out["precision"] = "a T4 has no bf16"
    if job.hub_repo:
        left_out["hub_repo"] = "others cannot write to it"
    if any(_private_places(concept) for concept in given.get("concepts", [])):
        left_out["concepts"] = "they name paths of yours"
    if job.model == "practice" and not has_practice_model:
        left_out["model"] = "only the quickstart and the tutorial on pairs carry the practice model"
    if "model" in left_out:
        left_out["model"] += f"; the notebook uses {tutorial.model}"
        left_out |= {name: "it goes with the model" for name in _ABOUT_THE_MODEL if name in given}
    if "class_images" in left_out and not job.generate_class_images:
        left_out["generate_class_images"] = "it goes with class_images"
    kept = {"model": tutorial.model} | {name: value for name, value in given.items() if name not in left_out}
    if "sources" in left_out:
        kept["sources"] = "auto"
        if job.further_sources:  # the others' folders will have the same names
            kept["sources"] = [Path(place).stem for place in as_list(job.sources)]
    if job.objective.has_subject and not kept.keys() & {"prompt", "images", "concepts"}:
        kept |= _subject_for_own_photos(job, tutorial)
    # Everyone has their own output and photos, so leaving those out needs no remark.
    expected = ["output"]
    if is_private_place(job.images or ""):
        expected.append("images")
    reasons = {name: why for name, why in sorted(left_out.items()) if name not in expected}
    if not (tutorial.is_practice and tutorial.has_subject):
        return Lesson(kept, reasons)
    toy = _toy_in_photos(job)
    if toy is not None:
        return Lesson(kept, reasons, toy)
    if "images" not in kept and os.path.exists(job.images or ""):
        reasons["images"] = "they are your own; students get a practice toy under your prompt, until they upload theirs"
    return Lesson(kept, reasons, _toy_in_prompt(job))


def form_call(lesson: Lesson, tutorial: Tutorial) -> str:
    """Return the code that opens the form with the lesson's settings."""
    folder = Path(os.path.abspath("project"))
    given = dict(lesson.settings)
    if not given.get("concepts"):
        given = {"images": folder / "photos"} | given
    job = Job(**given, output=folder / "run")
    draft = Draft()
    draft.adopt(job, folder)

    values: dict[str, Any] = {name: answer for name, answer in draft.answers().items() if answer}
    values["model"] = job.model
    for name, value in draft.settings.items():
        # Where the form's usual value is not the job's, it has to be said.
        if value == UNSET and getattr(job, name) is not None:
            value = getattr(job, name)
        values[name] = value

    arguments = {name: _literal(value) for name, value in values.items()}
    if "images" not in arguments:
        arguments |= _practice_arguments(job, lesson, tutorial)
    lines = [f"    {name}={code}," for name, code in arguments.items()]
    return "\n".join(["form = JobForm(", "    project,", *lines, ")"])


def _practice_arguments(job: Job, lesson: Lesson, tutorial: Tutorial) -> dict[str, str]:
    """Return the code that hands the form the pictures that a practice tutorial draws."""
    if not tutorial.has_subject and job.model == "practice":
        if job.sources:
            return {"images": 'nbtrain.practice_pairs(project, "night").images'}
        return {"images": "practice.images"}
    if tutorial.is_practice and tutorial.has_subject:
        if job.prompt == practice_settings(lesson.toy)["prompt"]:
            return {"images": "practice.images", "captions": "practice.captions"}
        return {"images": "practice.images"}
    return {}


def _tutorials_subject(tutorial: Tutorial, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the tutorial's prompts, with the trigger and the class that `settings` has in the place of its own."""
    subject = {name: value for name, value in tutorial.settings().items() if name in _ABOUT_THE_SUBJECT}
    if "prompt" not in subject:
        return subject
    old = Draft(settings=subject).answers()
    new = Draft(
        settings=subject | {name: settings[name] for name in _ABOUT_THE_SUBJECT if settings.get(name)}
    ).answers()
    for question in ("name", "category"):
        if old[question] and new[question]:
            subject = {name: replace_word(text, old[question], new[question]) for name, text in subject.items()}
    return subject


def _subject_for_own_photos(job: Job, tutorial: Tutorial) -> dict[str, Any]:
    """Return prompts for a lesson that has none left: those of the job's first subject, or else the tutorial's."""
    for concept in job.all_concepts:
        if concept.prompt:
            return concept.model_dump(include=set(_ABOUT_THE_SUBJECT), exclude_none=True)
    own = job.model_dump(include=set(_ABOUT_THE_SUBJECT), exclude_none=True)
    return _tutorials_subject(tutorial, own) | own


def _toy_in_photos(job: Job) -> int | None:
    """Return the practice subject that the job's photos show, or None if they are other photos."""
    photo = Path(job.images or "", f"{PHOTO_SCENES[0]}.png")
    with tempfile.TemporaryDirectory() as scratch, suppress(OSError):
        content = photo.read_bytes()
        for toy in range(len(SUBJECTS)):
            drawn = practice_job(Path(scratch, str(toy)), toy).images
            if Path(drawn or "", photo.name).read_bytes() == content:
                return toy
    return None


def _toy_in_prompt(job: Job) -> int:
    """Return the first practice subject that the job's prompt could be about, or else the usual one."""
    for toy, subject in enumerate(SUBJECTS):
        if has_word(job.prompt or "", subject.shape):
            return toy
    return 0


def _require_a_suitable_tutorial(job: Job, tutorial: Tutorial) -> None:
    """Refuse a tutorial whose later cells would fail on this job."""
    if tutorial.has_subject and not job.objective.has_subject:
        raise UserError(
            f'This job learns from pairs, and {tutorial.name} does not. Choose the tutorial "pairs".',
            code="job_has_pairs",
        )
    if job.objective.has_subject and not tutorial.has_subject:
        raise UserError(
            'This job does not learn from pairs. Choose another tutorial than "pairs".', code="job_has_no_pairs"
        )


def _require_a_model(job: Job) -> None:
    """Refuse now what every student would be refused, as far as that needs no network."""
    if job.model in HUB_PRESETS:
        describe(job.replace(vae=None, text_encoder=None))
    elif os.path.isabs(job.model) and not os.path.exists(job.model) and did_you_mean(Path(job.model).name, PRESETS):
        describe(job)


def _private_places(settings: dict[str, Any]) -> list[str]:
    places = {name: settings[name] for name in POLICIES.where(lambda policy: policy.path) if settings.get(name)}
    pictures = POLICIES.where(lambda policy: policy.path and policy.path.holds_pictures and policy.path.takes_hub_id)
    return [
        name
        for name, place in places.items()
        if any(map(is_private_place, as_list(place))) or (name in pictures and not _is_on_hub(place))
    ]


def _is_on_hub(data_set: str) -> bool:
    """Return whether the Hub has the data set. A relative path to a missing folder looks like a Hub id too."""
    from huggingface_hub import HfApi

    name = data_set.removeprefix("https://huggingface.co/datasets/").strip("/")
    try:
        return bool(hub_calls.read(name, lambda token: HfApi().dataset_info(name, token=token, timeout=20), "data set"))
    except UserError:
        return False


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)  # in double quotes, as the rest of the notebook has them
    return repr(value)
