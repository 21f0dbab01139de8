"""Tell the "before" pictures from the "after" ones by their names, and match them up."""

from __future__ import annotations

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from nbtrain.data.layouts.names import stem

# Where two of these would do, the earlier one marks the sources: beside lr/, original/ holds the good pictures.
_SURE = ("controls?", "conditioning", "lr(bic)?", "lq", "before")
_SURE_BESIDE_A_TARGET = ("sources?", "inputs?", "start")
_POSSIBLE = ("cond(ition|label)?s?", "src", "low(res)?", "noisy", "blur(ry|red)?", "degraded", "orig(inals?)?", "a")
_BEFORE = (*_SURE, *_SURE_BESIDE_A_TARGET, *_POSSIBLE)
_AFTER = r"targets?|tgt|outputs?|after|hr|hq|gt(mod)?|high(res)?|edit(ed)?|results?|end|clean|sharp|b"
_ANY = "|".join([*_BEFORE, _AFTER])
_MOST_UNPAIRED = 0.2

Key = tuple[tuple[str, ...], tuple[str, ...]]
"""What is left of a file's folders, and of its own name, once its side is taken out."""


def match(pictures: list[str], sources: list[str], word: str | None = None) -> dict[str, str]:
    """Each picture's source: by the very name, and else by its words. `word` is the user's own mark for sources."""
    marks, found = f"{re.escape(word)}|{_ANY}" if word else _ANY, dict[str, str]()
    for is_loose in (False, True):
        of_pictures, of_sources = _keys(pictures, sources, marks, is_loose), _keys(sources, pictures, marks, is_loose)
        for is_flat in (False, True):
            taken = set(found.values())
            found |= _matched(
                {name: key for name, key in of_pictures.items() if name not in found},
                {name: key for name, key in of_sources.items() if name not in taken},
                is_flat,
            )
    return found


def sources_among(names: list[str], word: str | None = None) -> list[str]:
    """By the layout that gives the most pairs. Empty if none gives any."""
    return _best_layout(names, [re.escape(word)] if word else _BEFORE, word)[0]


def plain_pair(names: list[str]) -> tuple[str, str] | None:
    """A source and its picture, if the names leave no doubt that these are pairs."""
    for words in (_SURE, _SURE_BESIDE_A_TARGET):
        sources, pairs = _best_layout(names, words, None)
        pairs = {name: source for name, source in pairs.items() if words is _SURE or _has(_AFTER, stem(name))}
        if pairs and len(pairs) >= (1 - _MOST_UNPAIRED) * (len(names) - len(sources)):
            return next((source, name) for name, source in pairs.items())
    return None


def likely_source(names: list[str]) -> str | None:
    """Also where the folders are named as for pairs, and the files' names do not match."""
    if pair := plain_pair(names):
        return pair[0]
    by_folder = {folder: name for name in reversed(names) for folder in _folders(name)}
    if not any(re.fullmatch(_AFTER, folder) for folder in by_folder):
        return None
    return next((name for folder, name in by_folder.items() if re.fullmatch("|".join(_SURE), folder)), None)


def source_folder(own: str, beside: Iterable[str]) -> str | None:
    """Of the folders beside the one called `own`, that which holds its sources."""
    others = sorted(name for name in beside if name != own)
    return next((name for word in _BEFORE for name in others if _is_for(word, name.lower().removesuffix(".zip"))), None)


def names_a_side(folder: str) -> bool:
    return re.fullmatch(_ANY, folder.lower()) is not None


def bare_stem(name: str) -> str:
    """The same for a_hr.png, a_lr.png and a.png."""
    folder, own = posixpath.split(stem(name))
    shorter = re.sub(rf"(?<=.)[-_. ]({_ANY})$", "", own)
    return posixpath.join(folder, re.sub(rf"^({_ANY})[-_. ]", "", own) if shorter == own else shorter)


def _has(word: str, text: str) -> bool:
    return re.search(rf"(?<![^\W\d_])({word})(x\d)?(?![^\W\d_])", text) is not None


def _is_for(word: str, folder: str) -> bool:
    """An everyday word has to be nearly all of the name, and "before_after" is for both sides."""
    if word in _POSSIBLE:
        return re.fullmatch(rf"((train|test|val)[-_ ]?)?({word})([-_ ]?(res|images?|imgs?))?", folder) is not None
    return _has(word, folder) and (word not in _BEFORE or not _has("after|target|hr", folder))


def _layouts(stems: dict[str, str], word: str) -> Iterator[list[str]]:
    """The sources if the word is in their folder's name, and if it is in their own."""
    parts = {name: path.split("/") for name, path in stems.items()}
    folders = {folder for folder in {one for path in parts.values() for one in path[:-1]} if _is_for(word, folder)}
    yield [name for name, path in parts.items() if not folders.isdisjoint(path[:-1])]
    own = r"(?<=[\W\d_])a$" if word == "a" else word
    yield [name for name, path in parts.items() if _has(own, path[-1])]


def _best_layout(names: list[str], words: Iterable[str], own: str | None) -> tuple[list[str], dict[str, str]]:
    best: tuple[list[str], dict[str, str]] = [], {}
    stems = {name: stem(name) for name in names}
    everything = "\n".join(stems.values())
    for word in (word for word in words if _has(word, everything)):
        for sources in filter(None, _layouts(stems, word)):
            pairs = match(sorted(stems.keys() - set(sources)), sources, own)
            best = (sources, pairs) if len(set(pairs.values())) > len(set(best[1].values())) else best
    return best


def _folders(name: str) -> list[str]:
    return stem(name).split("/")[:-1]


def _words(name: str) -> list[str]:
    """Numbers lose their padding, and the name its scale: 0001x4 is 1."""
    own = re.sub(r"(?<=.)x\d$", "", posixpath.basename(stem(name)))
    return [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", own)]


def _shares(names: list[str], parts: Callable[[str], list[str]]) -> dict[str, float]:
    counts = Counter(part for name in names for part in set(parts(name)))
    return {part: count / len(names) for part, count in counts.items()}


def _keys(names: list[str], others: list[str], marks: str, is_loose: bool) -> dict[str, Key]:
    """A folder or a word marks a side if the other side lacks it, and it is a usual mark or in every name."""
    folders, theirs = _shares(names, _folders), _shares(others, _folders)
    sides = {one for one, share in folders.items() if one not in theirs and (share == 1 or _names_one(marks, one))}
    words, theirs = (_shares(side, _words) if is_loose else {} for side in (names, others))
    usual = {one for one, share in words.items() if share > 0.5 > theirs.get(one, 0) and re.fullmatch(marks, one)}
    usual |= {one for one, share in words.items() if share == 1 and one not in theirs and len(names) > 1}

    def own(name: str) -> tuple[str, ...]:
        kept = [one for one in _words(name) if one not in usual or one.isdecimal()]
        return tuple(kept) if is_loose else (posixpath.basename(stem(name)),)

    return {name: (tuple(one for one in _folders(name) if one not in sides), own(name)) for name in names}


def _names_one(marks: str, folder: str) -> bool:
    return re.fullmatch(marks, folder) is not None or _has("|".join([*_SURE, "after|targets?|hr|hq|gt"]), folder)


def _matched(pictures: dict[str, Key], sources: dict[str, Key], is_flat: bool) -> dict[str, str]:
    """With `is_flat`, only one of the two need lie in a subfolder. Several pictures may then share a source."""
    by_key, by_name = defaultdict(list), defaultdict(list)
    for name, key in sources.items():
        by_key[key].append(name)
        by_name[key[1]].append(name)
    found = {
        name: by_key[folders, own] if not is_flat else by_key[(), own] if folders else by_name[own]
        for name, (folders, own) in pictures.items()
        if own or (folders and not is_flat)
    }
    return {name: fitting[0] for name, fitting in found.items() if len(fitting) == 1}
