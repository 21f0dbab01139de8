"""A folder or a zip as a source of pictures, each with its captions, repeats, mask and source."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from nbtrain.core.findings import Findings, Level
from nbtrain.data.captions import caption_columns
from nbtrain.data.captions.caption_lines import from_cell
from nbtrain.data.captions.triggers import trigger_in
from nbtrain.data.layouts import kohya_folders, pair_names
from nbtrain.data.layouts.caption_files import CaptionFiles
from nbtrain.data.layouts.names import stem
from nbtrain.data.layouts.outside_tables import ask_about_table_outside
from nbtrain.data.layouts.pair_tables import Listed, listed_pairs
from nbtrain.data.layouts.roles import Roles, sort_files
from nbtrain.data.layouts.trees import Tree
from nbtrain.data.photos import Entry, warn_of_stray_source
from nbtrain.settings.job import Concept, Job


class FileSource:
    def __init__(self, tree: Tree, own_name: str, job: Job) -> None:
        self.tree, self.own_name, self.job = tree, own_name, job

    def read(self, file: str) -> bytes:
        return self.tree.read(file)

    def entries(self, findings: Findings, concept: Concept) -> Iterator[Entry]:
        job, listed = self.job, dict[str, Listed]()
        # The job's other places hold class images or sources, of which less is asked.
        holds_photos = any(concept.images == own.images for own in job.all_concepts)
        holds_sources = job.has_pairs and not (job.degrade or job.source_folder) and concept.images == job.images

        def find_sources(roles: Roles) -> list[str]:
            for table, pairs in listed_pairs(self.tree, roles.texts, roles.photos, job).items():
                roles.texts.remove(table)
                listed.update(pairs)
            named = {source for one in listed.values() for source in (one.source, *one.unused)} - listed.keys()
            marked = [] if listed else pair_names.sources_among(roles.photos, job.source_word)
            return marked or [name for name in roles.photos if name in named]

        findings += self.tree.left_out
        roles = sort_files(self.tree, job, findings, find_sources if holds_sources else None, holds_photos)
        if holds_photos and not job.sources and not job.degrade:
            self._ask_about_pairs(roles, findings)
        sources = self._sources(roles, listed, findings)
        trigger = trigger_in(job, concept)
        captions = {name: from_cell(one.caption, trigger) for name, one in listed.items()}
        files = CaptionFiles(self.tree, roles, job, trigger, findings)
        if listed:
            files.columns_found.add("image_column")
        if any(captions.values()):
            files.columns_found.add("caption_column")
        captions |= files.read()

        if holds_photos:
            captioned = {name for name, texts in captions.items() if texts}
            uncaptioned = [photo for photo in roles.photos if photo not in captioned]
            ask_about_table_outside(Path(concept.images), uncaptioned, job, findings)
            self._report_missing_columns(files.columns_found, findings)
            folders = kohya_folders.folders_that_count(
                roles.photos, captioned, roles.class_images, self.own_name, job, concept, findings
            )
        else:
            folders = kohya_folders.numbered_folders(roles.photos, self.own_name)
        for photo in roles.photos:
            folder = folders.get(photo)
            source = sources.get(photo)
            yield Entry(
                photo,
                captions.get(photo, ()),
                repeats=folder.repeats if folder else 1,
                name=folder.words if folder and not concept.prompt else "",
                mask=roles.masks.get(photo),
                before=("", source) if source else None,
            )
        folders = kohya_folders.numbered_folders(roles.class_images, self.own_name)
        for picture in roles.class_images:
            words = folders[picture].words if picture in folders else ""
            yield Entry(picture, captions.get(picture, ()), name=words, is_class_image=True)

    def _report_missing_columns(self, found: set[str], findings: Findings) -> None:
        """Only a warning here, since another of the job's concepts may have the table."""
        if any(one.level is Level.ERROR and one.setting.endswith("_column") for one in findings):
            return  # that says more
        for setting, column in caption_columns.stated(self.job).items():
            if setting not in found:
                message = f'has no table with the column "{column}". Add the table, or correct {setting} or take it out'
                findings.warn(caption_columns.COLUMN_NOT_FOUND, self.own_name, message, setting)

    def _ask_about_pairs(self, roles: Roles, findings: Findings) -> None:
        """Folders called before and after may hold an edit, or one subject on two days."""
        pair = self._first_pair(roles)
        if pair and not self.job.preserves_prior:  # a class prompt says that the job is about a subject
            message = (
                f'may be the source of {pair[1]}. Set sources = "auto" to learn the change from one to the other, or'
                ' sources = "off" to train on all of them as photos'
            )
            findings.ask("pairs_in_doubt", pair[0], message, "sources", ["auto", "off"])
        elif source := (pair[0] if pair else pair_names.likely_source(roles.photos)):
            fix = 'for pairs, give both sides one name and set sources = "auto"; "off" ends this remark'
            message = f"looks like the source of a pair, and is taken as a photo; {fix}"
            findings.warn("looks_like_a_source", source, message, "sources")

    def _first_pair(self, roles: Roles) -> tuple[str, str] | None:
        for listed in listed_pairs(self.tree, roles.texts, roles.photos, self.job).values():
            return next((one.source, name) for name, one in listed.items() if one.source)
        return pair_names.plain_pair(roles.photos)

    def _sources(self, roles: Roles, listed: dict[str, Listed], findings: Findings) -> dict[str, str]:
        """Return each picture's source."""
        job = self.job
        found = {name: one.source for name, one in listed.items() if one.source}
        if not found and roles.sources:
            found = pair_names.match(roles.photos, roles.sources, job.source_word)
        outranked = {source: name for name, one in listed.items() for source in one.unused}
        for source in set(roles.sources) - set(found.values()):
            if source in outranked:
                message = f"is not used, since a later row gives {outranked[source]} another source"
                findings.warn("second_source", source, f"{message}. For both pairs, copy that picture")
            else:
                warn_of_stray_source(source, findings)
        for name in roles.photos if job.has_pairs else []:
            roles.other_stems[name] = [pair_names.bare_stem(name), *([stem(found[name])] if name in found else [])]
        return found
