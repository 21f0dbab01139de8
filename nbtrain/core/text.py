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

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LEGACY_ENCODINGS = ["cp932", "gb18030", "cp949", "cp950", "cp1251", "cp1253", "cp1255", "cp1256", "cp874"]
PLACEHOLDER = re.compile(r"\[trigger\]", re.IGNORECASE)
OPENING_QUOTES, CLOSING_QUOTES = "\"'“”„‘’«", "\"'“”‘’»"


def decode_text(data: bytes) -> tuple[str, str | None]:
    """The text with plain line ends, and the name of its encoding if that had to be guessed."""
    encoding, guessed = _encoding(data)
    text = data.decode(encoding, errors="replace").replace("\ufeff", "").rstrip("\x1a\0")
    return re.sub(r"\r\n?", "\n", text), encoding if guessed else None


def _encoding(data: bytes) -> tuple[str, bool]:
    for bom, encoding in _BOMS:
        if data.startswith(bom):
            return encoding, False
    if data.rstrip(b"\0").count(0) > len(data) / 8:
        return "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be", True
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return _legacy_encoding(data), True
    return "utf-8", False


def _legacy_encoding(data: bytes) -> str:
    # Western text has its accents one or two at a time; other scripts come in runs.
    if re.search(rb"[\x80-\xff]{4}", data):
        from charset_normalizer import from_bytes

        if match := from_bytes(data, cp_isolation=_LEGACY_ENCODINGS).best():
            return match.encoding
    # Older Macs keep accented letters where Windows keeps rare signs.
    return (
        "mac-roman" if re.search(rb"[a-z][\x87-\x8b\x8d-\x90\x9d]|[\x8d-\x90][a-z]|[a-z]\xd5[a-z]", data) else "cp1252"
    )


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
