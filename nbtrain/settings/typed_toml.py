"""Parse TOML as people type it: with curly or missing quotes, and with backslashes in paths.

tomllib does the parsing. Before it runs, one-line values of those kinds are rewritten as valid TOML. A clear error
cannot take the place of that step. docs/photos.md promises to read such files, and two mistakes raise no error at all:
TOML reads the path "photos\\new" with a line break in it, and `steps = 1.000` as 1.
"""

from __future__ import annotations

import re
import tomllib
from typing import Any

import tomli_w

from nbtrain.core.errors import UserError
from nbtrain.core.secrets import without_tokens
from nbtrain.core.text import CLOSING_QUOTES, OPENING_QUOTES, unfenced

# A key and its value, as in `rank = 16`.
_ASSIGNMENT = re.compile(r"([\w-]++)\s*+=\s*+(.*)")
# A value in any kind of quotes, and its comment, as in `“a dog”,  # the subject`.
_QUOTED = re.compile(rf"[{OPENING_QUOTES}](.*?)[{CLOSING_QUOTES}]\s*+[,;]?\s*+(#.*)?")
# The comment after a value without quotes, as in `a dog  # the subject`.
_COMMENT = re.compile(r"\s#.*")
# A number whose dot may separate thousands, and its comment, as in `1.000  # steps`.
_AMBIGUOUS_NUMBER = re.compile(r"([1-9]\d{0,2}\.\d{3})\s*(#.*)?")
# A backslash that starts neither an escaped quote nor a character such as \u00e9.
_PATH_SEPARATOR = re.compile(r'\\(?!"[^#]*"|u[0-9a-fA-F]{4})')
# A bracket, or something that can hide one: a string of any of TOML's four kinds, or a comment.
_TOKEN = re.compile(
    r'"""(?:\\[\s\S]|[^\\])*?(?:"{3,5}|\\?\Z)|"(?:\\.|[^"\\\n])*+"?|'
    r"'''[\s\S]*?(?:'{3,5}|\Z)|'[^'\n]*+'?|#.*|[\[\]{}]"
)


def parse(text: str, path_keys: tuple[str, ...], label: str) -> dict[str, Any]:
    """Return the values in `text`. Backslashes are separators under `path_keys`, and errors call the text `label`."""
    try:
        return tomllib.loads(normalise(text, path_keys))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f'{label} is not valid TOML: {without_tokens(str(error))}. Write each setting once, as name = "value".',
            code="invalid_toml",
        ) from None


def parse_value(typed: str) -> Any:
    """Return the value that `typed` spells in TOML, or None if it is not valid. TOML itself has no null."""
    try:
        return tomllib.loads(f"x = {typed}")["x"]
    except (ValueError, RecursionError):
        return None


def has_comments(text: str) -> bool:
    """Return whether `text` has a comment. A # inside a string is not one."""
    return "#" in text and any(token[0].startswith("#") for token in _TOKEN.finditer(text))


def normalise(text: str, path_keys: tuple[str, ...]) -> str:
    """Rewrite one-line values as valid TOML. Line numbers, lists, inline tables and long strings stay as they are."""
    text = unfenced(text)
    lines = []
    start = 0
    while start <= len(text):
        end = _line_end(text, start)
        line = text[start:end].strip()
        assignment = _ASSIGNMENT.fullmatch(line)
        if assignment:
            key, value = assignment.groups()
            if value.startswith(("[", "{", '"""', "'''")):
                end = _line_end(text, _value_end(text, text.index("=", start)))
                line = text[start:end]
            else:
                line = f"{key} = {_normalise_value(value, is_path=key in path_keys)}"
        lines.append(line)
        start = end + 1
    return "\n".join(lines)


def _line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def _value_end(text: str, start: int) -> int:
    """Return where the list, inline table or long string that begins after `start` is closed."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        if depth <= 0:
            return token.end()
    return len(text)


def _normalise_value(typed: str, is_path: bool) -> str:
    """Return a one-line value and its comment as valid TOML, or unchanged if its meaning is not clear."""
    if not typed:
        return typed
    if number := _AMBIGUOUS_NUMBER.fullmatch(typed):
        # As a string, it is left to the setting's type: a count reads thousands, and any other number a fraction.
        return _string_with_comment(number[1], number[2])
    has_separators = is_path and _PATH_SEPARATOR.search(typed.replace("\\\\", ""))
    if not has_separators and parse_value(typed) is not None:
        return typed
    if quoted := _QUOTED.fullmatch(typed):
        return _string_with_comment(quoted[1], quoted[2])
    if typed[0] in OPENING_QUOTES:
        return typed  # the quote is never closed, which tomllib reports with its line
    bare = _COMMENT.sub("", typed)
    return _string_with_comment(bare.rstrip().rstrip(",;"), typed[len(bare) :].strip())


def _string_with_comment(text: str, comment: str | None) -> str:
    value = tomli_w.dumps({"x": text}).removeprefix("x = ").rstrip("\n")
    return f"{value}  {comment or ''}".rstrip()
