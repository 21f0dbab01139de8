"""Store the captions that a model wrote.

They are kept apart from the user's files, by each picture's digest and without the trigger word. So they stay valid
when a file is renamed or the trigger changes.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from nbtrain.core.errors import UserError
from nbtrain.core.files import read_json, write_json
from nbtrain.core.findings import Findings
from nbtrain.core.run_folder import FORM, MODEL_CAPTIONS, RECORD
from nbtrain.data.captions.triggers import class_noun, has_word, trigger_of
from nbtrain.settings.job import Concept, Job

FORMAT = 1
OF_ANOTHER_RUN = "captions_of_another_run"
_PHOTO_OF = re.compile(r"^an? (photo|picture) (of|in) (an? )?")  # "a photo of a " in "a photo of a sks dog"


@dataclass(frozen=True)
class Written:
    """What a model wrote about one picture: a sentence, or tags."""

    file: str
    model: str
    text: str
    is_tags: bool = False

    def caption(self, concept: Concept) -> str:
        """Return the caption to train with: the concept's prompt, or its trigger and class, and then this text."""
        trigger = trigger_of(concept)
        noun = class_noun(concept)
        lead = concept.prompt or " ".join(filter(None, [trigger, noun]))
        if trigger and not has_word(lead, trigger):
            lead = f"{trigger}, {lead}"
        if self.is_tags:
            all_tags = _PHOTO_OF.sub("", lead).split(",") + self.text.split(",")
            return ", ".join(dict.fromkeys(tag.strip() for tag in all_tags if tag.strip()))

        if noun and lead.casefold().endswith(noun.casefold()):
            # The trigger word is to stand for the subject's looks, so the lead replaces "a small brown dog".
            subject_phrase = rf"(?i)(an?|the) ([\w-]+,? ){{0,4}}?{re.escape(noun)}\b(?!['’])"
            subject = re.match(subject_phrase, self.text)
            if subject:
                return lead + self.text[subject.end() :]
        return ", ".join(filter(None, [lead, self.text]))


ByDigest = dict[str, Written]
_STORED = TypeAdapter(ByDigest)


def file_of(job: Job) -> Path:
    """Return the file of the job's model captions: in its project if it has one, and otherwise in its output."""
    output = Path(job.output)
    if os.path.isfile(output.parent / FORM):
        return output.parent / MODEL_CAPTIONS
    return output / MODEL_CAPTIONS


def read(job: Job) -> ByDigest:
    """Return the captions that were written for the job. With `use_model_captions = true`, other runs' will do."""
    if job.use_model_captions is False:
        return {}
    if os.path.isfile(file_of(job)):
        return _read(file_of(job))
    found = ByDigest()
    if job.use_model_captions is True:
        for captions in of_other_runs(job).values():
            found |= captions
    return found


def ask_about_other_runs(job: Job, uncaptioned: set[str], findings: Findings) -> None:
    """Ask whether the job wants the captions that a run beside it has for the photos with these digests."""
    if job.use_model_captions != "auto" or not uncaptioned or os.path.isfile(file_of(job)):
        return
    for file, captions in of_other_runs(job).items():
        if not uncaptioned.isdisjoint(captions):
            message = (
                "has captions that a model wrote for these photos, for another run. Set use_model_captions = true to"
                " train on them, or false to do without"
            )
            findings.ask(OF_ANOTHER_RUN, str(file), message, "use_model_captions", [True, False])
            return


def save(job: Job, captions: ByDigest) -> None:
    """Replace the job's file of model captions with these."""
    about = "Written by a model. A caption of your own takes the place of any of these."
    stored = {digest: asdict(written) for digest, written in captions.items()}
    write_json(file_of(job), {"format": FORMAT, "about": about, "captions": stored})


def of_other_runs(job: Job) -> dict[Path, ByDigest]:
    """Return the captions of the runs beside the job's output, the newest last. A run that has begun gets none."""
    found: dict[Path, ByDigest] = {}
    if os.path.exists(Path(job.output, RECORD)):
        return found
    with suppress(OSError):
        for file in sorted(Path(job.output).parent.glob(f"*/{MODEL_CAPTIONS}"), key=os.path.getmtime):
            with suppress(UserError):
                found[file] = _read(file)
    return found


def _read(file: Path) -> ByDigest:
    try:
        stored = read_json(file)
        if stored["format"] <= FORMAT:
            return _STORED.validate_python(stored["captions"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{file} is damaged. Restore it, or delete it and write the captions again.") from None
    raise UserError(f"{file} is from a newer nbtrain. Upgrade nbtrain.")
