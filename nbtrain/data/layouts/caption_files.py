"""Give pictures the captions that lie with them, and report whatever looks like one and is not used."""

from __future__ import annotations

import functools
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from nbtrain.core.errors import UserError
from nbtrain.core.findings import Findings
from nbtrain.core.run_folder import FORM, MODEL_CAPTIONS
from nbtrain.core.text import NOT_UTF8, decode_text, fold, unfenced
from nbtrain.data.captions import caption_columns, caption_lines
from nbtrain.data.captions.caption_columns import TAG_COLUMNS, ColumnInDoubt, is_among, pick_column
from nbtrain.data.captions.tables import (
    METADATA_NAME,
    TABLE_NAME,
    InvalidJson,
    SpiltCaption,
    Table,
    TableError,
    caption_and_tags,
    few,
    is_markup,
    plain_json,
    read_table,
)
from nbtrain.data.layouts.names import Namesakes, stem
from nbtrain.data.layouts.roles import Roles
from nbtrain.data.layouts.trees import CAPTION_SUFFIXES, DOCUMENT_SUFFIXES, Tree
from nbtrain.settings.job import Job
from nbtrain.settings.validation import did_you_mean

Captions = dict[str, tuple[str, ...]]
MOST_CAPTION_MIB, MOST_TABLE_MIB = 1, 256
_ENDINGS = re.compile(r"(\.(txt|caption|tags|cap|text|json|rtf|md|docx?|odt|ya?ml))+$")
_TAKEOUT_ENDING = re.compile(
    r"(?<=\.\w{3})\.s(up?|upp[a-z-]*)?(\(\d+\))?$|\.supp[a-z-]*(\(\d+\))?$"
)  # .supplemental-metadata, cut to any length
_TAKEOUT_KEYS = {"photoTakenTime", "creationTime", "googlePhotosOrigin"}
_OWN_FILES = (FORM, MODEL_CAPTIONS)
_WORD_PROCESSORS = (".rtf", ".doc", ".docx", ".odt")
_CAPTION_FOLDER = re.compile(r"(^|[/_ -])(captions?|tags?|te?xts?|prompts?)([/_ -]|$)")


class UnreadableText(Exception):
    """A text file that cannot be used. The message follows its name, and `start` is its first part, if any."""

    def __init__(self, message: str, start: str = "") -> None:
        super().__init__(message)
        self.start = start


class CaptionFiles:
    def __init__(self, tree: Tree, roles: Roles, job: Job, trigger: str | None, findings: Findings) -> None:
        self.tree, self.roles, self.job, self.trigger, self.findings = tree, roles, job, trigger, findings
        self.pictures = roles.photos + roles.class_images
        self._asked: set[tuple[str, ...]] = set()
        self._columns_seen: set[str] = set()
        self._lone_tags: dict[str, str] = {}
        """Captions that are only tags, each with its file."""
        self._all_have_their_own = False
        self._has_caption_table = False
        """Whether a table that is named for captions has given some."""
        self._unreadable: list[tuple[str, TableError]] = []
        """Tables of other names that mention the pictures."""
        self.columns_found: set[str] = set()
        """Those of the settings `caption_column` and `image_column` that have matched a column."""

    def read(self) -> Captions:
        """A file of the picture's own comes before its row in a table."""
        beside, others = self._paired(self.roles.texts)
        captions = {picture: found for picture, names in beside.items() if (found := self._own(picture, names))}
        own = set(captions)
        self._all_have_their_own = own.issuperset(self.roles.photos)
        for name in sorted(others, key=_rank_of_table):
            for picture, found in self._table(name).items():
                self._has_caption_table |= _is_named_for_captions(name)
                if captions.setdefault(picture, found) != found:
                    winner = "its own caption file" if picture in own else "another table"
                    message = f"its caption in {name} is not used, since it has {winner}"
                    self.findings.warn("caption_outranked", picture, message)
        self._ask_about_lone_tags()
        self._require_given_columns()
        return captions

    def _ask_about_lone_tags(self) -> None:
        if self._lone_tags and caption_columns.may_be_keywords(self._lone_tags, self.trigger, self.job):
            file = next(iter(self._lone_tags.values()))
            columns = sorted(column for column in self._columns_seen if is_among(column, TAG_COLUMNS))
            self._ask(file, ColumnInDoubt(columns))

    def _require_given_columns(self) -> None:
        """Add an error if files could hold captions, and none has the columns that the job names."""
        given = self.job.caption_column
        if given and pick_column(self._columns_seen, given, ()):
            self.columns_found.add("caption_column")
        missing = set(caption_columns.stated(self.job)) - self.columns_found
        if not missing or any(one.code == "unreadable_table" for one in self.findings):
            return
        if given and "caption_column" in missing and self._columns_seen:
            self._refuse_caption_column(given)
            return
        for name, error in self._unreadable:  # one of them must be the table that is meant
            self.findings.error("unreadable_table", name, str(error), "image_column")

    def _refuse_caption_column(self, given: str) -> None:
        columns = sorted(self._columns_seen)
        message = (
            f'caption_column is "{given}", which no file has.{did_you_mean(given, columns)} Set it to one of'
            f' {few(columns)}, or to "off".'
        )
        self.findings.error("unknown_name", "", message, "caption_column")

    def text(self, name: str, most_mib: int) -> str:
        """Return a file's text. Raises `UnreadableText`."""
        try:
            data = self.tree.read(name, most_mib * 2**20 + 1)
        except OSError as error:
            raise UnreadableText(f"cannot be read ({error}). Copy it again") from None
        if len(data) > most_mib * 2**20:
            raise UnreadableText(f"is over the limit of {most_mib} MiB. Shorten it, or remove it")
        if data.startswith(b"{\\rtf"):
            raise UnreadableText("is rich text. Save it as plain text")
        try:
            return decode_text(data, name)
        except UserError:
            # Its ASCII still shows whether it names the pictures.
            raise UnreadableText(NOT_UTF8, data[: 2**16].replace(b"\0", b"").decode("ascii", "replace")) from None

    def named_by(self, table: str, name: str) -> set[str]:
        """The pictures that a table's row may mean."""
        by_path, by_name = self._index
        home = posixpath.dirname(table)
        path = _path_in(table, name)
        if found := by_path.get(path) or by_path.get("folded:" + fold(path)):
            return found
        namesakes = {one for one in by_name.get(posixpath.basename(fold(path)), ()) if one.startswith(home)}
        nearest = self._namesake(stem(name)) if len(namesakes) != 1 else None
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
        found = {}
        for name in names:
            try:
                if captions := self._side_file(name):
                    self._require_caption_folder(picture, name, captions)
                    found[name] = captions
            except UnreadableText as error:
                self.findings.error("unreadable_text", name, str(error))
            except ColumnInDoubt as doubt:
                self._ask(name, doubt)
        if len(set(found.values())) > 1:
            kinds = " and ".join(dict.fromkeys(posixpath.splitext(name)[1] for name in found))
            message = f"has captions in several files ({kinds}); each draw takes one of them"
            self.findings.warn("several_caption_files", picture, message)
        return tuple(dict.fromkeys(text for captions in found.values() for text in captions))

    def _require_caption_folder(self, picture: str, name: str, captions: tuple[str, ...]) -> None:
        """A text of the picture's name in another folder may be its licence, or a note."""
        folder = posixpath.dirname(name)
        if folder in ("", posixpath.dirname(picture)) or name in self._beside_a_source:
            return
        if not _CAPTION_FOLDER.search(fold(folder)):
            self._require_chosen(posixpath.basename(folder), captions)

    @functools.cached_property
    def _beside_a_source(self) -> set[str]:
        folders = set(map(posixpath.dirname, self.roles.sources))
        return {name for name in self.roles.texts if posixpath.dirname(name) in folders}

    def _require_chosen(self, label: str, cells: Iterable[Any]) -> None:
        """For texts without a column's name: `label` stands in for one. Raises `ColumnInDoubt`."""
        given = self.job.caption_column
        self._columns_seen.add(label)
        if given:
            is_chosen = pick_column([label], given, ()) is not None
        else:
            is_chosen = caption_columns.all_hold(cells, self.trigger)
        if not is_chosen:
            raise ColumnInDoubt([label])

    def _ask(self, name: str, doubt: ColumnInDoubt) -> None:
        if self.job.caption_column:  # it names another
            self.findings.skip("not_the_caption_column", name, "caption_column does not name it")
        elif tuple(doubt.columns) not in self._asked:  # one answer serves for all such files
            self._asked.add(tuple(doubt.columns))
            self.findings.ask("caption_column_in_doubt", name, str(doubt), "caption_column", doubt.answers)

    def _unused(self, name: str, reason: str) -> None:
        """Whoever wrote it may have meant it to be used."""
        self.findings.warn("caption_unused", name, f"is not used: {reason}")

    def _side_file(self, name: str) -> tuple[str, ...]:
        suffix = posixpath.splitext(name)[1].lower()
        if suffix in _WORD_PROCESSORS:
            raise UnreadableText("a caption has to be plain text. Save it as .txt, or remove it")
        if suffix in DOCUMENT_SUFFIXES:
            self._unused(name, "a caption has to be plain text; save it as .txt")
            return ()
        if suffix == ".json":
            return self._sidecar(name)
        text = self.text(name, MOST_CAPTION_MIB)
        if re.fullmatch(r"[\d\s.e-]*\d\.\d+[\d\s.e-]*", text[:200]):
            self._unused(name, "it holds only numbers, as a detector's labels do")
            return ()
        return caption_lines.from_text(text, name, self.job, self.trigger, self.findings)

    def _sidecar(self, name: str) -> tuple[str, ...]:
        if caption_columns.is_off(self.job.caption_column):
            self.findings.skip("not_the_caption_column", name, 'caption_column is "off"')
            return ()
        try:
            record = json.loads(plain_json(unfenced(self.text(name, MOST_CAPTION_MIB))), strict=False)
        except (ValueError, RecursionError):
            raise UnreadableText("is not valid JSON, so its caption cannot be read. Mend it, or remove it") from None
        keys = record.keys() if isinstance(record, dict) else set()
        is_takeouts = keys & _TAKEOUT_KEYS or _TAKEOUT_ENDING.search(name.removesuffix(".json"))
        if is_takeouts and not pick_column(keys, self.job.caption_column, ()):
            if "description" in keys and record["description"]:
                self._unused(name, 'Google Photos\' description is a caption only with caption_column = "description"')
            else:
                self.findings.skip("not_a_picture", name, "Google Photos' notes")
            return ()
        self._columns_seen.update(keys)
        captions = self._joined(name, *caption_and_tags(record, self.job.caption_column))
        if any(is_markup(record[key]) for key in keys & {"caption", "description"}):
            self.findings.warn("caption_is_markup", name, "its caption is a web page's text, and is not used")
        elif not captions:
            self._unused(name, 'it has no caption under "caption", "text" or "tags"; set caption_column')
        return captions

    def _table(self, name: str) -> Captions:
        file, suffix = posixpath.basename(name), posixpath.splitext(name)[1].lower()
        if file in _OWN_FILES or suffix in DOCUMENT_SUFFIXES:
            self.findings.skip("not_a_picture", name, "not a picture")
            return {}
        if suffix in CAPTION_SUFFIXES and not TABLE_NAME.fullmatch(file):
            self._unused(name, "a caption with no picture of that name")
            return {}
        if caption_columns.is_off(self.job.caption_column):
            self.findings.skip("not_the_caption_column", name, 'caption_column is "off"')
            return {}
        text = ""
        try:
            text = self.text(name, MOST_TABLE_MIB)
            table = read_table(text, self.job.image_column, self.job.caption_column)
            return self._captions_in(name, table)
        except UnreadableText as error:
            if TABLE_NAME.fullmatch(file) or self._names_pictures(error.start):
                self.findings.error("unreadable_text", name, str(error))
            else:
                self.findings.skip("not_a_picture", name, "not a picture, and no table of captions")
        except TableError as error:
            self._refuse(name, text, error)
        except ColumnInDoubt as doubt:
            self._ask(name, doubt)
        return {}

    def _captions_in(self, name: str, table: Table) -> Captions:
        """Return the captions that a table gives. Raises `TableError` or `ColumnInDoubt`."""
        file_name = posixpath.basename(name)
        records = [(file, record) for file, record in table.records if _path_in(name, file) not in self._left_out]
        pictures = [self.named_by(name, file) for file, _ in records]
        if records and not any(pictures) and self._all_have_their_own and TABLE_NAME.fullmatch(file_name):
            self._unused(name, "it names none of the pictures")
            return {}
        if not any(pictures):
            if records:
                raise TableError(
                    f"names none of the pictures, but files such as {records[0][0][:60]}. Mend the names, or set"
                    ' caption_column = "off" to do without it'
                )
            self.findings.skip("not_a_picture", name, "not a picture, and no table of these pictures")
            return {}
        if table.has_columns:
            self.columns_found.add("image_column")
        cells = self._cells(name, Table(records, table.has_columns))
        found: dict[str, dict[str, None]] = defaultdict(dict)
        for (file, _), named, (caption, tags) in zip(records, pictures, cells, strict=True):
            captions = self._joined(name, caption, tags)
            if not named:
                self.findings.warn("row_without_picture", name, f"names {file}, which is not there")
            elif len(named) > 1 and captions:
                message = f"names {file}, which fits several pictures. Give its folder and its ending too"
                self.findings.error("ambiguous_row", name, message)
            elif captions:
                found[min(named)] |= dict.fromkeys(captions)
        if not found:
            self._unused(name, "it gives no picture a caption")
        return {picture: tuple(captions) for picture, captions in found.items()}

    def _cells(self, name: str, table: Table) -> list[tuple[Any, Any]]:
        """Return each row's caption and tags."""
        given = self.job.caption_column
        file = posixpath.basename(name)
        self._columns_seen.update(key for _, record in table.records if isinstance(record, dict) for key in record)
        if not table.has_columns:
            bare = [record for _, record in table.records if not isinstance(record, dict)]
            if bare and not TABLE_NAME.fullmatch(file):
                self._require_chosen(posixpath.splitext(file)[0], bare)
            cells = [caption_and_tags(record, given) for _, record in table.records]
            keyed = Table([(picture, record) for picture, record in table.records if isinstance(record, dict)])
            key = pick_column(keyed.text_columns(), given, caption_columns.CAPTION_COLUMNS)
            if key and not self._holds_captions(name, key, keyed.cells(key)):
                return [(None, None)] * len(cells)
            return cells
        if not given:
            column = caption_columns.caption_column(table.text_columns(), table.cells, self.trigger)
        elif not (column := pick_column(table.columns, given, ())):
            raise TableError(f"no column {given} among {few(table.columns)}. Call it so, or change caption_column")
        if column is None or not self._holds_captions(name, column, table.cells(column)):
            return [(None, None)] * len(table.records)
        if is_among(column, TAG_COLUMNS):
            return [(None, cell) for cell in table.cells(column)]
        return [(cell, None) for cell in table.cells(column)]

    def _holds_captions(self, name: str, column: str, cells: list[Any]) -> bool:
        """Return whether a table's likeliest column is to be used. Raises `ColumnInDoubt`.

        A licence or a scanned page is a "text" too, so the table's name or its cells have to bear that out.
        """
        if _is_named_for_captions(name) or not is_among(column, caption_columns.VAGUE_COLUMNS):
            return True
        if caption_columns.all_hold(cells, self.trigger):
            return True
        if self._has_caption_table or self._all_have_their_own:
            return False
        self._require_chosen(column, cells)
        return True

    def _refuse(self, name: str, text: str, error: TableError) -> None:
        """Only a table with a usual name must be readable. Any other may be about something else."""
        file = posixpath.basename(name)
        names_pictures = self._names_pictures(text)
        # Albums and other programs have a metadata.json too.
        may_be_other_json = file.lower().endswith(".json") and not (names_pictures or isinstance(error, InvalidJson))
        holds_captions = TABLE_NAME.fullmatch(file) and not may_be_other_json
        if holds_captions or (names_pictures and isinstance(error, SpiltCaption)):
            self.findings.error("unreadable_table", name, str(error), "caption_column")
        elif not _TAKEOUT_KEYS & set(re.findall(r"\w+", text[: 2**12])) and (names_pictures or "caption" in fold(name)):
            self._unused(name, str(error))
            self._unreadable.append((name, error))
        else:
            self.findings.skip("not_a_picture", name, "not a picture, and no table of captions")

    def _names_pictures(self, text: str) -> bool:
        words = set(re.findall(r"[^\s\"',;:|/\\]+", fold(text[: 2**16])))
        return any(word in self._index[1] and not word.isdecimal() for word in words)

    def _joined(self, name: str, caption: Any, tags: Any) -> tuple[str, ...]:
        """Return the captions that a caption and its tags make, in the file `name`."""
        captions = caption_lines.from_cell(caption, self.trigger)
        tag_lists = caption_lines.from_cell(tags, self.trigger, is_tags=True)
        if not captions:
            self._lone_tags |= dict.fromkeys(tag_lists, name)
        return caption_lines.with_tags(captions, tag_lists)


def _is_named_for_captions(table: str) -> bool:
    file = fold(posixpath.basename(table))
    return bool(TABLE_NAME.fullmatch(file)) or "caption" in file


def _rank_of_table(table: str) -> tuple[bool, bool]:
    """Of two tables that name one picture, the one with the lower rank counts."""
    return not METADATA_NAME.fullmatch(posixpath.basename(table)), not _is_named_for_captions(table)


def _path_in(table: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(table), name.replace("\\", "/")))


def _likelihood(name: str) -> tuple[int, int]:
    suffix = posixpath.splitext(name)[1].lower()
    return CAPTION_SUFFIXES.index(suffix) if suffix in CAPTION_SUFFIXES else len(CAPTION_SUFFIXES), -name.count(".")
