"""Job files: TOML, read as people type it."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomli_w
import tomlkit
from tomlkit.items import Item

from nbtrain.core.errors import UserError
from nbtrain.core.files import write_text
from nbtrain.core.secrets import without_tokens
from nbtrain.core.text import CLOSING_QUOTES, OPENING_QUOTES, decode_text, unfenced
from nbtrain.settings.policy import PathKind, Policies

_MOST_MIB = 64
_ASSIGNMENT = re.compile(r"([\w-]++)\s*+=\s*+(.*)")
_QUOTED = re.compile(rf"[{OPENING_QUOTES}](.*?)[{CLOSING_QUOTES}]\s*+[,;]?\s*+(#.*)?")
# Strings of all four kinds and comments, which hide brackets, and the brackets themselves.
_PIECE = re.compile(
    r'"""(?:\\[\s\S]|[^\\])*?(?:"{3,5}|\\?\Z)|"(?:\\.|[^"\\\n])*+"?|'
    r"'''[\s\S]*?(?:'{3,5}|\Z)|'[^'\n]*+'?|#.*|[\[\]{}]"
)


def read(file: Path, policies: Policies) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(_MOST_MIB * 2**20 + 1)
    except OSError as error:
        raise UserError(f"Cannot read the job file {file}: {error.strerror}. Check its path.") from None
    if len(data) > _MOST_MIB * 2**20:
        raise UserError(f"{file} is over the limit of {_MOST_MIB} MiB for a job file. Is it the right file?")
    return parse(decode_text(data, str(file)), policies.where(lambda policy: policy.path), str(file))


def parse(text: str, path_keys: tuple[str, ...], label: str) -> dict[str, Any]:
    try:
        return tomllib.loads(_repaired(unfenced(text), path_keys))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f'{label} is not valid TOML: {without_tokens(str(error))}. Write each setting once, as name = "value".'
        ) from None


def write(file: Path, settings: dict[str, Any], policies: Policies) -> None:
    def portable(_name: str, _kind: PathKind, path: str) -> str:
        if Path(path).is_relative_to(file.parent):
            return "./" + Path(os.path.relpath(path, file.parent)).as_posix()
        return path

    write_text(file, tomli_w.dumps(policies.with_paths(settings, portable)))


def update(file: Path, settings: dict[str, Any], changed: Iterable[str], policies: Policies) -> None:
    """Make the file hold `settings`, of which only those in `changed` differ from it. Its comments stay."""
    text = decode_text(file.read_bytes(), str(file)) if file.is_file() else ""
    if not _has_comments(text):
        write_text(file, tomli_w.dumps(settings))  # many times faster, with thousands of captions
        return
    document = tomlkit.parse(_repaired(unfenced(text), policies.where(lambda policy: policy.path)))
    for name in changed:
        if name in settings:
            _set(document, name, settings[name])
        elif name in document:
            _remove(document, name)
    write_text(file, tomlkit.dumps(document))


def _has_comments(text: str) -> bool:
    return "#" in text and any(piece[0].startswith("#") for piece in _PIECE.finditer(text))


def _set(document: tomlkit.TOMLDocument, name: str, value: Any) -> None:
    """Change a table key by key, so that the comments inside it stay too."""
    table = document.get(name)
    if not (isinstance(value, dict) and isinstance(table, dict)):
        document[name] = value
        return
    for key in table.keys() - value.keys():
        del table[key]
    for key in value:
        if table.get(key) != value[key]:
            table[key] = value[key]


def _remove(document: tomlkit.TOMLDocument, name: str) -> None:
    """Take a setting out. A comment on its line moves to the end of the file."""
    comment = ""
    if isinstance(item := document.item(name), Item):
        comment = item.trivia.comment
    del document[name]
    if comment:
        document.add(tomlkit.comment(f"{name}: {comment.lstrip('# ')}"))


def _repaired(text: str, path_keys: tuple[str, ...]) -> str:
    """Mend one-line values, keeping the line numbers. Lists and long strings are left as they are."""
    mended, start = [], 0
    while start <= len(text):
        line = text[start : _line_end(text, start)]
        match = _ASSIGNMENT.fullmatch(line.strip())
        if match and match[2].startswith(("[", "{", '"""', "'''")):
            line = text[start : _line_end(text, _value_end(text, text.index("=", start)))]
            mended.append(line)
        else:
            mended.append(f"{match[1]} = {_value(match[2], match[1] in path_keys)}" if match else line.strip())
        start += len(line) + 1
    return "\n".join(mended)


def _line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def _value_end(text: str, start: int) -> int:
    """Where the list, table or long string that begins after `start` is closed."""
    depth = 0
    for piece in _PIECE.finditer(text, start):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(piece[0], 0)
        if depth <= 0:
            return piece.end()
    return len(text)


def _value(typed: str, is_path: bool) -> str:
    # In "C:\new\table" the backslashes are separators, though TOML would accept them as escapes.
    lone_backslash = is_path and re.search(r'\\(?!"[^#]*"|u[0-9a-fA-F]{4})', typed.replace("\\\\", ""))
    if grouped := re.fullmatch(r"([1-9]\d{0,2}\.\d{3})\s*(#.*)?", typed):
        # As text, a count reads it as thousands and any other number as a fraction.
        return f'"{grouped[1]}"  {grouped[2] or ""}'.rstrip()
    if not typed or (not lone_backslash and _parses(f"x = {typed}")):
        return typed
    quoted = _QUOTED.fullmatch(typed)
    if not quoted and typed[0] in OPENING_QUOTES:
        return typed  # an unclosed quote is for the user to mend
    if quoted:
        meant, comment = quoted[1], quoted[2] or ""
    else:
        bare = re.sub(r"\s#.*", "", typed)
        meant, comment = bare.rstrip().rstrip(",;"), typed[len(bare) :].strip()
    value = tomli_w.dumps({"x": meant}).removeprefix("x = ").rstrip("\n")
    return f"{value}  {comment}".rstrip()


def _parses(text: str) -> bool:
    try:
        tomllib.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def assignment(typed: str) -> tuple[str, Any]:
    """`name=value`, as on a command line. Only lists, tables and quotes need TOML; an empty value is the default."""
    name, has_value, value = (part.strip() for part in typed.partition("="))
    if not (name and has_value):
        raise UserError(f"{without_tokens(typed)!r} is not a setting with its value. Write name=value, as in rank=16.")
    name = name.lstrip("-").replace("-", "_")
    if value.startswith(("[", "{", '"', "'")) and _parses(f"x = {value}"):
        return name, tomllib.loads(f"x = {value}")["x"]
    return name, value or None
