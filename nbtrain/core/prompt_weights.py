"""Read A1111's prompt weights: (more), [less], (exactly:1.3), \\(plain brackets\\) and BREAK."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

_FACTOR = 1.1  # of one pair of round brackets; square ones divide by it
_BREAK = "BREAK"
# What has a meaning: an escaped sign, a weight with its closing bracket as in ":1.3)", a bracket, or BREAK.
_SIGN = re.compile(r"(\\[()\[\]\\]|: ?[-+]?(?:\d{1,3}\.?\d{0,6}|\.\d{1,6}) ?\)|[()\[\]]|\bBREAK\b)")
# Such as ":1,4)" or ":1.2.3)".
_MALFORMED_WEIGHT = re.compile(r": ?\d{1,3}(,\d{1,6}|\.\d{1,6}\.\d{1,6}) ?\)")
_HIGHEST_USUAL_WEIGHT = 2
_ESCAPES = str.maketrans({sign: f"\\{sign}" for sign in "()[]\\"})


@dataclass(frozen=True)
class Phrase:
    """Some words of a prompt, and their weight."""

    text: str
    weight: float


@dataclass(frozen=True)
class WeightedPrompt:
    """A prompt with weights or BREAK. CLIP starts a new chunk for each section."""

    sections: tuple[tuple[Phrase, ...], ...]


Text = str | WeightedPrompt
"""What a text encoder is given: plain words, or a prompt with weights."""


def read_weights(prompt: str) -> Text:
    """Return a prompt's phrases with their weights, or just its words if it has neither weights nor BREAK."""
    texts: list[str | None] = []  # None stands for BREAK
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}

    def close(bracket: str, factor: float) -> None:
        for index in range(opened[bracket].pop(), len(weights)):
            weights[index] *= factor

    for index, piece in enumerate(_SIGN.split(prompt)):
        is_sign = index % 2 == 1
        if is_sign and piece in opened:
            opened[piece].append(len(weights))
        elif is_sign and piece == ")" and opened["("]:
            close("(", _FACTOR)
        elif is_sign and piece.startswith(":") and opened["("]:
            close("(", float(piece[1:-1]))
        elif is_sign and piece == "]" and opened["["]:
            close("[", 1 / _FACTOR)
        else:
            text: str | None = piece
            if is_sign and piece == _BREAK:
                text = None
            elif is_sign:
                text = piece.removeprefix("\\")
            texts.append(text)
            weights.append(1.0)
    # As in A1111, a bracket that is never closed reaches to the end.
    while opened["("]:
        close("(", _FACTOR)
    while opened["["]:
        close("[", 1 / _FACTOR)
    return _in_sections(texts, weights)


def doubt_about(prompt: str) -> str:
    """Return words about a likely slip in a prompt's weights, which follow "The prompt", or an empty string."""
    signs = _SIGN.split(prompt)[1::2]
    closed = sum(sign == ")" or sign.startswith(":") for sign in signs)
    if signs.count("(") > closed or signs.count("[") > signs.count("]"):
        return "has a bracket that is never closed, so its weight reaches to the end"
    malformed = _MALFORMED_WEIGHT.search(prompt)
    if malformed:
        return f'has "{malformed[0]}", which is no weight. Write one as in (red:1.4)'
    read = read_weights(prompt)
    if isinstance(read, WeightedPrompt):
        weights = [abs(phrase.weight) for phrases in read.sections for phrase in phrases]
        if max(weights, default=0) > _HIGHEST_USUAL_WEIGHT:
            return f"has a weight of {max(weights):g}, and more than {_HIGHEST_USUAL_WEIGHT} usually ruins the picture"
    return ""


def escaped(text: str) -> str:
    """Return a text as it has to be typed so that its brackets are no weights."""
    return text.translate(_ESCAPES)


def keeping_plain(prompt: str, phrases: Iterable[str]) -> str:
    """Return the prompt with the brackets of these phrases escaped, wherever it holds one of them whole."""
    for phrase in sorted(phrases, key=len, reverse=True):
        prompt = prompt.replace(phrase, escaped(phrase))
    return prompt


def _in_sections(texts: list[str | None], weights: list[float]) -> Text:
    """Split at each BREAK, and join neighbours of equal weight, so that no word is cut apart."""
    sections: list[list[Phrase]] = [[]]
    for text, weight in zip(texts, weights, strict=True):
        phrases = sections[-1]
        if text is None:
            sections.append([])
        elif phrases and phrases[-1].weight == weight:
            phrases[-1] = Phrase(phrases[-1].text + text, weight)
        elif text:
            phrases.append(Phrase(text, weight))
    if len(sections) == 1 and all(phrase.weight == 1 for phrase in sections[0]):
        return "".join(phrase.text for phrase in sections[0])
    return WeightedPrompt(tuple(map(tuple, sections)))
