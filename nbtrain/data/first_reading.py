"""A folder as `reading = 1` takes it. Runs that began so go on so, which is why these rules must never change."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress

from nbtrain.core.job import Concept
from nbtrain.core.text import fold, tidy
from nbtrain.data.caption_files import MOST_CAPTION_MIB, MOST_TABLE_MIB, CaptionFiles
from nbtrain.data.folders import FileSource
from nbtrain.data.photos import Entry, Findings
from nbtrain.data.roles import SPLITS, Roles, in_order, is_picture
from nbtrain.data.tables import METADATA_NAME, TableError, first_text, read_table

_SUFFIXES = (".txt", ".caption")


class FirstFileSource(FileSource):
    def entries(self, findings: Findings, concept: Concept) -> Iterator[Entry]:
        tops = {fold(name).partition("/")[0] for name in self.tree.names if "/" in name}
        other_splits = SPLITS - {self.job.split} if self.job.split in tops else set()
        names = [name for name in in_order(self.tree) if fold(name).partition("/")[0] not in other_splits]
        tables = [name for name in names if METADATA_NAME.fullmatch(posixpath.basename(name))]
        side_files = {name for name in names if name.lower().endswith(_SUFFIXES)} - set(tables)
        pictures = [name for name in names if name not in side_files and is_picture(self.tree, name)]
        files, captions = CaptionFiles(self.tree, Roles(pictures), self.job, None, findings), dict[str, str]()
        for table in tables:
            captions |= self._in_table(files, table)
        folded = {fold(name): name for name in names if name in side_files}
        for picture, (repeats, name) in self.repeats_and_names(pictures, concept).items():
            stem = posixpath.splitext(picture)[0]
            wanted = [start + suffix for start in (picture, stem, stem + ".txt") for suffix in _SUFFIXES]
            found = [one if one in side_files else folded[fold(one)] for one in wanted if fold(one) in folded]
            texts = [*(tidy(files.text(one, MOST_CAPTION_MIB)) for one in found), captions.get(picture, "")]
            yield Entry(picture, tuple(filter(None, texts))[:1], repeats, name)

    def kohya_folder(self, folder: str) -> tuple[int, str] | None:
        match = re.fullmatch(r"([1-9]\d{0,2})_(.+)", folder)
        return (int(match[1]), tidy(match[2])) if match else None

    def _in_table(self, files: CaptionFiles, table: str) -> dict[str, str]:
        captions: dict[str, str] = {}
        with suppress(TableError):  # the run's record then tells that the captions have changed
            for row in read_table(
                files.text(table, MOST_TABLE_MIB), self.job.image_column, self.job.caption_column
            ).rows:
                pictures, caption = files.named_by(table, row.file), first_text(row.caption) or first_text(row.tags)
                if len(pictures) == 1 and caption:
                    captions.setdefault(min(pictures), caption)
        return captions
