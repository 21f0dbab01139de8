"""Find the training command in text from a notebook, a shell script, a batch file or PowerShell."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbtrain.recipes.variables import Unknown, Variables
from nbtrain.settings.other_names import OTHER_NAMES

_PIECE = re.compile(
    r"""(?P<single>'[^']*+')|(?P<double>"(?:\\"(?=\S)|[^"])*+")|(?P<space>\s++)|(?P<blank><[^<>\s][^<>]{0,200}+>)"""
    r"""|(?P<end>&&|\|\|?|;|\d?>>?|&)|(?P<bare>(?:\\ |\{[^{}\n]{0,200}+\}|[^\s'"&|;<>])++|.)"""
)
_PYTHON = re.compile(r"""(?:os\.environ\[["'](\w+)["']\]\s*+=|(\w+)\s++=|(\w+)=(?=\s|[fr]["']))(?!=)(.+)""")
_WHOLE_LINE = re.compile(r"""(?i)(?:set\s++"?(\w+)=|%(?:set_)?env\s++(\w+)[=\s])(.*)""")
_POWERSHELL = re.compile(r"(?i)\$(?:env:)?(\w+)\s*+=(.*)")
_OF_TRAINING = {"learning_rate", "unet_lr", "max_train_steps", "max_train_epochs", "instance_prompt"}
_LONGEST_LINE = 100_000  # a longer one is data, and no command
_FLAG = re.compile(r"(?s)--?([A-Za-z][\w-]*+)(?:(=)(.*))?")


@dataclass
class Command:
    script: str
    """Its file's name; empty if the text has only flags."""
    flags: dict[str, Any]
    launcher: dict[str, Any] = field(default_factory=dict)
    """The flags of `accelerate launch`."""
    unknown: list[str] = field(default_factory=list)
    """Variables that stand for whole flags, and are not set."""
    folder: str = ""
    """Where `cd` has led before it."""


def find_commands(text: str) -> list[Command]:
    variables, found = Variables(), list[Command]()
    for line in _lines(text):
        if python := _PYTHON.fullmatch(line):
            variables[python[1] or python[2] or python[3]] = variables.of_python(python[4])
        elif whole := _WHOLE_LINE.fullmatch(line):
            variables[whole[1] or whole[2]] = variables.expand(whole[3].strip().strip("\"'"), False)
        elif shell := _POWERSHELL.fullmatch(line):
            words = next(statements(shell[2], variables), [])
            variables[shell[1]] = words[0] if len(words) == 1 else Unknown("PowerShell code")
        else:
            found += filter(None, (_command(words, variables) for words in statements(line, variables)))
    return found


def statements(line: str, variables: Variables) -> Iterator[list[str]]:
    """Each one's words. A backslash stays, for Windows' paths, unless it escapes a space or a quote."""
    in_notebook, words, word = line.startswith("!"), list[str](), None
    for piece in _PIECE.finditer(line.removeprefix("!") + " ;"):
        kind, text = piece.lastgroup, piece[0]
        is_comment = word is None and text.startswith("#")
        if kind in ("space", "end") or is_comment:
            words += [] if word is None else [word]
            word = None
            if kind != "space":
                yield words
                words = []
            if is_comment:
                return
            continue
        if kind == "blank" or re.fullmatch(r"""["']<[^<> ]*+ [^<>]++>["']""", text):
            text = Unknown("a blank to fill in")
        elif kind == "single":
            text = variables.expand(text[1:-1], True) if in_notebook else text[1:-1]
        else:
            text = text[1:-1].replace('\\"', '"') if kind == "double" else text.replace("\\ ", " ")
            # What comes before an unknown value still names its flag or variable.
            name = re.match(r"[\w-]++=", text) if word is None else None
            word, text = (name[0], text[name.end() :]) if name else (word, text)
            text = variables.expand(text, in_notebook)
        word = _joined(word or "", text)
    yield words


def flags_of(words: list[str]) -> dict[str, Any]:
    """A flag without a value is true, and one with several has a list. The last of a name counts."""
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words:
        flag = _FLAG.fullmatch(word)
        if flag and (word.startswith("--") or flag[1] in OTHER_NAMES):
            current = values[_whole_name(flag[1])] = []
            if flag[2]:
                current.append(Unknown(flag[3]) if isinstance(word, Unknown) else flag[3])
        elif not isinstance(word, Unknown) or not current:
            current.append(word)
    return {name: given[0] if len(given) == 1 else given or True for name, given in values.items()}


def _stray_unknowns(words: list[str]) -> list[str]:
    """Those that are not a flag's one value."""
    return [
        word
        for before, word in itertools.pairwise(["", *words])
        if isinstance(word, Unknown) and not word.startswith("-") and not (before.startswith("-") and "=" not in before)
    ]


def _lines(text: str) -> list[str]:
    text = re.sub(r"[\u00a0\u2007\u202f]", " ", text).replace("\u200b", "")
    text = re.sub(r"(?<!\S)[–—]-?(\w+)", lambda dash: f"--{dash[1]}" if dash[1] in OTHER_NAMES else dash[0], text)
    text = re.sub(r'(?<=[=\s])[“”„]([^“”"\n]*+)[“”]', r'"\1"', text)
    text = re.sub(r"(?<=[=\s])‘([^‘’'\n]*+)’", r"'\1'", text)
    text = re.sub(r"%~dp0\\?", "./", text).replace("$(pwd)", "$PWD")
    # A command that a cell keeps in a string is read as the `!` line that would run it.
    text = re.sub(r'''(?m)^\w++ *+= *+f?"""\s*+!?((?:accelerate|python|torchrun)[\s\S]{0,20000}?)"""''', r"!\1", text)
    lines: list[list[str]] = []
    goes_on = False
    for line in map(str.strip, text.split("\n")):
        if re.match(r"(?i)#|::|rem\s|```", line):
            continue
        line = re.sub(r"^[$>] ", "", line)
        mark = re.search(r"(?:[\\^]|(?<!\S)`)(?:\s++#.*)?$", line)
        line = re.sub(r"\\\s*+(?=--)", " ", line[: mark.start()] if mark else line)
        # Docs and logs often lack the marks that join a command's lines.
        if lines and line and (goes_on or line.startswith("--")):
            lines[-1].append(re.sub(r"""\s#[^"']*+$""", "", line))
        elif line:
            lines.append([line])
        goes_on = mark is not None
    return [line for line in map(" ".join, lines) if len(line) <= _LONGEST_LINE]


def _joined(word: str, more: str) -> str:
    if isinstance(word, Unknown):
        return word
    if not isinstance(more, Unknown):
        return word + more
    name = re.match(r"[\w-]++=", word)
    return Unknown((name[0] if name else "") + more)


def _command(words: list[str], variables: Variables) -> Command | None:
    """Takes note of the variables that the statement sets."""
    is_exported = words[:1] == ["export"]
    for word in words[1:] if is_exported else words:
        if not (assigned := re.fullmatch(r"(?s)(\w+)=(.*)", word)):
            break
        name, value = assigned.groups()
        # Python may leave out the spaces too, around another variable or a call.
        is_python = not is_exported and (value in variables or re.match(r"[\w.]+\(", value))
        known = variables.of_python(value) if is_python else value
        variables[name] = Unknown(value) if isinstance(word, Unknown) else known
    if words[:1] in (["cd"], ["%cd"]) and words[1:] and not isinstance(words[-1], Unknown):
        variables["PWD"] = posixpath.join(str(variables["PWD"]), words[-1])[:4096]
    at = next((index for index, word in enumerate(words) if re.search(r"(?<!=)\.py$", word) and word[0] != "-"), -1)
    flags = flags_of(words[at + 1 :])
    script = re.split(r"[/\\]", words[at])[-1] if at >= 0 else ""
    has_settings = not flags.keys().isdisjoint(OTHER_NAMES) or (script and "config_file" in flags)
    if not has_settings or not (re.search("train|tune", script) or flags.keys() & _OF_TRAINING):
        return None
    folder = "" if variables["PWD"] == "." else str(variables["PWD"])
    return Command(script, flags, flags_of(words[: max(at, 0)]), _stray_unknowns(words[at + 1 :]), folder)


def _whole_name(typed: str) -> str:
    """argparse takes the start of a flag for the whole."""
    name = typed.replace("-", "_")
    longer = [known for known in OTHER_NAMES if known.startswith(name)]
    return longer[0] if len(longer) == 1 and len(name) > 8 else name
