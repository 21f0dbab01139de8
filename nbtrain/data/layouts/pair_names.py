"""Tell the sources of pairs ("before") from their targets ("after") by file and folder names, and match them up.

A *marker* is a word that names one side, such as the "lr" in lr/1.png or the "before" in 1_before.png.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nbtrain.data.layouts.names import stem

# Markers are regular expressions. Where two would do, the earlier one marks the sources: beside lr/, original/ holds
# the targets.
_SURE_SOURCES = ("controls?", "conditioning", "lr(bic)?", "lq", "before")
_SURE_BESIDE_A_TARGET = ("sources?", "inputs?", "start")
_POSSIBLE_SOURCES = (
    "cond(ition|label)?s?",
    "src",
    "low(res)?",
    "noisy",
    "blur(ry|red)?",
    "degraded",
    "orig(inals?)?",
    "a",
)
_SOURCE_MARKERS = (*_SURE_SOURCES, *_SURE_BESIDE_A_TARGET, *_POSSIBLE_SOURCES)
_TARGET_MARKER = r"targets?|tgt|outputs?|after|hr|hq|gt(mod)?|high(res)?|edit(ed)?|results?|end|clean|sharp|b"
_SURE_MARKER = "|".join([*_SURE_SOURCES, "after|targets?|hr|hq|gt"])
_ANY_MARKER = "|".join([*_SOURCE_MARKERS, _TARGET_MARKER])

_SURE_SOURCE_FOLDER = re.compile("|".join(_SURE_SOURCES))  # "control"
_TARGET_FOLDER = re.compile(_TARGET_MARKER)  # "target"
_SIDE_FOLDER = re.compile(_ANY_MARKER)  # either of them
_MARKER_AT_END = re.compile(rf"(?<=.)[-_. ]({_ANY_MARKER})$")  # "_hr" in "cat_hr"
_MARKER_AT_START = re.compile(rf"^({_ANY_MARKER})[-_. ]")  # "hr_" in "hr_cat"
_SCALE_AT_END = re.compile(r"(?<=.)x\d$")  # "x4" in "0001x4"
_NUMBER_OR_WORD = re.compile(r"\d+|[^\W\d_]+")  # "img" and "01" in "img_01"
_MAX_UNPAIRED_SHARE = 0.2


class _Key(NamedTuple):
    """What is left of a file's path once its markers are taken out. Both sides of a pair have the same."""

    folders: tuple[str, ...]
    name: tuple[str, ...]


def match(pictures: list[str], sources: list[str], word: str | None = None) -> dict[str, str]:
    """Return each picture's source, matching whole names first, and then the words in them.

    `word` is the user's own marker for sources.
    """
    markers = _SIDE_FOLDER
    if word:
        markers = re.compile(f"{re.escape(word)}|{_ANY_MARKER}")  # the same, or a word such as "day"
    found: dict[str, str] = {}
    if word and not word.isalpha():  # the number in "ref2" would be taken for a part of the picture's name
        bare_names = {_without_marker(source, word): source for source in sources}
        found = {picture: bare_names[name] for picture, name in match(pictures, list(bare_names)).items()}
    for by_words in (False, True):
        picture_keys = _keys(pictures, sources, markers, by_words)
        source_keys = _keys(sources, pictures, markers, by_words)
        for across_folders in (False, True):
            used = set(found.values())
            free_pictures = {name: key for name, key in picture_keys.items() if name not in found}
            free_sources = {name: key for name, key in source_keys.items() if name not in used}
            found |= _match_keys(free_pictures, free_sources, across_folders)
    return found


def sources_among(names: list[str], word: str | None = None) -> list[str]:
    """Return the files that are sources, by the layout that gives the most pairs. Empty if none gives any."""
    markers: Iterable[str] = _SOURCE_MARKERS
    if word:
        markers = [re.escape(word)]
    sources, _ = _best_layout(names, markers, word)
    return sources


def marked(names: list[str], word: str) -> list[str]:
    """Return the files that lie in a folder called `word`, or else those that have it as a word of their name."""
    in_folder = [name for name in names if word in _folders(name)]
    return in_folder or [name for name in names if _without_marker(name, word) != name]


def plain_pair(names: list[str]) -> tuple[str, str] | None:
    """Return one source and its target, if the names leave no doubt that these files are pairs."""
    for markers in (_SURE_SOURCES, _SURE_BESIDE_A_TARGET):
        sources, pairs = _best_layout(names, markers, None)
        targets = list(pairs)
        if markers is _SURE_BESIDE_A_TARGET:
            targets = [target for target in targets if _has_marker(stem(target), _TARGET_MARKER)]
        if targets and len(targets) >= (1 - _MAX_UNPAIRED_SHARE) * (len(names) - len(sources)):
            return pairs[targets[0]], targets[0]
    return None


def likely_source(names: list[str]) -> str | None:
    """Return a file that looks like a source. Folders named for both sides are enough, even if no names match."""
    pair = plain_pair(names)
    if pair:
        return pair[0]
    first_file_in = {}
    for name in reversed(names):
        for folder in _folders(name):
            first_file_in[folder] = name
    if not any(_TARGET_FOLDER.fullmatch(folder) for folder in first_file_in):
        return None
    for folder, name in first_file_in.items():
        if _SURE_SOURCE_FOLDER.fullmatch(folder):
            return name
    return None


def source_folder(own: str, beside: Iterable[str]) -> str | None:
    """Return the folder or zip that holds the sources, among those `beside` the targets' `own` folder."""
    others = sorted(name for name in beside if name != own)
    for marker in _SOURCE_MARKERS:
        for name in others:
            if _is_source_folder(name.lower().removesuffix(".zip"), marker):
                return name
    return None


def names_a_side(folder: str) -> bool:
    """Return whether a folder's whole name is a marker of either side, such as "before" or "hr"."""
    return _SIDE_FOLDER.fullmatch(folder.lower()) is not None


def bare_stem(name: str) -> str:
    """Return a file's stem without its marker. It is the same for a_hr.png, a_lr.png and a.png."""
    folder, own = posixpath.split(stem(name))
    bare = _MARKER_AT_END.sub("", own)
    if bare == own:
        bare = _MARKER_AT_START.sub("", own)
    return posixpath.join(folder, bare)


def _without_marker(name: str, word: str) -> str:
    """Return a file's name without the user's marker, as "a.png" for "a_ref2.png"."""
    folder, own = posixpath.split(name)
    whole_word = rf"(^|[-_. ]){re.escape(word)}(?![^\W_])"
    return posixpath.join(folder, re.sub(whole_word, "", own, flags=re.IGNORECASE).lstrip("-_ "))


def _has_marker(text: str, marker: str) -> bool:
    whole_word = rf"(?<![^\W\d_])({marker})(x\d)?(?![^\W\d_])"  # "lr" in "01_lr" or "lrx4", but not in "already"
    return re.search(whole_word, text) is not None


def _is_source_folder(folder: str, marker: str) -> bool:
    if marker in _POSSIBLE_SOURCES:
        # An everyday word has to be nearly all of the name, as in "train_low_res".
        whole_name = rf"((train|test|val)[-_ ]?)?({marker})([-_ ]?(res|images?|imgs?))?"
        return re.fullmatch(whole_name, folder) is not None
    if not _has_marker(folder, marker):
        return False
    holds_both_sides = marker in _SOURCE_MARKERS and _has_marker(folder, "after|target|hr")  # "before_after"
    return not holds_both_sides


def _best_layout(names: list[str], markers: Iterable[str], word: str | None) -> tuple[list[str], dict[str, str]]:
    """Return the sources, and each target's source, for the marker that pairs up the most sources."""
    best_sources: list[str] = []
    best_pairs: dict[str, str] = {}
    stems = {name: stem(name) for name in names}
    all_stems = "\n".join(stems.values())
    for marker in markers:
        if not _has_marker(all_stems, marker):
            continue
        for sources in (_marked_by_folder(stems, marker), _marked_by_name(stems, marker)):
            if not sources:
                continue
            pairs = match(sorted(stems.keys() - set(sources)), sources, word)
            if len(set(pairs.values())) > len(set(best_pairs.values())):
                best_sources = sources
                best_pairs = pairs
    return best_sources, best_pairs


def _marked_by_folder(stems: dict[str, str], marker: str) -> list[str]:
    folders_of = {name: path.split("/")[:-1] for name, path in stems.items()}
    all_folders = {folder for folders in folders_of.values() for folder in folders}
    marked = {folder for folder in all_folders if _is_source_folder(folder, marker)}
    return [name for name, folders in folders_of.items() if not marked.isdisjoint(folders)]


def _marked_by_name(stems: dict[str, str], marker: str) -> list[str]:
    if marker == "a":
        marker = r"(?<=[\W\d_])a$"  # only as an ending: "01_a", but not "a dog"
    return [name for name, path in stems.items() if _has_marker(posixpath.basename(path), marker)]


def _folders(name: str) -> list[str]:
    return stem(name).split("/")[:-1]


def _words(name: str) -> list[str]:
    """Return the words and numbers in a file's own name, without padding or a scale: 0001x4.png gives "1"."""
    own = _SCALE_AT_END.sub("", posixpath.basename(stem(name)))
    return [word.lstrip("0") or "0" for word in _NUMBER_OR_WORD.findall(own)]


def _shares(names: list[str], parts_of: Callable[[str], list[str]]) -> dict[str, float]:
    """Return, for each folder or word, the share of the names that have it."""
    counts = Counter(part for name in names for part in set(parts_of(name)))
    return {part: count / len(names) for part, count in counts.items()}


def _keys(names: list[str], other_side: list[str], markers: re.Pattern[str], by_words: bool) -> dict[str, _Key]:
    """Return the key of each file of one side, made of its whole name or, with `by_words`, of the words in it."""
    side_folders = _side_folders(names, other_side, markers)
    side_words: set[str] = set()
    if by_words:
        side_words = _side_words(names, other_side, markers)
    keys = {}
    for name in names:
        folders = tuple(folder for folder in _folders(name) if folder not in side_folders)
        if by_words:
            own = tuple(word for word in _words(name) if word not in side_words or word.isdecimal())
        else:
            own = (posixpath.basename(stem(name)),)
        keys[name] = _Key(folders, own)
    return keys


def _side_folders(names: list[str], other_side: list[str], markers: re.Pattern[str]) -> set[str]:
    """Return the folders that mark this side: the other side lacks them, and they are a marker or in every path."""
    other_shares = _shares(other_side, _folders)
    found = set()
    for folder, share in _shares(names, _folders).items():
        if folder in other_shares:
            continue
        if share == 1 or markers.fullmatch(folder) or _has_marker(folder, _SURE_MARKER):
            found.add(folder)
    return found


def _side_words(names: list[str], other_side: list[str], markers: re.Pattern[str]) -> set[str]:
    """Return the words that mark this side: a marker that is common only here, or any word in every name only here."""
    other_shares = _shares(other_side, _words)
    found = set()
    for word, share in _shares(names, _words).items():
        is_common_only_here = share > 0.5 and other_shares.get(word, 0) < 0.5
        is_in_every_name = share == 1 and word not in other_shares and len(names) > 1
        if is_in_every_name or (is_common_only_here and markers.fullmatch(word)):
            found.add(word)
    return found


def _match_keys(pictures: dict[str, _Key], sources: dict[str, _Key], across_folders: bool) -> dict[str, str]:
    """Return the source of each picture that has exactly one with its key.

    With `across_folders`, one side may lie in a subfolder and the other not. Several pictures may then share a source.
    """
    by_key = defaultdict(list)
    by_name = defaultdict(list)
    for source, key in sources.items():
        by_key[key].append(source)
        by_name[key.name].append(source)
    found = {}
    for picture, key in pictures.items():
        if not key.name and (across_folders or not key.folders):
            continue  # nothing is left to match it by
        if not across_folders:
            candidates = by_key[key]
        elif key.folders:
            candidates = by_key[_Key((), key.name)]
        else:
            candidates = by_name[key.name]
        if len(candidates) == 1:
            found[picture] = candidates[0]
    return found
