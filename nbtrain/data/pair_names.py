"""Tell the "before" pictures from the "after" ones by their names, and match them up."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Callable, Iterable

from nbtrain.data.names import Namesakes, stem

# Where two of these would do, the earlier one marks the sources: beside lr/, original/ holds the good pictures.
_SURE = ("controls?", "conditioning", r"lr(bic)?(x\d)?", "lq", "before")
_SURE_BESIDE_A_TARGET = ("sources?", "inputs?", "start")
_POSSIBLE = ("cond(ition|label)?s?", "src", "low(res)?", "noisy", "blur(ry|red)?", "degraded", "orig(inals?)?", "a")
_BEFORE = (*_SURE, *_SURE_BESIDE_A_TARGET, *_POSSIBLE)
_AFTER = r"targets?|tgt|outputs?|after|hr|hq|gt(mod\d+)?|high(res)?|edit(ed)?|results?|end|clean|sharp|b"
_ANY = "|".join([*_BEFORE, _AFTER])
_GAP = r"[-_. ]"
_MOST_UNPAIRED = 0.2


def match(pictures: list[str], sources: list[str], word: str | None = None) -> dict[str, str]:
    """Each picture's source, by name. `word` is the user's own mark for the sources."""
    marks = f"{re.escape(word)}|{_ANY}" if word else _ANY
    exact, bare = (functools.partial(_key, marks=marks, is_bare=is_bare) for is_bare in (False, True))
    rules: list[tuple[Callable[[str], str], Callable[[str], str]]] = [(exact, exact), (bare, bare)]
    if word:  # then the pictures may have an ending of the user's own too
        rules.append((lambda name: re.sub(rf"{_GAP}[^-_. /]+$", "", exact(name)), bare))
    found: dict[str, str] = {}
    for of_picture, of_source in rules:
        taken = set(found.values())
        found |= _matched(
            {name: of_picture(name) for name in pictures if name not in found},
            {name: of_source(name) for name in sources if name not in taken},
        )
    return found


def sources_among(names: list[str], word: str | None = None) -> list[str]:
    """By the layout that gives the most pairs. Empty if none gives any."""
    return _best_layout(names, [re.escape(word)] if word else _BEFORE, word)[0]


def plain_pair(names: list[str]) -> tuple[str, str] | None:
    """A source and its picture, if the names leave no doubt that these are pairs."""
    for words in (_SURE, _SURE_BESIDE_A_TARGET):
        sources, pairs = _best_layout(names, words, None)
        pairs = {name: source for name, source in pairs.items() if words is _SURE or _is_marked(name, _AFTER)}
        if pairs and len(pairs) >= (1 - _MOST_UNPAIRED) * (len(names) - len(sources)):
            return next((source, name) for name, source in pairs.items())
    return None


def source_folder(own: str, beside: Iterable[str]) -> str | None:
    """Of the folders beside the one called `own`, that which holds its sources."""
    others = sorted(name for name in beside if name != own)
    return next((name for word in _BEFORE for name in others if _in_folder(word).search(f"{name.lower()}/")), None)


def names_a_side(folder: str) -> bool:
    return re.fullmatch(_ANY, folder.lower()) is not None


def bare_stem(name: str) -> str:
    """The same for a_hr.png, a_lr.png and a.png."""
    return posixpath.join(posixpath.dirname(stem(name)), _key(posixpath.basename(name), _ANY, True))


def _best_layout(names: list[str], words: Iterable[str], own: str | None) -> tuple[list[str], dict[str, str]]:
    best: tuple[list[str], dict[str, str]] = [], {}
    stems = {name: stem(name) for name in names}
    everything = "\n".join(stems.values())
    for word in (word for word in words if re.search(word, everything)):
        for pattern in _patterns(word):
            sources = dict.fromkeys(name for name, path in stems.items() if pattern.search(path))
            pairs = match([name for name in names if name not in sources], list(sources), own) if sources else {}
            best = (list(sources), pairs) if len(pairs) > len(best[1]) else best
    return best


def _in_folder(word: str) -> re.Pattern[str]:
    return re.compile(rf"(^|/|{_GAP})({word})\d?({_GAP}[^/]*)?/")


def _patterns(word: str) -> tuple[re.Pattern[str], ...]:
    """In a folder's name, at the end of a file's, and at its start."""
    return (
        _in_folder(word),
        re.compile(rf"({_GAP}|\d|/(?=..))({word})$"),
        re.compile(rf"(^|/)({word})({_GAP}|\d)[^/]*$"),
    )


def _is_marked(name: str, marks: str) -> bool:
    return any(pattern.search(stem(name)) for pattern in _patterns(marks))


def _key(name: str, marks: str, is_bare: bool) -> str:
    """Without the folders that name a side or a scale, and if `is_bare`, without such a mark in its own name."""
    *folders, own = stem(name).split("/")
    if is_bare and len(own) > 1 and re.fullmatch(marks, own):  # each pair has a folder
        own = "-"
    elif is_bare:
        own = re.sub(rf"(?<=.)({_GAP}|(?<=\d))({marks}|x\d)$|^({marks})({_GAP}|(?=\d))", "", own)
    telling = [one for one in folders if not re.search(rf"(^|{_GAP})({marks}|x\d)\d?($|{_GAP})", one)]
    return "/".join([*telling, own])


def _matched(pictures: dict[str, str], sources: dict[str, str]) -> dict[str, str]:
    """Both have their keys. Several pictures may share a source, unless it is plainly another's."""
    among_sources, among_pictures = Namesakes(sources), Namesakes(pictures)
    found = {name: among_sources.find(key) for name, key in pictures.items()}
    return {
        name: source
        for name, source in found.items()
        if source and among_pictures.find(sources[source]) in (name, None)
    }
