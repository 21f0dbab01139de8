"""Pair the pictures in a folder or zip with their captions."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from nbtrain.core.job import Job
from nbtrain.core.text import decode_text, fold, tidy
from nbtrain.data import decode
from nbtrain.data.photos import Entry, Findings
from nbtrain.data.tables import TABLE_NAME, TableError, read_table
from nbtrain.data.trees import CAPTION_SUFFIXES, Tree

# At most three digits, so that 2024_holiday is a name and not a count.
_KOHYA_FOLDER = re.compile(r"([1-9]\d{0,2})_(.+)")
_MOST_CAPTION_MIB, _MOST_TABLE_MIB = 1, 256
_SPLITS = {"train", "test", "validation", "valid", "val"}
_SKIP_REASONS = {
    ".zip": "a zip inside the folder; give the zip itself as images",
    ".rtf": "rich text; save the caption as plain text",
    **dict.fromkeys((".rar", ".7z", ".tar", ".gz", ".tgz"), "an archive that is not a zip; unpack it"),
    **dict.fromkeys((".mov", ".mp4"), "a video"),
    # Opened as TIFF, these give only their thumbnail.
    **dict.fromkeys(
        (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".jxl"),
        "camera RAW or JPEG XL; export it as JPEG",
    ),
}


class FileSource:
    def __init__(self, tree: Tree, own_name: str, job: Job) -> None:
        self.tree, self.own_name, self.job = tree, own_name, job

    def read(self, file: str) -> bytes:
        return self.tree.read(file)

    def entries(self, findings: Findings, prompt: str | None) -> Iterator[Entry]:
        pictures, side_files, tables = self._sort(findings)
        captions: dict[str, str] = {}
        for table in tables:
            captions |= self._table_captions(table, pictures, findings)
        captions |= self._side_captions(side_files, pictures, findings)
        folders = {picture: self._kohya_folder(picture) for picture in pictures}
        # One prompt cannot stand for several concepts, so then each folder's name does.
        names_win = not prompt or len({folder[1] for folder in folders.values() if folder}) > 1
        for picture, folder in folders.items():
            repeats, name = folder or (1, "")
            fallback = name if names_win else ""
            yield Entry(picture, captions.get(picture, fallback), repeats, fallback.partition(" ")[0] or None)

    def _sort(self, findings: Findings) -> tuple[list[str], list[str], list[str]]:
        pictures, side_files, tables = [], [], []
        tops = {fold(name).partition("/")[0] for name in self.tree.names if "/" in name}
        other_splits = _SPLITS - {self.job.split} if self.job.split in tops else set()
        for name in sorted(self.tree.names, key=lambda name: (fold(name), name)):
            suffix = posixpath.splitext(name)[1].lower()
            if fold(name).partition("/")[0] in other_splits:
                findings.skipped.append((name, f"not in the {self.job.split} split"))
            elif TABLE_NAME.fullmatch(posixpath.basename(name)):
                tables.append(name)
            elif suffix in CAPTION_SUFFIXES:
                side_files.append(name)
            elif suffix in decode.SUFFIXES or (suffix not in _SKIP_REASONS and self._is_picture(name)):
                pictures.append(name)
            else:
                findings.skipped.append((name, _SKIP_REASONS.get(suffix, "not a picture")))
        return pictures, side_files, tables

    def _is_picture(self, name: str) -> bool:
        try:
            return decode.is_picture(self.tree.read(name, 16))
        except OSError:
            return False

    def _text(self, name: str, findings: Findings, most_mib: int) -> str:
        try:
            data = self.tree.read(name, most_mib * 2**20 + 1)
        except OSError as error:
            findings.errors.append((name, f"cannot be read ({error}). Copy it again"))
            return ""
        if len(data) > most_mib * 2**20:
            findings.errors.append((name, f"is over the limit of {most_mib} MiB. Shorten it, or remove it"))
            return ""
        text, guess = decode_text(data)
        if text.startswith("{\\rtf"):
            findings.errors.append((name, "is rich text. Save it as plain text"))
        elif guess:
            findings.warnings.append((name, f"is not UTF-8 and was read as {guess}; check its accents"))
        return text

    def _side_captions(self, side_files: list[str], pictures: list[str], findings: Findings) -> dict[str, str]:
        exact, folded = set(side_files), {fold(name): name for name in side_files}
        captions, used = {}, set()
        for picture in pictures:
            stem = posixpath.splitext(picture)[0]
            # Windows hides extensions, so a caption is often saved as a.jpg.txt or a.txt.txt.
            wanted = [start + suffix for start in (picture, stem, stem + ".txt") for suffix in CAPTION_SUFFIXES]
            found = [name if name in exact else folded[fold(name)] for name in wanted if fold(name) in folded]
            used.update(found)
            if text := next(filter(None, (tidy(self._text(name, findings, _MOST_CAPTION_MIB)) for name in found)), ""):
                captions[picture] = text
        findings.skipped += [
            (name, "a caption with no picture of that name") for name in side_files if name not in used
        ]
        return captions

    def _table_captions(self, table: str, pictures: list[str], findings: Findings) -> dict[str, str]:
        try:
            rows = read_table(
                self._text(table, findings, _MOST_TABLE_MIB), self.job.image_column, self.job.caption_column
            )
        except TableError as error:
            findings.errors.append((table, str(error)))
            return {}
        home = posixpath.dirname(table)
        by_path, by_name = defaultdict(set), defaultdict(set)
        for picture in pictures:
            by_path[picture].add(picture)
            for spelling in map(fold, self.tree.spellings(picture)):
                by_path["folded:" + spelling].add(picture)
                if picture.startswith(home):
                    name = posixpath.basename(spelling)
                    by_name[name].add(picture)
                    by_name[posixpath.splitext(name)[0]].add(picture)
        captions: dict[str, str] = {}
        for name, caption in rows:
            path = posixpath.normpath(posixpath.join(home, name.replace("\\", "/")))
            matches = (
                by_path.get(path) or by_path.get("folded:" + fold(path)) or by_name.get(posixpath.basename(fold(path)))
            )
            if not matches or len(matches) > 1:
                findings.warnings.append(
                    (table, f"names {name}, which {'fits several pictures' if matches else 'is not there'}")
                )
            elif caption and captions.setdefault(min(matches), caption) != caption:
                findings.warnings.append((table, f"gives {name} two captions; the first is used"))
        if not captions:
            findings.warnings.append((table, "gives no picture a caption"))
        return captions

    def _kohya_folder(self, picture: str) -> tuple[int, str] | None:
        for folder in reversed([self.own_name, *picture.split("/")[:-1]]):
            if match := _KOHYA_FOLDER.fullmatch(folder):
                return int(match[1]), tidy(match[2])
        return None
