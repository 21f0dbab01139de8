"""A folder or a zip as a source of pictures, each with its captions, repeats and mask."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbtrain.core.job import Concept, Job
from nbtrain.core.text import tidy
from nbtrain.data.caption_files import CaptionFiles
from nbtrain.data.captions import trigger_word
from nbtrain.data.photos import Entry, Findings
from nbtrain.data.roles import sort_files
from nbtrain.data.trees import Tree

_KOHYA_FOLDER = re.compile(r"([1-9]\d{0,4})_(.+)")
_YEAR_OR_CAMERA = re.compile(r"(19|20)\d\d_.+|\d{3}_(FUJI|PANA|\d{4})")
_SURELY_REPEATS = 999


def kohya_folder(folder: str) -> tuple[int, str] | None:
    """The repeats and the name in "10_sks dog"."""
    match = None if _YEAR_OR_CAMERA.fullmatch(folder) else _KOHYA_FOLDER.fullmatch(folder)
    return (int(match[1]), tidy(match[2])) if match else None


class FileSource:
    def __init__(self, tree: Tree, own_name: str, job: Job) -> None:
        self.tree, self.own_name, self.job = tree, own_name, job

    def read(self, file: str) -> bytes:
        return self.tree.read(file)

    def entries(self, findings: Findings, concept: Concept) -> Iterator[Entry]:
        roles = sort_files(self.tree, self.job.split, findings)
        captions = CaptionFiles(self.tree, roles, self.job, trigger_word(concept), findings).read()
        for picture, (repeats, name) in self.repeats_and_names(roles.photos, concept).items():
            yield Entry(picture, captions.get(picture, ()), repeats, name, roles.masks.get(picture))
        for picture, (_, name) in self.repeats_and_names(roles.class_images, None).items():
            yield Entry(picture, captions.get(picture, ()), name=name, is_class_image=True)
        findings.warnings += self._doubts(roles.photos)

    def repeats_and_names(self, pictures: list[str], concept: Concept | None) -> dict[str, tuple[int, str]]:
        """From kohya's folders, such as "10_sks dog". The name is empty where the prompt stands for it."""
        found = {}
        for picture in pictures:
            counted = filter(None, map(self.kohya_folder, reversed(self._folders_of(picture))))
            found[picture] = next(counted, (1, ""))
        # One prompt cannot stand for several concepts, so then each folder's name does.
        names_win = not (concept and concept.prompt) or len({name for _, name in found.values() if name}) > 1
        return {picture: (repeats, name if names_win else "") for picture, (repeats, name) in found.items()}

    def kohya_folder(self, folder: str) -> tuple[int, str] | None:
        return kohya_folder(folder)

    def _folders_of(self, picture: str) -> list[str]:
        return [self.own_name, *picture.split("/")[:-1]]

    def _doubts(self, pictures: list[str]) -> list[tuple[str, str]]:
        folders = {folder for picture in pictures for folder in self._folders_of(picture)}
        read = {folder: self.kohya_folder(folder) for folder in sorted(folders) if _KOHYA_FOLDER.fullmatch(folder)}
        doubts = []
        for folder, found in read.items():
            if found and found[0] > _SURELY_REPEATS:
                doubts.append((folder, f"is read as {found[0]} repeats. If that number is part of its name, rename it"))
            elif not found and any(read.values()):
                doubts.append((folder, "is read as a name, and not as repeats. For so many, set them in a concept"))
        return doubts
