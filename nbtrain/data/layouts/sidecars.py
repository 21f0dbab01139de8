"""Read sidecar files: the caption files that are named after one picture, such as cat.txt or cat.json."""

from __future__ import annotations

import functools
import posixpath
import re
from collections import defaultdict

from nbtrain.core.text import fold
from nbtrain.data.captions import caption_columns, caption_lines
from nbtrain.data.captions.caption_columns import ColumnInDoubt, pick_column
from nbtrain.data.captions.tables import InvalidJson, caption_and_tags, is_markup, read_record
from nbtrain.data.layouts.column_choice import ColumnChoice
from nbtrain.data.layouts.names import extension, stem
from nbtrain.data.layouts.picture_index import PictureIndex
from nbtrain.data.layouts.roles import Roles
from nbtrain.data.layouts.text_files import MAX_CAPTION_MIB, UnreadableText, read_text
from nbtrain.data.layouts.trees import CAPTION_SUFFIXES, DOCUMENT_SUFFIXES

TAKEOUT_KEYS = {"photoTakenTime", "creationTime", "googlePhotosOrigin"}
"""Keys that mark a JSON file as the notes that Google Takeout saves beside each photo."""
# Takeout's ".supplemental-metadata", which it cuts to any length: ".suppl(1)" in "a.jpg.suppl(1)"
_TAKEOUT_ENDING = re.compile(r"(?<=\.\w{3})\.s(up?|upp[a-z-]*)?(\(\d+\))?$|\.supp[a-z-]*(\(\d+\))?$")
# ".txt", or ".txt.txt" as it is often saved where Windows hides extensions
_TEXT_EXTENSIONS = re.compile(r"(\.(txt|caption|tags|cap|text|json|rtf|md|docx?|odt|ya?ml))+$")
_CAPTION_FOLDER = re.compile(r"(^|[/_ -])(captions?|tags?|te?xts?|prompts?)([/_ -]|$)")  # "set/blip_captions"
_ONLY_NUMBERS = re.compile(r"[\d\s.e-]*\d\.\d+[\d\s.e-]*")  # "0 0.5 0.5 0.2 0.3"
_WORD_PROCESSOR_SUFFIXES = (".rtf", ".doc", ".docx", ".odt")


def match_sidecars(roles: Roles, index: PictureIndex) -> tuple[dict[str, list[str]], list[str]]:
    """Return each picture's sidecar files, the likeliest first, and the text files that belong to no picture."""
    pictures_by_stem: dict[str, list[str]] = defaultdict(list)
    for picture in index.pictures:
        folded = fold(picture)
        # The caption of a.jpg may be a.jpg.txt or a.txt.
        for name in {folded, posixpath.splitext(folded)[0], *roles.other_stems.get(picture, [])}:
            pictures_by_stem[name].append(picture)
    # The top does not count, since uploads of single files land there, whatever folder their picture is in.
    picture_folders = {posixpath.dirname(picture) for picture in index.pictures} - {""}

    sidecars = defaultdict(list)
    unmatched = []
    for file in sorted(roles.texts, key=_sidecar_rank):
        folded = fold(file)
        bare_name = _TEXT_EXTENSIONS.sub("", folded)
        owners = pictures_by_stem.get(bare_name)
        if not owners and file.endswith(".json"):
            owners = pictures_by_stem.get(_TAKEOUT_ENDING.sub("", bare_name))
        if not owners and bare_name != folded and posixpath.dirname(file) not in picture_folders:
            nearest = index.find_by_stem(stem(f"{bare_name}.png"))  # the file may lie in a folder of captions
            if nearest:
                owners = [nearest]
        if not owners:
            unmatched.append(file)
            continue
        # Where pictures' names differ only in case, so do their captions'.
        same_case = [picture for picture in owners if file.startswith(posixpath.splitext(picture)[0])]
        for picture in same_case or owners:
            sidecars[picture].append(file)
    return sidecars, unmatched


def _sidecar_rank(file: str) -> tuple[int, int]:
    """Return a sort key that puts .txt before rarer extensions, and a.jpg.txt before a.txt."""
    suffix = extension(file)
    rank = len(CAPTION_SUFFIXES)
    if suffix in CAPTION_SUFFIXES:
        rank = CAPTION_SUFFIXES.index(suffix)
    return rank, -file.count(".")


class SidecarReader:
    """Reads the captions in sidecar files, and reports the files that cannot be used."""

    def __init__(self, roles: Roles, index: PictureIndex, columns: ColumnChoice) -> None:
        self.roles = roles
        self.tree = index.tree
        self.columns = columns
        self.job = columns.job
        self.findings = columns.findings

    def read(self, picture: str, files: list[str]) -> tuple[str, ...]:
        """Return the distinct captions in all of a picture's sidecar files."""
        by_file = {}
        for file in files:
            try:
                captions = self._read_file(file)
                if captions:
                    self._check_folder(picture, file, captions)
                    by_file[file] = captions
            except (UnreadableText, InvalidJson) as error:
                self.findings.error("unreadable_text", file, str(error))
            except ColumnInDoubt as doubt:
                self.columns.ask(file, doubt)
        if len(set(by_file.values())) > 1:
            kinds = " and ".join(dict.fromkeys(posixpath.splitext(file)[1] for file in by_file))
            message = f"has captions in several files ({kinds}); training picks one of them each time"
            self.findings.warn("several_caption_files", picture, message)
        return tuple(dict.fromkeys(caption for captions in by_file.values() for caption in captions))

    def _read_file(self, file: str) -> tuple[str, ...]:
        suffix = extension(file)
        if suffix in _WORD_PROCESSOR_SUFFIXES:
            raise UnreadableText("a caption has to be plain text. Save it as .txt, or remove it")
        if suffix in DOCUMENT_SUFFIXES:
            self._warn_unused(file, "a caption has to be plain text; save it as .txt")
            return ()
        if suffix == ".json":
            return self._read_json(file)
        text = read_text(self.tree, file, MAX_CAPTION_MIB)
        if _ONLY_NUMBERS.fullmatch(text[:200]):
            self._warn_unused(file, "it holds only numbers, as a detector's labels do")
            return ()
        return caption_lines.from_text(text, file, self.job, self.columns.trigger, self.findings)

    def _read_json(self, file: str) -> tuple[str, ...]:
        given = self.job.caption_column
        if caption_columns.is_off(given):
            self.findings.skip("not_the_caption_column", file, 'caption_column is "off"')
            return ()
        record = read_record(read_text(self.tree, file, MAX_CAPTION_MIB))
        keys: list[str] = []
        if isinstance(record, dict):
            keys = list(record)

        is_from_takeout = TAKEOUT_KEYS.intersection(keys) or _TAKEOUT_ENDING.search(file.removesuffix(".json"))
        if is_from_takeout and not pick_column(keys, given, ()):
            if "description" in keys and record["description"]:
                reason = 'Google Photos\' description is a caption only with caption_column = "description"'
                self._warn_unused(file, reason)
            else:
                self.findings.skip("not_a_picture", file, "Google Photos' notes")
            return ()

        self.columns.seen.update(keys)
        caption, tags = caption_and_tags(record, given)
        captions = self.columns.captions_from(file, caption, tags)
        if any(key in keys and is_markup(record[key]) for key in ("caption", "description")):
            self.findings.warn("caption_is_markup", file, "its caption is a web page's text, and is not used")
        elif not captions:
            self._warn_unused(file, 'it has no caption under "caption", "text" or "tags"; set caption_column')
        return captions

    def _check_folder(self, picture: str, file: str, captions: tuple[str, ...]) -> None:
        """Raise `ColumnInDoubt` if the file lies in a folder that may as well hold licences or notes."""
        folder = posixpath.dirname(file)
        if folder in ("", posixpath.dirname(picture)) or folder in self._source_folders:
            return
        if not _CAPTION_FOLDER.search(fold(folder)):
            self.columns.require_chosen(posixpath.basename(folder), captions)

    @functools.cached_property
    def _source_folders(self) -> set[str]:
        return {posixpath.dirname(source) for source in self.roles.sources}

    def _warn_unused(self, file: str, reason: str) -> None:
        self.findings.warn("caption_unused", file, f"is not used: {reason}")
