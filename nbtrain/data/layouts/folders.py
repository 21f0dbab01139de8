"""List the pictures of a folder or a zip, each with its captions, repeats, mask and source."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from nbtrain.core.findings import Findings, Level
from nbtrain.data.captions import caption_columns
from nbtrain.data.captions.caption_lines import from_cell
from nbtrain.data.captions.triggers import trigger_in
from nbtrain.data.layouts import kohya_folders, pair_names
from nbtrain.data.layouts.caption_files import read_captions
from nbtrain.data.layouts.column_choice import ColumnChoice
from nbtrain.data.layouts.further_sources import FurtherSources
from nbtrain.data.layouts.names import stem
from nbtrain.data.layouts.outside_tables import ask_about_table_outside
from nbtrain.data.layouts.pair_tables import ListedPair, listed_pairs
from nbtrain.data.layouts.roles import Roles, sort_files
from nbtrain.data.layouts.trees import Tree
from nbtrain.data.photos import Entry, warn_of_stray_source
from nbtrain.settings.job import Concept, Job


class FileSource:
    """The `Source` for a folder or a zip. `own_name` is the name of that folder or zip."""

    def __init__(self, tree: Tree, own_name: str, job: Job) -> None:
        self.tree = tree
        self.own_name = own_name
        self.job = job

    def read(self, file: str) -> bytes:
        """Return a picture's bytes. Raises `OSError`."""
        return self.tree.read(file)

    def entries(self, findings: Findings, concept: Concept) -> Iterator[Entry]:
        """Yield the photos and then the class images, and add what is noticed about the files to `findings`."""
        job = self.job
        # The job's other folders hold class images or sources, which get fewer checks.
        holds_photos = any(concept.images == own.images for own in job.all_concepts)
        findings += self.tree.left_out
        further = FurtherSources(job)
        roles, table_pairs = self._sort_files(concept, holds_photos, further, findings)
        further.match(roles.photos)
        if holds_photos and not job.sources and not job.degrade:
            self._ask_about_pairs(roles, findings)
        sources = self._match_sources(roles, table_pairs, further.files, findings)
        if job.objective.takes_source:
            # A pair's caption may be named after either side, or after what both names share.
            for photo in roles.photos:
                roles.other_stems[photo] = [pair_names.bare_stem(photo)]
                if photo in sources:
                    roles.other_stems[photo].append(stem(sources[photo]))

        columns = ColumnChoice(job, trigger_in(job, concept), findings)
        captions = {photo: from_cell(pair.caption, columns.trigger) for photo, pair in table_pairs.items()}
        if table_pairs:
            columns.matched_settings.add("image_column")
        if any(captions.values()):
            columns.matched_settings.add("caption_column")
        captions |= read_captions(self.tree, roles, columns)

        if holds_photos:
            captioned = {picture for picture, texts in captions.items() if texts}
            uncaptioned = [photo for photo in roles.photos if photo not in captioned]
            ask_about_table_outside(Path(concept.images), uncaptioned, job, findings)
            self._warn_of_missing_columns(columns.matched_settings, findings)
            folders = kohya_folders.folders_that_count(
                roles.photos, captioned, roles.class_images, self.own_name, job, concept, findings
            )
        else:
            folders = kohya_folders.numbered_folders(roles.photos, self.own_name)

        for photo in roles.photos:
            repeats = 1
            words = ""
            if photo in folders:
                repeats = folders[photo].repeats
                if not concept.prompt:
                    words = folders[photo].words
            before = None
            if photo in sources:
                before = ("", sources[photo])
            mask = roles.masks.get(photo)
            own_captions = captions.get(photo, ())
            yield Entry(photo, own_captions, repeats, words, mask, before=before, references=further.of(photo))

        class_folders = kohya_folders.numbered_folders(roles.class_images, self.own_name)
        for picture in roles.class_images:
            words = ""
            if picture in class_folders:
                words = class_folders[picture].words
            yield Entry(picture, captions.get(picture, ()), name=words, is_class_image=True)

    def _sort_files(
        self, concept: Concept, holds_photos: bool, further: FurtherSources, findings: Findings
    ) -> tuple[Roles, dict[str, ListedPair]]:
        """Return the role of each file, and the pairs that tables list, by their target."""
        job = self.job
        holds_first_sources = job.has_source_files and not job.source_folder
        if concept.images != job.images or not (holds_first_sources or any(further.words)):
            return sort_files(self.tree, job, findings, None, holds_photos), {}

        table_pairs: dict[str, ListedPair] = {}

        def find_sources(roles: Roles) -> list[str]:
            further.find(self.tree, roles)
            if not holds_first_sources:
                return sorted(further.files)
            return list(dict.fromkeys([*find_first_sources(roles), *sorted(further.files)]))

        def find_first_sources(roles: Roles) -> list[str]:
            for table, pairs in listed_pairs(self.tree, roles.texts, roles.photos, job).items():
                roles.texts.remove(table)
                table_pairs.update(pairs)
            if not table_pairs:
                further_files = further.files
                others = [name for name in roles.photos if name not in further_files]
                return pair_names.sources_among(others, job.source_word)
            listed_sources: set[str | None] = set()
            for pair in table_pairs.values():
                listed_sources.add(pair.source)
                listed_sources.update(pair.unused)
            return [name for name in roles.photos if name in listed_sources and name not in table_pairs]

        roles = sort_files(self.tree, job, findings, find_sources, holds_photos)
        return roles, table_pairs

    def _ask_about_pairs(self, roles: Roles, findings: Findings) -> None:
        """Ask or warn if the photos look like pairs. "before" and "after" may also be one subject on two days."""
        pair = self._first_pair(roles)
        if pair:
            source, target = pair
            if not self.job.preserves_prior:  # a class prompt says that the job is about a subject
                message = (
                    f'may be the source of {target}. Set sources = "auto" to learn the change from one to the other,'
                    ' or sources = "off" to train on all of them as photos'
                )
                findings.ask("pairs_in_doubt", source, message, "sources", ["auto", "off"])
                return
        else:
            source = pair_names.likely_source(roles.photos) or ""
        if source:
            message = (
                "looks like the source of a pair, and is taken as a photo; for pairs, give both sides one name and set"
                ' sources = "auto"; "off" hides this warning'
            )
            findings.warn("looks_like_a_source", source, message, "sources")

    def _first_pair(self, roles: Roles) -> tuple[str, str] | None:
        """Return a source and its target, if a table or the files' names plainly give pairs."""
        for pairs in listed_pairs(self.tree, roles.texts, roles.photos, self.job).values():
            for target, pair in pairs.items():
                if pair.source:
                    return pair.source, target
        return pair_names.plain_pair(roles.photos)

    def _match_sources(
        self, roles: Roles, table_pairs: dict[str, ListedPair], further_files: set[str], findings: Findings
    ) -> dict[str, str]:
        """Return each photo's first source, and warn of those that are left over."""
        candidates = [name for name in roles.sources if name not in further_files]
        sources = {target: pair.source for target, pair in table_pairs.items() if pair.source}
        if not sources and candidates:
            sources = pair_names.match(roles.photos, candidates, self.job.source_word)
        target_of_unused: dict[str, str] = {}
        for target, pair in table_pairs.items():
            target_of_unused |= dict.fromkeys(pair.unused, target)
        for source in set(candidates) - set(sources.values()):
            if source in target_of_unused:
                message = (
                    f"is not used, since a later row gives {target_of_unused[source]} another source. For both pairs,"
                    " copy that picture"
                )
                findings.warn("second_source", source, message)
            else:
                warn_of_stray_source(source, findings)
        return sources

    def _warn_of_missing_columns(self, matched_settings: set[str], findings: Findings) -> None:
        """Warn of each stated column that no table has. It is no error, since another concept may have the table."""
        if any(finding.level is Level.ERROR and finding.setting.endswith("_column") for finding in findings):
            return  # that error says more
        for setting, column in caption_columns.stated(self.job).items():
            if setting not in matched_settings:
                message = f'has no table with the column "{column}". Add the table, or correct {setting} or take it out'
                findings.warn(caption_columns.COLUMN_NOT_FOUND, self.own_name, message, setting)
