r"""Split pasted shell, batch, PowerShell or notebook text into lines, statements and words.

`shlex` cannot do this, because it knows only a POSIX shell without variables:

- It returns the same word for '$5' and "$5", though only the second holds a variable.
- It turns `.\out\dog` into `.outdog`, and fails on `"C:\out\"`. Without its escapes, it splits `my\ photos` instead.
- It splits a notebook's `{photos * 100}` and a tutorial's `<your token>` into several words.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbtrain.recipes.variables import Unknown, Variables
from nbtrain.settings.other_names import OTHER_NAMES

_LONGEST_LINE = 100_000  # a longer one is data, and not a command

# What a blog or a word processor does to a command.
_ODD_SPACES = str.maketrans("\u00a0\u2007\u202f", "   ", "\u200b")
_LONG_DASH_FLAG = re.compile(r"(?<!\S)[–—]-?(\w+)")  # an en or em dash in place of the hyphens of --rank
_CURLY_DOUBLE_QUOTES = re.compile(r'(?<=[=\s])[“”„]([^“”"\n]*+)[“”]')  # --prompt=“a dog”
_CURLY_SINGLE_QUOTES = re.compile(r"(?<=[=\s])‘([^‘’'\n]*+)’")  # the same with single ones

# A command that a cell keeps in a string, such as cmd = f"""python train.py ...""".
_COMMAND_IN_STRING = re.compile(r'''(?m)^\w++ *+= *+f?"""\s*+!?((?:accelerate|python|torchrun)[\s\S]{0,20000}?)"""''')
# The start of a line to skip: "# note", a batch file's ":: note" or "rem note", or a code fence.
_COMMENT_LINE = re.compile(r"(?i)#|::|rem\s|```")
# The mark at the end of a line that goes on: \ in a shell, ^ in a batch file, ` in PowerShell. A comment may follow.
_CONTINUATION = re.compile(r"(?:[\\^]|(?<!\S)`)(?:\s++#.*)?$")
# Such a mark whose line break was lost, as in "--seed=1 \ --rank=4" or "--seed=1 ^--rank=4".
_STRAY_CONTINUATION = re.compile(r"[\\^]\s*+(?=--)")
# A sign that a batch file escapes with a caret, as in "cats^&dogs".
_CARET_ESCAPE = re.compile(r"\^([&|<>()^])")
# The comment in "--rank=4  # small".
_TRAILING_COMMENT = re.compile(r"""\s#[^"']*+$""")

_PIECE = re.compile(
    r"(?P<single>'[^']*+')"  # 'a dog'
    r'|(?P<double>"(?:\\"(?=\S)|[^"])*+")'  # "a dog". Before a space, \" ends a Windows path.
    r"|(?P<space>\s++)"
    r"|(?P<blank><[^<>\s][^<>]{0,200}+>)"  # <your token>
    r"|(?P<end>&&|\|\|?|;|\d?>>?|&)"  # what ends a statement, such as && or 2>
    r"""|(?P<bare>(?:\\ |\^[&|<>]|\{[^{}\n]{0,200}+\}|[^\s'"&|;<>])++|.)"""  # --rank=4, my\ photos or {photos * 100}
)
# A blank in quotes, such as "<your prompt>". Without a space it is a real token, such as "<s0>".
_QUOTED_BLANK = re.compile(r"""["']<[^<> ]*+ [^<>]++>["']""")
# The start of "--rank=4" or "RANK=4".
_NAME_PREFIX = re.compile(r"[\w-]++=")


def logical_lines(text: str) -> list[str]:
    """Return the lines of `text` in plain typography, without comments, and with each command on one line."""
    text = text.translate(_ODD_SPACES)
    text = _LONG_DASH_FLAG.sub(_with_hyphens, text)
    text = _CURLY_DOUBLE_QUOTES.sub(r'"\1"', text)
    text = _CURLY_SINGLE_QUOTES.sub(r"'\1'", text)
    # A batch file's own folder, and the working directory.
    text = text.replace("%~dp0\\", "./").replace("%~dp0", "./").replace("$(pwd)", "$PWD")
    text = _COMMAND_IN_STRING.sub(r"!\1", text)

    lines: list[list[str]] = []
    is_continued = False
    for line in map(str.strip, text.split("\n")):
        if _COMMENT_LINE.match(line):
            continue
        if line.startswith(("$ ", "> ")):  # a terminal's prompt
            line = line[2:]
        mark = _CONTINUATION.search(line)
        if mark:
            line = line[: mark.start()]
        line = _STRAY_CONTINUATION.sub(" ", line)
        # Docs and logs often lack the marks, so a line that starts with a flag continues the one before it too.
        if lines and line and (is_continued or line.startswith("--")):
            lines[-1].append(_TRAILING_COMMENT.sub("", line))
        elif line:
            lines.append([line])
        is_continued = mark is not None
    return [line for line in map(" ".join, lines) if len(line) <= _LONGEST_LINE]


def statements(line: str, variables: Variables) -> Iterator[list[str]]:
    """Yield the words of each statement in `line`, without quotes and with `variables` filled in.

    A backslash stays, for Windows paths, unless it escapes a space or a quote. Each statement is read only when it is
    asked for, so it sees the variables that the caller has set from the one before.
    """
    in_notebook = line.startswith("!")
    words: list[str] = []
    word: str | None = None  # None between words, since "" is a word too
    for piece in _PIECE.finditer(line.removeprefix("!") + " ;"):
        kind = piece.lastgroup
        text = piece[0]
        if word is None and text.startswith("#"):
            break
        if kind in ("space", "end"):
            if word is not None:
                words.append(word)
            word = None
            if kind == "end":
                yield words
                words = []
            continue

        if kind == "blank" or _QUOTED_BLANK.fullmatch(text):
            text = Unknown("a blank to fill in")
        elif kind == "single":
            text = text[1:-1]
            if in_notebook:  # IPython fills in variables before the shell sees any quotes
                text = variables.expand(text, in_notebook)
        else:
            text = _unescaped(text, is_quoted=kind == "double")
            # Set the name of a flag or variable aside, so that it survives if its value is unknown.
            name = _NAME_PREFIX.match(text)
            if word is None and name:
                word = name[0]
                text = text[name.end() :]
            text = variables.expand(text, in_notebook)
        word = _joined(word or "", text)
    yield words


def _with_hyphens(flag: re.Match[str]) -> str:
    """Return a known flag with its two hyphens. A long dash before any other word is part of a prompt."""
    if flag[1] in OTHER_NAMES:
        return f"--{flag[1]}"
    return flag[0]


def _unescaped(text: str, is_quoted: bool) -> str:
    """Remove a piece's double quotes and the escapes of quotes inside them, or else those of its spaces and signs."""
    if is_quoted:
        return text[1:-1].replace('\\"', '"')
    return _CARET_ESCAPE.sub(r"\1", text.replace("\\ ", " "))


def _joined(word: str, more: str) -> str:
    """Append a piece to a word. If either is unknown, so is the result, which keeps only a leading "name="."""
    if isinstance(word, Unknown):
        return word
    if not isinstance(more, Unknown):
        return word + more
    if name := _NAME_PREFIX.match(word):
        return Unknown(name[0] + more)
    return more
