"""Read kohya's folder names, such as `10_sks dog`: the number is a count of repeats, and the words are a caption.

Holiday photos in `12_june` have names of the same shape, so these count only where that is plain or the job says so.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

from nbtrain.core.findings import Findings
from nbtrain.core.text import tidy
from nbtrain.data.captions.triggers import folder_trigger, has_usual_trigger, has_word, telling_words, trigger_in
from nbtrain.settings.job import Concept, Job

_NUMBERED = re.compile(r"([1-9]\d{0,4})_(.+)")  # "10_sks dog"
_YEAR_OR_CAMERA = re.compile(r"(19|20)\d\d_.+|\d{3}_(CANON|NIKON|FUJI|PANA|\d{4})")  # "2024_trip" or "100_FUJI"
# What follows the number in a date: "june" in "12_june", or "06" in "12_06"
_DATE = re.compile(
    r"(?i)(\d+|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    r"|nov(ember)?|dec(ember)?)(?![a-z\d])"
)
_PROJECT_FOLDERS = ("img", "image")  # as kohya's GUI and its guides call the folder above them
_MAX_LIKELY_REPEATS = 200  # a larger number is rather a size, as in 512_cropped


@dataclass(frozen=True)
class KohyaFolder:
    """A folder whose name has kohya's shape, with the name of the folder above it."""

    name: str
    repeats: int
    words: str
    parent: str = ""

    @property
    def spaced(self) -> str:
        """Return its words with spaces in place of underscores."""
        return self.words.replace("_", " ")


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
            folder = kohya_folder(name, parent)
            if folder:
                found[picture] = folder
    return found


def folders_that_count(
    photos: list[str],
    captioned: set[str],
    class_images: list[str],
    top: str,
    job: Job,
    concept: Concept,
    findings: Findings,
) -> dict[str, KohyaFolder]:
    """Return each photo's kohya folder. Where it is in doubt that they are kohya's, ask and return none."""
    by_photo = numbered_folders(photos, top)
    folders = list(dict.fromkeys(by_photo.values()))
    if not folders or job.kohya_folders is False:
        return {}
    uncaptioned = {folder for photo, folder in by_photo.items() if photo not in captioned}
    is_plain = _all_name_a_subject(folders, job, concept)
    if not is_plain and len(by_photo) == len(photos):
        has_class_folder = bool(numbered_folders(class_images, ""))
        is_plain = _are_laid_out_for_kohya(folders, not uncaptioned, has_class_folder)
    is_auto = job.kohya_folders == "auto"
    other_subjects = _other_subjects(folders, job, concept, look_like_kohyas=is_auto and is_plain)
    # Only photos without a caption would be given the wrong subject's prompt.
    mislabelled = [folder for folder in other_subjects if folder in uncaptioned]

    if is_auto and not is_plain:
        has_same_captions = not uncaptioned or (concept.prompt and not mislabelled)
        if has_same_captions and all(folder.repeats == 1 for folder in folders):
            return {}  # either answer gives the same
        first = max(folders, key=lambda folder: folder.repeats)
        message = (
            f'may mean {first.repeats} repeats of "{first.words}", as in kohya, or be only a name. Set'
            " kohya_folders = true for the first, or false for the second"
        )
        findings.ask("kohya_folders_in_doubt", first.name, message, "kohya_folders", [True, False])
        return {}

    for folder in mislabelled:
        _refuse_other_subject(folder, concept, findings)
    for folder in folders:
        findings.note("kohya_folder", folder.name, f"is read as kohya's, so each photo in it counts x{folder.repeats}")
    return by_photo


def _other_subjects(
    folders: list[KohyaFolder], job: Job, concept: Concept, look_like_kohyas: bool
) -> list[KohyaFolder]:
    """Return those of several folders that name another subject than the job's prompt, or else its trigger."""
    stated = _key_words(concept.prompt or trigger_in(job, concept) or "")
    if not job.objective.has_subject or not stated or len({folder.words for folder in folders}) < 2:
        return []
    # 3_beach and 5_park name no subjects, so there the prompt is meant for all.
    name_subjects = any(folder_trigger(folder.words) or stated & _key_words(folder.words) for folder in folders)
    if not name_subjects and not (look_like_kohyas and concept.prompt):
        return []
    others = []
    for folder in folders:
        words = _key_words(folder.words)
        if not (words <= stated or stated <= words):
            others.append(folder)
    return others


def _key_words(text: str) -> set[str]:
    """Return the words of a prompt or a folder's name that may name a subject, in lower case."""
    return {word.casefold() for word in telling_words(text.replace("_", " "))}


def _refuse_other_subject(folder: KohyaFolder, concept: Concept, findings: Findings) -> None:
    setting = "prompt" if concept.prompt else "trigger"
    message = (
        f'may show another subject, but its photos would get the {setting} "{concept.prompt or concept.trigger}".'
        f" Leave {setting} out, so that each folder's words are its caption, or give each folder its own entry in"
        " concepts. If all show one subject, set kohya_folders = false"
    )
    findings.error("folder_names_other_subject", folder.name, message, setting)


def _all_name_a_subject(folders: list[KohyaFolder], job: Job, concept: Concept) -> bool:
    """Return whether every folder's words are a caption: they hold a made-up trigger, or the job's with its class."""
    trigger = trigger_in(job, concept)
    stated = " ".join(filter(None, [trigger, concept.prompt, concept.class_prompt]))
    for folder in folders:
        if has_usual_trigger(folder.spaced):
            continue
        if trigger and has_word(folder.words, trigger):
            is_a_caption = all(has_word(stated, word) for word in telling_words(folder.spaced))
        else:
            # One word alone may be any abbreviation. kohya's names go on with the class.
            is_a_caption = folder_trigger(folder.words) is not None and " " in folder.spaced
        if not is_a_caption:
            return False
    return True


def _are_laid_out_for_kohya(folders: list[KohyaFolder], are_captioned: bool, has_class_folder: bool) -> bool:
    """Return whether the folders show two of the signs of a kohya data set. One alone may be chance."""
    if any(_DATE.match(folder.words) or folder.repeats > _MAX_LIKELY_REPEATS for folder in folders):
        return False
    signs = [
        are_captioned,
        has_class_folder,
        all(folder.parent.lower() in _PROJECT_FOLDERS for folder in folders),
        len(folders) > 1 and len({folder.repeats for folder in folders}) == 1,  # days and chapters would differ
        any(has_usual_trigger(folder.spaced) for folder in folders),
    ]
    return sum(signs) >= 2
