"""Find contradictions between a new job's settings and the photos that it would train on."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath

from nbtrain.core.findings import Findings
from nbtrain.data.captions import caption_columns, caption_marks
from nbtrain.data.captions.triggers import has_word
from nbtrain.data.layouts import roles
from nbtrain.data.training_set import Item, TrainingSet
from nbtrain.settings.job import NO_TRIGGER, Concept, Job

# "class", "reg", "classimages", "regularization"
_CLASS_WORD = re.compile(r"(class|regs?|regulari[sz]ation|priors?)(images?|imgs?|photos?|pics?|data)?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")  # "Dog" and "Class" in DogClass_2


def check_photos(given_job: Job, data: TrainingSet) -> Findings:
    """Return an error for each contradiction. `given_job` is the job as the user gave it, without defaults."""
    findings = Findings()
    are_captions_in_doubt = any(error.setting == "caption_column" for error in data.errors)
    for number, concept in enumerate(data.job.all_concepts, 1):
        items = [item for item in data.items if item.scanned.concept_number == number]
        folders = _subfolders(items)
        _ask_about_class_folders(folders, concept, data.job, findings)
        _require_train_split(folders, concept, given_job, findings)
        if not are_captions_in_doubt:
            _require_triggers(items, concept, findings)
    _require_stated_columns(data, findings)
    return findings


def _subfolders(items: list[Item]) -> list[PurePosixPath]:
    """Return the folders that hold some of these photos, but not all of them."""
    if not items:
        return []
    ancestries = []
    for name in {item.scanned.entry.file.rpartition("/")[0] for item in items}:
        folder = PurePosixPath(name)
        ancestries.append({folder, *folder.parents})
    return sorted(set.union(*ancestries) - set.intersection(*ancestries))


def _ask_about_class_folders(folders: list[PurePosixPath], concept: Concept, job: Job, findings: Findings) -> None:
    """Ask about a folder such as class_photos, which may hold other dogs, or the subject at school."""
    # DreamBooth's guides keep the subject in "instance", beside "class".
    expects_class = concept.class_prompt or any("instance" in _words(folder) for folder in folders)
    if not expects_class:
        return
    for folder in folders:
        class_words = filter(_CLASS_WORD.fullmatch, _words(folder))
        if all(has_word(concept.prompt or "", word) for word in class_words):  # the subject may be called Reg
            continue
        place = Path(concept.images, folder)
        fix = "set class_images to that folder"
        if not concept.class_prompt:
            fix += ", and give a class_prompt"
        if not place.is_dir():
            fix = f"unpack the zip, {fix}"
        message = (
            f"may hold class images, which would be trained as your subject. If so, {fix}. If they do show your"
            " subject, rename the folder"
        )
        answers = []
        if concept.images == job.images and concept.class_prompt and place.is_dir():
            answers.append(str(place))  # this one setting is all that it takes
        findings.ask("class_folder_in_doubt", str(folder), message, "class_images", answers)
        return  # the answer may take the folders inside it along


def _words(folder: PurePosixPath) -> list[str]:
    """Return the words of its name, in lower case. A capital starts a new one, as in DogClass."""
    return [word.lower() for word in _WORD.findall(folder.name)]


def _require_train_split(folders: list[PurePosixPath], concept: Concept, given_job: Job, findings: Findings) -> None:
    """Report a test folder that would be trained on, because no folder matched the split "train"."""
    names = sorted({folder.name for folder in folders})
    if given_job.split.casefold() != "train" or not any(map(roles.is_held_out_split, names)):
        return
    if "split" in given_job.model_fields_set or any(name.casefold().startswith("train") for name in names):
        findings += roles.no_such_split(concept.images, given_job.split, names).findings


def _require_stated_columns(data: TrainingSet, findings: Findings) -> None:
    """Report a column that the job names, and that no concept's table has."""
    not_found = [finding for finding in data.findings if finding.code == caption_columns.COLUMN_NOT_FOUND]
    for setting in caption_columns.stated(data.job):
        places = [finding for finding in not_found if finding.setting == setting]
        if len(places) == len(data.job.all_concepts):
            findings.error("unknown_name", "", f"{places[0].file} {places[0].message}.", setting)


def _require_triggers(items: list[Item], concept: Concept, findings: Findings) -> None:
    """Ask about a trigger that is in no caption. It would not be learned, yet be published as the one to use."""
    for trigger in dict.fromkeys(item.chosen.trigger for item in items):
        if not trigger:
            continue
        if any(_mentions(item, trigger) for item in items if item.chosen.trigger == trigger):
            continue
        message = (
            f'No caption in {Path(concept.images).name} has the trigger word "{trigger}", so it would not be learned.'
            f' Set add_trigger = true to put it before each, or set trigger to another word, or to "{NO_TRIGGER}".'
        )
        findings.ask("trigger_in_no_caption", "", message, "add_trigger", [True])


def _mentions(item: Item, word: str) -> bool:
    for text in item.chosen.texts:
        if any(has_word(caption, word) for caption in caption_marks.expand_wildcards(text)):
            return True
    return False
