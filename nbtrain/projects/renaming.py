"""Give a subject a new name or class in its texts, and leave the same word alone where it means something else."""

from __future__ import annotations

import re
from dataclasses import dataclass

from nbtrain.data.captions.triggers import has_word, invented_trigger, replace_word

_START = r"(?<![\w-])"
_END = r"(?![\w-])"


@dataclass(frozen=True)
class Renaming:
    old: str
    new: str
    category: str = ""
    prompt: str = ""
    """It has the old name or the new one, and shows which words stand beside it."""

    def in_caption(self, caption: str) -> str:
        """Return the caption with the new name where the old one stands for the subject."""
        if invented_trigger(self.old):  # such a word means nothing else
            return replace_word(caption, self.old, self.new)
        return "\n".join(map(self._in_line, caption.split("\n")))

    def in_prompt(self, prompt: str) -> str:
        """Return the prompt with the new name. A prompt is about the subject, so its first such word is the name."""
        renamed = self.in_caption(prompt)
        if renamed == prompt:
            return replace_first(prompt, self.old, self.new)
        return renamed

    def _in_line(self, line: str) -> str:
        for place in self._places():
            if found := re.search(place, line, re.IGNORECASE):
                return line[: found.start("name")] + self.new + line[found.end("name") :]
        return line

    def _places(self) -> list[str]:
        """Return a pattern for each place where a name can stand, the surest first."""
        name = rf"{_START}(?P<name>{re.escape(self.old)}){_END}"
        places = []
        if self.category:
            places.append(rf"{name} {re.escape(self.category)}{_END}")
        before, after = self._neighbours()
        if after:
            places.append(rf"{name} {re.escape(after)}{_END}")
        if len(before) > 1:
            places.append(rf"{_START}{re.escape(' '.join(before[-2:]))} {name}")
        places.append(rf"^\s*{name}")
        places.append(rf",\s*{name}\s*(,|$)")
        if self.old.istitle():
            places.append(rf"(?-i:{name})")
        return places

    def _neighbours(self) -> tuple[list[str], str]:
        """Return the prompt's words before the name, and the word after it."""
        name = self.old if has_word(self.prompt, self.old) else self.new
        found = re.search(rf"{_START}{re.escape(name)}{_END}(?: ([\w-]+))?", self.prompt, re.IGNORECASE)
        if not found:
            return [], ""
        return self.prompt[: found.start()].split(), found[1] or ""


def with_new_class(text: str, name: str, old: str, new: str) -> str:
    """Return the text with the new class where the old one follows the subject's name."""
    pattern = rf"({_START}{re.escape(name)} ){re.escape(old)}{_END}"
    return re.sub(pattern, lambda found: found[1] + new, text, flags=re.IGNORECASE)


def replace_first(text: str, old: str, new: str) -> str:
    """Replace `old` where it first stands as a whole word."""
    return re.sub(rf"{_START}{re.escape(old)}{_END}", lambda _: new, text, count=1, flags=re.IGNORECASE)
