"""Text and paths as people save and paste them."""

from __future__ import annotations

import codecs
import html
import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse

from nbtrain.core.errors import UserError

PLACEHOLDER = re.compile(r"\[trigger\]", re.IGNORECASE)
OPENING_QUOTES, CLOSING_QUOTES = "\"'“”„‘’«", "\"'“”‘’»"
NOT_UTF8 = "is not UTF-8 text. Open it in an editor or a spreadsheet, and save it with the encoding UTF-8"


def decode_text(data: bytes, name: str) -> str:
    """Return UTF-8 text, or UTF-16 that has a BOM, with plain line ends. Raises `UserError` for anything else."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8").rstrip("\x1a\0")
    except UnicodeDecodeError:
        raise UserError(f"{name} {NOT_UTF8}.") from None
    if "\0" in text:  # UTF-16 without a BOM, or UTF-32
        raise UserError(f"{name} {NOT_UTF8}.")
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", ""))


def tidy(text: str) -> str:
    """One line in one Unicode form, with single spaces, and without halves of an emoji."""
    visible = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ud800-\udfff]", "", text)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def with_trigger(text: str, trigger: str | None) -> str:
    """Other trainers' captions say [trigger] where the trigger word goes."""
    return PLACEHOLDER.sub(lambda _: trigger, text) if trigger else text


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def unfenced(text: str) -> str:
    """Without the code fence that comes along when a file is copied from a chat or a README."""
    return re.sub(r"(?s)\A(\s*)```\w*(\n.*\n)```\s*\Z", r"\1\2", text)


def as_html(text: str) -> str:
    # In an element of its own, a dollar sign cannot start one of a notebook's formulas.
    return html.escape(text).replace("$", "<span>$</span>")


def html_table(rows: Sequence[Sequence[str]], align: str = "right") -> str:
    cells = (
        "".join(f'<td style="padding:0 10px;text-align:{align}">{as_html(cell)}</td>' for cell in row) for row in rows
    )
    return f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>"


def text_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.rjust, row, widths)) for row in rows)


def fold(name: str) -> str:
    """A file name without what differs between systems: case, Unicode form and the kind of slash."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


def clean_location(value: str | os.PathLike[str]) -> str:
    """A path or Hub id without pasted quotes, with `~` expanded and Windows separators understood."""
    text = os.fspath(value)
    if os.path.lexists(text):
        return text
    text = text.strip().strip("\u202a\u202c\u200b")
    while len(text) > 1 and text[0] in OPENING_QUOTES and text[-1] in CLOSING_QUOTES:
        text = text[1:-1].strip()
    if text.startswith("file://"):
        from urllib.request import url2pathname

        with suppress(ValueError):  # not a URL after all
            text = url2pathname(urlparse(text).path)
    if "\0" in text:
        raise UserError("a path cannot hold a null character")
    if os.name != "nt":
        # A terminal escapes the spaces of a dragged path; any other backslash is a separator.
        text = text.replace("\\ ", " ").replace("\\", "/")
        if is_windows_path(text) and os.path.isdir(mount := f"/mnt/{text[0].lower()}"):
            text = mount + text[2:]
    return os.path.expanduser(text)


def short_names(paths: Sequence[Path]) -> list[str]:
    """As many of their last parts as tell them apart."""
    for length in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-length:]).as_posix() for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    return names


def is_windows_path(text: str) -> bool:
    return re.match(r"[A-Za-z]:[/\\]", text) is not None


def as_stored(path: Path) -> Path:
    """`path` as the disk spells it, if it differs only in case or Unicode form."""
    if os.path.lexists(path) or path.parent == path:
        return path
    parent = as_stored(path.parent)
    try:
        matches = [name for name in os.listdir(parent) if fold(name) == fold(path.name)]
    except OSError:
        matches = []
    return parent / (matches[0] if len(matches) == 1 else path.name)


def looks_like_hub_id(text: str, folder: Path = Path()) -> bool:
    """Whether `text` has the shape owner/name, and does not start with a folder inside `folder`."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(/.+\.safetensors)?", text, re.ASCII)
    if re.fullmatch(r"[^/]+/[^/]+\.(safetensors|ckpt|zip|parquet|png|jpe?g)", text, re.IGNORECASE):
        return False
    return "://" in text or (shaped is not None and not os.path.isdir(as_stored(folder / text.partition("/")[0])))
