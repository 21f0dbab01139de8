"""Read, write and update job files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomli_w
import tomlkit
from tomlkit.items import Item

from nbtrain.core.errors import UserError
from nbtrain.core.files import write_text
from nbtrain.core.secrets import without_tokens
from nbtrain.core.text import decode_text
from nbtrain.settings import typed_toml
from nbtrain.settings.policy import PathKind, Policies

_MOST_MIB = 64


def read(file: Path, policies: Policies) -> dict[str, Any]:
    """Return the settings in a job file. Raises `UserError` if it cannot be read or parsed."""
    try:
        with file.open("rb") as stream:
            data = stream.read(_MOST_MIB * 2**20 + 1)
    except OSError as error:
        raise UserError(
            f"Cannot read the job file {file}: {error.strerror}. Check its path.", code="unreadable_job_file"
        ) from None
    if len(data) > _MOST_MIB * 2**20:
        raise UserError(
            f"{file} is over the limit of {_MOST_MIB} MiB for a job file. Is it the right file?", code="over_the_limit"
        )
    text = decode_text(data, str(file))
    return typed_toml.parse(text, policies.where(lambda policy: policy.path), str(file))


def write(file: Path, settings: dict[str, Any], policies: Policies) -> None:
    """Write `settings` as a new job file. Paths inside its folder become relative, so that the folder can move."""

    def portable(_name: str, _kind: PathKind, path: str) -> str:
        if Path(path).is_relative_to(file.parent):
            return "./" + Path(os.path.relpath(path, file.parent)).as_posix()
        return path

    write_text(file, tomli_w.dumps(policies.with_paths(settings, portable)))


def update(file: Path, settings: dict[str, Any], changed: Iterable[str], policies: Policies) -> None:
    """Make the file hold `settings`, of which only those in `changed` differ from it. Its comments stay."""
    text = ""
    if file.is_file():
        text = decode_text(file.read_bytes(), str(file))
    if not typed_toml.has_comments(text):
        # The form saves at every change. With 5,000 captions, tomlkit takes 6.7 s to write, and tomli-w 0.015 s.
        write_text(file, tomli_w.dumps(settings))
        return
    document = tomlkit.parse(typed_toml.normalise(text, policies.where(lambda policy: policy.path)))
    for name in changed:
        if name in settings:
            _set(document, name, settings[name])
        elif name in document:
            _remove(document, name)
    write_text(file, tomlkit.dumps(document))


def _set(document: tomlkit.TOMLDocument, name: str, value: Any) -> None:
    """Set one setting. A table is changed key by key, so that the comments inside it stay."""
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
    item = document.item(name)
    if isinstance(item, Item):
        comment = item.trivia.comment
    del document[name]
    if comment:
        document.add(tomlkit.comment(f"{name}: {comment.lstrip('# ')}"))


def assignment(typed: str) -> tuple[str, Any]:
    """Parse `name=value` from the command line into a setting's name and value.

    A list, a table or a quoted string is read as TOML, and anything else stays text. An empty value gives None, which
    means the default.
    """
    name, has_value, value = (part.strip() for part in typed.partition("="))
    if not (name and has_value):
        raise UserError(f"{without_tokens(typed)!r} is not a setting with its value. Write name=value, as in rank=16.")
    name = name.lstrip("-").replace("-", "_")
    if value.startswith(("[", "{", '"', "'")):
        parsed = typed_toml.parse_value(value)
        if parsed is not None:
            return name, parsed
    return name, value or None
