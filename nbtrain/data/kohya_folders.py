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
from nbtrain.data.triggers import has_usual_trigger, has_word, invented_trigger, telling_words, trigger_in

_NUMBERED = re.compile(r"([1-9]\d{0,4})_(.+)")
_YEAR_OR_CAMERA = re.compile(r"(19|20)\d\d_.+|\d{3}_(FUJI|PANA|\d{4})")
_DATE = re.compile(
    r"(?i)(\d+|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    r"|nov(ember)?|dec(ember)?)(?![a-z\d])"
)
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
    photos: list[str], captioned: set[str], top: str, job: Job, concept: Concept, findings: Findings
) -> dict[str, KohyaFolder]:
    """Return each photo's kohya folder. Where it is in doubt that they are kohya's, ask and return none."""
    by_photo = numbered_folders(photos, top)
    folders = list(dict.fromkeys(by_photo.values()))
    if not folders or job.kohya_folders is False:
        return {}
    are_captioned = captioned.issuperset(by_photo)
    is_plain = _name_subjects(folders, job, concept)
    if not is_plain and len(by_photo) == len(photos):
        is_plain = _are_laid_out_for_kohya(folders, are_captioned)
    if job.kohya_folders == "auto" and not is_plain:
        if all(folder.repeats == 1 for folder in folders) and (are_captioned or concept.prompt):
            return {}  # either answer gives the same captions and repeats
        first = max(folders, key=lambda folder: folder.repeats)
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


def _name_subjects(folders: list[KohyaFolder], job: Job, concept: Concept) -> bool:
    """Return whether every folder's words are a caption: they hold a made-up trigger, or the job's with its class."""
    trigger = trigger_in(job, concept)
    stated = " ".join(filter(None, [trigger, concept.prompt, concept.class_prompt]))
    for folder in folders:
        if has_usual_trigger(folder.words):
            continue
        if trigger and has_word(folder.words, trigger):
            is_a_caption = all(has_word(stated, word) for word in telling_words(folder.words))
        else:
            # One word alone may be any abbreviation. kohya's names go on with the class.
            is_a_caption = invented_trigger(folder.words) is not None and " " in folder.words
        if not is_a_caption:
            return False
    return True


def _are_laid_out_for_kohya(folders: list[KohyaFolder], are_captioned: bool) -> bool:
    """Return whether the folders show two of the signs of a kohya data set. One alone may be chance."""
    if any(_DATE.match(folder.words) for folder in folders):
        return False
    signs = [
        are_captioned,
        all(folder.parent.lower() in _PROJECT_FOLDERS for folder in folders),
        len({folder.repeats for folder in folders}) == 1,  # days and chapters would differ
        any(has_usual_trigger(folder.words) for folder in folders),
    ]
    return sum(signs) >= 2
