"""Folders such as `10_sks dog`, whose number is a count of repeats and whose words are a caption, as in kohya.

Holiday photos in `12_june` have names of the same shape, so these count only where that is plain or the job says so.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

from nbtrain.core.findings import Findings
from nbtrain.core.job import Concept, Job
from nbtrain.core.text import tidy
from nbtrain.data.triggers import has_word, invented_trigger, trigger_in

_NUMBERED = re.compile(r"([1-9]\d{0,4})_(.+)")
_YEAR_OR_CAMERA = re.compile(r"(19|20)\d\d_.+|\d{3}_(FUJI|PANA|\d{4})")
_PROJECT_FOLDERS = ("img", "image")  # as kohya's GUI and its guides call the folder above them


@dataclass(frozen=True)
class KohyaFolder:
    name: str
    repeats: int
    words: str
    parent: str = ""


def kohya_folder(name: str, parent: str = "") -> KohyaFolder | None:
    """Return the repeats and the words in a folder's name, if it has kohya's shape."""
    match = _NUMBERED.fullmatch(name)
    if not match or _YEAR_OR_CAMERA.fullmatch(name):
        return None
    return KohyaFolder(name, int(match[1]), tidy(match[2]), parent)


def numbered_folders(pictures: list[str], top: str) -> dict[str, KohyaFolder]:
    """Return the innermost folder of that shape for each picture that has one. `top` is the folder of them all."""
    found = {}
    for picture in pictures:
        folders = ["", top, *picture.split("/")[:-1]]
        for parent, name in itertools.pairwise(folders):
            if folder := kohya_folder(name, parent):
                found[picture] = folder
    return found


def folders_that_count(
    photos: list[str], top: str, job: Job, concept: Concept, findings: Findings
) -> dict[str, KohyaFolder]:
    """Return each photo's kohya folder. Where it is in doubt that they are kohya's, ask and return none."""
    by_photo = numbered_folders(photos, top)
    folders = list(dict.fromkeys(by_photo.values()))
    if not folders or job.kohya_folders is False:
        return {}
    if job.kohya_folders == "auto" and not (len(by_photo) == len(photos) and _are_plain(folders, job, concept)):
        first = folders[0]
        message = (
            f'may mean {first.repeats} repeats of "{first.words}", as in kohya, or be only a name. Set'
            " kohya_folders = true for the first, or false for the second"
        )
        findings.ask("kohya_folders_in_doubt", first.name, message, "kohya_folders", [True, False])
        return {}
    for folder in folders:
        findings.note("kohya_folder", folder.name, f"is read as kohya's, so each photo in it counts x{folder.repeats}")
    return by_photo


def refuse_other_subjects(folders: list[KohyaFolder], concept: Concept, findings: Findings) -> None:
    """Add an error for each folder that names another subject than the prompt which its photos would get."""
    for folder in folders:
        trigger = invented_trigger(folder.words)
        if trigger and concept.prompt and not has_word(concept.prompt, trigger):
            message = (
                f'names the subject "{trigger}", but its photos would get the prompt "{concept.prompt}". Leave prompt'
                " out, so that each folder's words are its caption, or give each folder its own entry in concepts"
            )
            findings.error("folder_names_other_subject", folder.name, message, "prompt")


def _are_plain(folders: list[KohyaFolder], job: Job, concept: Concept) -> bool:
    trigger = trigger_in(job, concept)
    if any(invented_trigger(folder.words) or (trigger and has_word(folder.words, trigger)) for folder in folders):
        return True
    if all(folder.parent.lower() in _PROJECT_FOLDERS for folder in folders):
        return True
    if len(folders) == 1:
        return not concept.prompt  # then nothing else names the subject
    return len({folder.repeats for folder in folders}) == 1  # dates and chapters would differ
