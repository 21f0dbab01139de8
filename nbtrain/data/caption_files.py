"""Give pictures the captions that lie with them, and warn of whatever looks like one and is not used."""

from __future__ import annotations

import functools
import json
import posixpath
import re
from collections import defaultdict

from nbtrain.core.job import Job
from nbtrain.core.run_folder import FORM, MODEL_CAPTIONS
from nbtrain.core.text import decode_text, fold, unfenced
from nbtrain.data import caption_lines
from nbtrain.data.names import Namesakes, stem
from nbtrain.data.photos import Findings
from nbtrain.data.roles import Roles
from nbtrain.data.tables import (
    METADATA_NAME,
    TABLE_NAME,
    Row,
    TableError,
    is_markup,
    plain_json,
    read_table,
    row_of,
    unused_columns,
)
from nbtrain.data.trees import CAPTION_SUFFIXES, DOCUMENT_SUFFIXES, Tree

Captions = dict[str, tuple[str, ...]]
MOST_CAPTION_MIB, MOST_TABLE_MIB = 1, 256
_ENDINGS = re.compile(r"(\.(txt|caption|tags|cap|text|json|rtf|md|docx?|odt|ya?ml))+$")
_TAKEOUT_ENDING = re.compile(
    r"(?<=\.\w{3})\.s(up?|upp[a-z-]*)?(\(\d+\))?$|\.supp[a-z-]*(\(\d+\))?$"
)  # .supplemental-metadata, cut to any length
_TAKEOUT_KEYS = {"photoTakenTime", "creationTime", "googlePhotosOrigin"}
_OWN_FILES = (FORM, MODEL_CAPTIONS)


class CaptionFiles:
    def __init__(self, tree: Tree, roles: Roles, job: Job, trigger: str | None, findings: Findings) -> None:
        self.tree, self.roles, self.job, self.trigger, self.findings = tree, roles, job, trigger, findings
        self.pictures = roles.photos + roles.class_images

    def read(self) -> Captions:
        """A file of the picture's own comes before its row in a table."""
        beside, others = self._paired(self.roles.texts)
        captions = {picture: found for picture, names in beside.items() if (found := self._own(picture, names))}
        own = set(captions)
        for name in sorted(others, key=lambda name: not METADATA_NAME.fullmatch(posixpath.basename(name))):
            for picture, found in self._table(name).items():
                if captions.setdefault(picture, found) != found:
                    winner = "its own caption file" if picture in own else "another table"
                    self.findings.warnings.append(
                        (picture, f"its caption in {name} is not used, since it has {winner}")
                    )
        return captions

    def text(self, name: str, most_mib: int) -> str:
        try:
            data = self.tree.read(name, most_mib * 2**20 + 1)
        except OSError as error:
            self.findings.errors.append((name, f"cannot be read ({error}). Copy it again"))
            return ""
        if len(data) > most_mib * 2**20:
            self.findings.errors.append((name, f"is over the limit of {most_mib} MiB. Shorten it, or remove it"))
            return ""
        text, guess = decode_text(data)
        if text.startswith("{\\rtf"):
            self.findings.errors.append((name, "is rich text. Save it as plain text"))
        elif guess:
            self.findings.warnings.append((name, f"is not UTF-8 and was read as {guess}; check its accents"))
        return text

    def named_by(self, table: str, name: str) -> set[str]:
        """The pictures that a table's row may mean."""
        by_path, by_name = self._index
        home = posixpath.dirname(table)
        path = _path_in(table, name)
        if found := by_path.get(path) or by_path.get("folded:" + fold(path)):
            return found
        namesakes = {one for one in by_name.get(posixpath.basename(fold(path)), ()) if one.startswith(home)}
        nearest = self._namesake(stem(name)) if len(namesakes) != 1 and self.job.reading != 1 else None
        return {nearest} if nearest else namesakes

    @functools.cached_property
    def _index(self) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
        by_path, by_name = defaultdict(set), defaultdict(set)
        for picture in self.pictures:
            by_path[picture].add(picture)
            for spelling in map(fold, self.tree.spellings(picture)):
                by_path["folded:" + spelling].add(picture)
                name = posixpath.basename(spelling)
                by_name[name].add(picture)
                by_name[posixpath.splitext(name)[0]].add(picture)
        return by_path, by_name

    @functools.cached_property
    def _left_out(self) -> set[str]:
        return set(self.tree.names) - set(self.pictures)

    def _namesake(self, path: str) -> str | None:
        """A photo comes before a class image."""
        return next(filter(None, (among.find(path) for among in self._namesakes)), None)

    @functools.cached_property
    def _namesakes(self) -> list[Namesakes]:
        return [Namesakes({name: stem(name) for name in names}) for names in (self.pictures, self.roles.photos)]

    def _paired(self, texts: list[str]) -> tuple[dict[str, list[str]], list[str]]:
        """Each picture's own files, the likeliest first, and the files that are no picture's."""
        owners, beside, others = defaultdict(list), defaultdict(list), []
        for picture in self.pictures:
            # Windows hides extensions, so a caption is often saved as a.jpg.txt or a.txt.txt.
            others_too = self.roles.other_stems.get(picture, [])
            for start in {fold(picture), posixpath.splitext(fold(picture))[0], *others_too}:
                owners[start].append(picture)
        homes = set(map(posixpath.dirname, self.pictures)) - {""}  # uploads of single files land at the top
        for name in sorted(texts, key=_likelihood):
            start = _ENDINGS.sub("", fold(name))
            found = owners.get(start) or owners.get(
                _TAKEOUT_ENDING.sub("", start) if name.endswith(".json") else "", []
            )
            if not found and posixpath.dirname(name) not in homes and start != fold(name):  # a folder of captions
                found = list(filter(None, [self._namesake(stem(f"{start}.png"))]))
            # Where pictures' names differ only in case, so do their captions'.
            for picture in [one for one in found if name.startswith(posixpath.splitext(one)[0])] or found:
                beside[picture].append(name)
            others += [] if found else [name]
        return beside, others

    def _own(self, picture: str, names: list[str]) -> tuple[str, ...]:
        found = {name: captions for name in names if (captions := self._side_file(name))}
        every = tuple(dict.fromkeys(text for captions in found.values() for text in captions))
        if len(set(found.values())) > 1:
            kinds = " and ".join(dict.fromkeys(posixpath.splitext(name)[1] for name in found))
            self.findings.warnings.append(
                (picture, f"has captions in several files ({kinds}); each draw takes one of them")
            )
        return every

    def _side_file(self, name: str) -> tuple[str, ...]:
        suffix = posixpath.splitext(name)[1].lower()
        if suffix in DOCUMENT_SUFFIXES:
            self.findings.skip_caption(name, "a caption has to be plain text; save it as .txt")
            return ()
        text = self.text(name, MOST_CAPTION_MIB)
        if suffix == ".json":
            return self._sidecar(name, text)
        if re.fullmatch(r"[\d\s.e-]*\d\.\d+[\d\s.e-]*", text[:200]):
            self.findings.skip_caption(name, "it holds only numbers, as a detector's labels do")
            return ()
        captions, how = caption_lines.from_lines(text, self.trigger)
        self.findings.warnings += [(name, how)] if how else []
        return captions

    def _sidecar(self, name: str, text: str) -> tuple[str, ...]:
        try:
            record = json.loads(plain_json(unfenced(text)), strict=False)
        except (ValueError, RecursionError):
            self.findings.skip_caption(name, "it is not valid JSON, so its caption cannot be read")
            return ()
        keys = record.keys() if isinstance(record, dict) else set()
        is_takeout = keys & _TAKEOUT_KEYS or _TAKEOUT_ENDING.search(name.removesuffix(".json"))
        captions = self._of(row_of(name, record, self.job.caption_column))
        if is_takeout and captions:
            self.findings.skip_caption(name, "a description in Google Photos is not taken for a caption")
        elif is_takeout:
            self.findings.skipped.append((name, "Google Photos' notes"))
        elif isinstance(record, dict) and any(is_markup(record[key]) for key in keys & {"caption", "description"}):
            self.findings.warnings.append((name, "its caption is a web page's text, and is not used"))
        elif not captions:
            self.findings.skip_caption(name, 'it has no caption under "caption", "text" or "tags"; set caption_column')
        return () if is_takeout else captions

    def _table(self, name: str) -> Captions:
        file, suffix = posixpath.basename(name), posixpath.splitext(name)[1].lower()
        if file in _OWN_FILES or suffix in DOCUMENT_SUFFIXES:
            self.findings.skipped.append((name, "not a picture"))
            return {}
        if suffix in CAPTION_SUFFIXES and not TABLE_NAME.fullmatch(file):
            self.findings.skip_caption(name, "a caption with no picture of that name")
            return {}
        # Only a table with the usual name must be readable. Any other may be about something else.
        is_meant, quiet = bool(METADATA_NAME.fullmatch(file)), Findings()
        text = (self if is_meant else CaptionFiles(self.tree, Roles(), self.job, None, quiet)).text(
            name, MOST_TABLE_MIB
        )
        try:
            table = read_table(text, self.job.image_column, self.job.caption_column)
        except TableError as error:
            self._refuse(name, text, str(error), is_meant)
            return {}
        rows = [
            (row, self.named_by(name, row.file)) for row in table.rows if _path_in(name, row.file) not in self._left_out
        ]
        is_about_them = any(pictures and self._of(row) for row, pictures in rows)
        if not is_about_them and (suffix == ".json" or not is_meant):
            self._refuse(name, text, "it gives no picture a caption", is_meant=False)
            return {}
        if not (table.has_named_captions or TABLE_NAME.fullmatch(file)):
            self.findings.skip_caption(name, "no column has a caption's name; call it text, or set caption_column")
            return {}
        self.findings.warnings += quiet.warnings + unused_columns(name, table.unused_columns)
        return self._captions_in(name, rows)

    def _captions_in(self, table: str, rows: list[tuple[Row, set[str]]]) -> Captions:
        found: dict[str, dict[str, None]] = defaultdict(dict)
        for row, pictures in rows:
            if len(pictures) != 1:
                fault = "fits several pictures" if pictures else "is not there"
                self.findings.warnings.append((table, f"names {row.file}, which {fault}"))
            elif captions := self._of(row):
                found[min(pictures)] |= dict.fromkeys(captions)
        if not found:
            self.findings.warnings.append((table, "gives no picture a caption"))
        return {picture: tuple(captions) for picture, captions in found.items()}

    def _refuse(self, name: str, text: str, reason: str, is_meant: bool) -> None:
        words = set(re.findall(r"[^\s\"',;:|/\\]+", fold(text[: 2**16])))
        names_pictures = any(word in self._index[1] and not word.isdecimal() for word in words)
        if is_meant and (names_pictures or not name.lower().endswith(".json") or "valid JSON" in reason):
            self.findings.errors.append((name, reason))
        elif not _TAKEOUT_KEYS & set(re.findall(r"\w+", text[: 2**12])) and (names_pictures or "caption" in fold(name)):
            self.findings.skip_caption(name, reason)
        else:
            self.findings.skipped.append((name, "not a picture, and no table of captions"))

    def _of(self, row: Row) -> tuple[str, ...]:
        return caption_lines.with_tags(
            caption_lines.from_cell(row.caption, self.trigger), caption_lines.from_cell(row.tags, self.trigger, True)
        )


def _path_in(table: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(table), name.replace("\\", "/")))


def _likelihood(name: str) -> tuple[int, int]:
    suffix = posixpath.splitext(name)[1].lower()
    return CAPTION_SUFFIXES.index(suffix) if suffix in CAPTION_SUFFIXES else len(CAPTION_SUFFIXES), -name.count(".")
