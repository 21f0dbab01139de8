"""A folder or a zip as a source of pictures, each with its captions, repeats, mask and source."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbtrain.core.job import Concept, Job
from nbtrain.core.text import tidy
from nbtrain.data import pair_names
from nbtrain.data.caption_files import CaptionFiles
from nbtrain.data.caption_lines import from_cell
from nbtrain.data.captions import trigger_in
from nbtrain.data.names import stem
from nbtrain.data.pair_tables import Listed, listed_pairs
from nbtrain.data.photos import NO_PICTURE, Entry, Findings
from nbtrain.data.roles import Roles, sort_files
from nbtrain.data.trees import Tree

_KOHYA_FOLDER = re.compile(r"([1-9]\d{0,4})_(.+)")
_YEAR_OR_CAMERA = re.compile(r"(19|20)\d\d_.+|\d{3}_(FUJI|PANA|\d{4})")
_SURELY_REPEATS = 999
_SECOND_SOURCE = "is not used, since a later row gives {} another source. For both pairs, copy that picture"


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
        job, listed = self.job, dict[str, Listed]()
        holds_sources = job.has_pairs and not (job.degrade or job.source_folder) and concept.images == job.images

        def find_sources(roles: Roles) -> list[str]:
            for table, pairs in listed_pairs(self.tree, roles.texts, roles.photos, job).items():
                roles.texts.remove(table)
                listed.update(pairs)
            named = {source for one in listed.values() for source in (one.source, *one.unused)} - listed.keys()
            marked = [] if listed else pair_names.sources_among(roles.photos, job.source_word)
            return marked or [name for name in roles.photos if name in named]

        roles = sort_files(self.tree, job.split, findings, find_sources if holds_sources else None)
        sources = self._sources(roles, listed, findings)
        trigger = trigger_in(job, concept)
        captions = {name: from_cell(one.caption, trigger) for name, one in listed.items()}
        captions |= CaptionFiles(self.tree, roles, job, trigger, findings).read()
        for picture, (repeats, name) in self.repeats_and_names(roles.photos, concept).items():
            before = ("", source) if (source := sources.get(picture)) else None
            yield Entry(picture, captions.get(picture, ()), repeats, name, roles.masks.get(picture), before=before)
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

    def _sources(self, roles: Roles, listed: dict[str, Listed], findings: Findings) -> dict[str, str]:
        """By picture."""
        job = self.job
        if not roles.sources and job.sources != "off" and (likely := pair_names.likely_source(roles.photos)):
            fix = 'for pairs, give both sides one name and set sources = "auto"; "off" ends this remark'
            findings.warnings.append((likely, f"looks like the source of a pair, and is taken as a photo; {fix}"))
        found = {name: one.source for name, one in listed.items() if one.source}
        found = found or (pair_names.match(roles.photos, roles.sources, job.source_word) if roles.sources else {})
        outranked = {source: name for name, one in listed.items() for source in one.unused}
        for source in set(roles.sources) - set(found.values()):
            remark = _SECOND_SOURCE.format(outranked[source]) if source in outranked else NO_PICTURE
            findings.warnings.append((source, remark))
        for name in roles.photos if job.has_pairs else []:
            roles.other_stems[name] = [pair_names.bare_stem(name), *([stem(found[name])] if name in found else [])]
        return found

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
