"""Job files: TOML, read as people type it."""

from __future__ import annotations

import os
import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from nbtrain.core.errors import UserError
from nbtrain.core.files import write_text
from nbtrain.core.policy import PathKind, Policies
from nbtrain.core.text import CLOSING_QUOTES, OPENING_QUOTES, decode_text, unfenced

_ASSIGNMENT = re.compile(r"\s*([\w-]+)\s*=\s*(.*?)\s*")
_QUOTED = re.compile(rf"[{OPENING_QUOTES}](.*?)[{CLOSING_QUOTES}]\s*[,;]?\s*(?:#.*)?")


def read(file: Path, policies: Policies) -> dict[str, Any]:
    try:
        text, _ = decode_text(file.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the job file {file}: {error.strerror}. Check its path.") from None
    try:
        return tomllib.loads(_repaired(unfenced(text), policies.where(lambda policy: policy.path)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f'{file} is not valid TOML: {error}. Write each setting once, as name = "value".') from None


def write(file: Path, settings: dict[str, Any], policies: Policies) -> None:
    def portable(_name: str, _kind: PathKind, path: str) -> str:
        if Path(path).is_relative_to(file.parent):
            return "./" + Path(os.path.relpath(path, file.parent)).as_posix()
        return path

    write_text(file, tomli_w.dumps(policies.with_paths(settings, portable)))


def _repaired(text: str, path_keys: tuple[str, ...]) -> str:
    """Mend one-line values, keeping the line numbers. Lists and long strings are left as they are."""
    lines: list[str] = []
    unfinished = ""
    for line in text.split("\n"):
        match = None if unfinished else _ASSIGNMENT.fullmatch(line)
        if match and not match[2].startswith(("[", "{", '"""', "'''")):
            line = f"{match[1]} = {_value(match[2], match[1] in path_keys)}"
        elif match or unfinished:
            unfinished = "" if _parses(unfinished + line) else unfinished + line + "\n"
        else:
            line = line.strip()
        lines.append(line)
    return "\n".join(lines)


def _value(typed: str, is_path: bool) -> str:
    # In "C:\new\table" the backslashes are separators, though TOML would accept them as escapes.
    lone_backslash = is_path and re.search(r'\\(?!"[^#]*"|u[0-9a-fA-F]{4})', typed.replace("\\\\", ""))
    if not typed or (not lone_backslash and _parses(f"x = {typed}")):
        return typed
    quoted = _QUOTED.fullmatch(typed)
    if not quoted and typed[0] in OPENING_QUOTES:
        return typed  # an unclosed quote is for the user to mend
    meant = quoted[1] if quoted else re.sub(r"\s+#.*", "", typed).rstrip(",;")
    return tomli_w.dumps({"x": meant}).removeprefix("x = ").rstrip("\n")


def _parses(text: str) -> bool:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True
