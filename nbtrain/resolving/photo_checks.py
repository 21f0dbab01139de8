"""Where the photos that a new run would train on contradict the job's settings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from nbtrain.core.findings import Findings
from nbtrain.data.captions import caption_columns, caption_marks
from nbtrain.data.captions.triggers import has_word
from nbtrain.data.layouts import roles
from nbtrain.data.training_set import Item, TrainingSet
from nbtrain.settings.job import NO_TRIGGER, Concept, Job

_CLASS_WORD = re.compile(r"(class|regs?|regulari[sz]ation|priors?)(images?|imgs?|photos?|pics?|data)?")


def check_photos(said: Job, data: TrainingSet) -> Findings:
    """Return an error for each such doubt. `said` is the job as the user gave it."""
    findings = Findings()
    are_captions_in_doubt = any(error.setting == "caption_column" for error in data.errors)
    for number, concept in enumerate(data.job.all_concepts, 1):
        items = [item for item in data.items if item.scanned.concept_number == number]
        folders = _subfolders(items)
        _ask_about_class_folders(folders, concept, data.job, findings)
        _require_train_split(folders, concept, said, findings)
        if not are_captions_in_doubt:
            _require_triggers(items, concept, findings)
    _require_stated_columns(data, findings)
    return findings


def _subfolders(items: list[Item]) -> list[PurePosixPath]:
    """Return the folders that hold some of these photos. One that holds them all tells none apart."""
    homes = {item.scanned.entry.file.rpartition("/")[0] for item in items}
    chains = [set(_with_parents(home)) for home in homes]
    if not chains:
        return []
    return sorted(set.union(*chains) - set.intersection(*chains))


def _with_parents(folder: str) -> Iterator[PurePosixPath]:
    yield PurePosixPath(folder)
    yield from PurePosixPath(folder).parents


def _ask_about_class_folders(folders: list[PurePosixPath], concept: Concept, job: Job, findings: Findings) -> None:
    """class_photos may hold other dogs, or the subject at school, so its name settles nothing."""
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
        is_one_step = concept.images == job.images and concept.class_prompt and place.is_dir()
        answers = [str(place)] if is_one_step else []
        findings.ask("class_folder_in_doubt", str(folder), message, "class_images", answers)
        return  # the answer may take the folders inside it along


def _words(folder: PurePosixPath) -> list[str]:
    """Return the words of its name, in lower case. A capital starts a new one, as in DogClass."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", folder.name)]


def _require_train_split(folders: list[PurePosixPath], concept: Concept, said: Job, findings: Findings) -> None:
    """Photos without splits are all "train". With a test folder among them, that name has matched nothing."""
    names = sorted({folder.name for folder in folders})
    if said.split.casefold() != "train" or not any(map(roles.is_held_out_split, names)):
        return
    if "split" in said.model_fields_set or any(name.casefold().startswith("train") for name in names):
        findings += roles.no_such_split(concept.images, said.split, names).findings


def _require_stated_columns(data: TrainingSet, findings: Findings) -> None:
    """One concept may do without a table, but a column that none of them has is a mistake."""
    not_found = [finding for finding in data.findings if finding.code == caption_columns.COLUMN_NOT_FOUND]
    for setting in caption_columns.stated(data.job):
        places = [finding for finding in not_found if finding.setting == setting]
        if len(places) == len(data.job.all_concepts):
            findings.error("unknown_name", "", f"{places[0].file} {places[0].message}.", setting)


def _require_triggers(items: list[Item], concept: Concept, findings: Findings) -> None:
    """A trigger that is in no caption is never trained, and would still be published as the one to use."""
    for trigger in dict.fromkeys(item.chosen.trigger for item in items):
        texts = (text for item in items if item.chosen.trigger == trigger for text in item.chosen.texts)
        captions = (caption for text in texts for caption in caption_marks.expand_wildcards(text))
        if not trigger or any(has_word(caption, trigger) for caption in captions):
            continue
        message = (
            f'No caption in {Path(concept.images).name} has the trigger word "{trigger}", so it would not be learned.'
            f' Set add_trigger = true to put it before each, or set trigger to another word, or to "{NO_TRIGGER}".'
        )
        findings.ask("trigger_in_no_caption", "", message, "add_trigger", [True])
