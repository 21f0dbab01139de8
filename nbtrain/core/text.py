"""Read and clean up text and paths as people save and paste them, and format small tables."""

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
OPENING_QUOTES = "\"'“”„‘’«"
CLOSING_QUOTES = "\"'“”‘’»"
NOT_UTF8 = "is not UTF-8 text. Open it in an editor or a spreadsheet, and save it with the encoding UTF-8"

# A terminal's colour code such as "\x1b[31m", a control character, a zero-width space, or half of an emoji.
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\ud800-\udfff]")
# A whole text inside a Markdown code fence, such as "```toml\nrank = 4\n```".
_FENCED = re.compile(r"(?s)\A(\s*)```\w*(\n.*\n)```\s*\Z")
# The start of "C:\photos" or "C:/photos".
_DRIVE_LETTER = re.compile(r"[A-Za-z]:[/\\]")
# "owner/name", or "owner/name/model.safetensors".
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(/.+\.safetensors)?", re.ASCII)
# A file in a folder, such as "models/mine.safetensors", which has the shape of a Hub id too.
_FILE_IN_FOLDER = re.compile(r"[^/]+/[^/]+\.(safetensors|gguf|ckpt|zip|parquet|png|jpe?g)", re.IGNORECASE)


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8, or UTF-16 that has a BOM, and return the text with plain line ends.

    Any other encoding raises a `UserError` that calls the file `name`.
    """
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8").rstrip("\x1a\0")
    except UnicodeDecodeError:
        raise UserError(f"{name} {NOT_UTF8}.", code="not_utf8") from None
    if "\0" in text:  # UTF-16 without a BOM, or UTF-32
        raise UserError(f"{name} {NOT_UTF8}.", code="not_utf8")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def tidy(text: str) -> str:
    """Return `text` as one line in Unicode's NFC form, with single spaces and no invisible characters."""
    visible = _INVISIBLE.sub("", text)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def with_trigger(text: str, trigger: str | None) -> str:
    """Replace the placeholder [trigger], which other trainers' captions use, with the trigger word if there is one."""
    if not trigger:
        return text
    return PLACEHOLDER.sub(lambda _: trigger, text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 photo" or "3 photos"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def unfenced(text: str) -> str:
    """Remove the code fence around text that was copied from a chat or a README. Line numbers stay the same."""
    return _FENCED.sub(r"\1\2", text)


def as_html(text: str) -> str:
    """Escape `text` for HTML in a notebook."""
    # In an element of its own, a dollar sign cannot start one of a notebook's formulas.
    return html.escape(text).replace("$", "<span>$</span>")


def html_table(rows: Sequence[Sequence[str]], align: str = "right") -> str:
    """Return `rows` as an HTML table whose cells have the CSS alignment `align`."""
    lines = []
    for row in rows:
        lines.append("".join(f'<td style="padding:0 10px;text-align:{align}">{as_html(cell)}</td>' for cell in row))
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as plain text in right-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.rjust, row, widths)) for row in rows)


def safe_name(text: str, separator: str = "-") -> str:
    """Return text for a file's name, with `separator` in place of all but letters, digits, "_" and "-"."""
    return re.sub(r"[^\w-]+", separator, text)  # the " & " in "cats & dogs"


def fold(name: str) -> str:
    """Normalise a file name for comparing: ignore its case, its Unicode form and the kind of slash."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


def clean_location(value: str | os.PathLike[str]) -> str:
    """Return a path or Hub id without pasted quotes, with `~` expanded and Windows separators converted.

    A path that exists exactly as given is returned unchanged.
    """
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
        raise UserError("a path cannot hold a null character; type it again")
    if os.name != "nt":
        # A terminal escapes the spaces of a dragged path; any other backslash is a separator.
        text = text.replace("\\ ", " ").replace("\\", "/")
        if is_windows_path(text):
            wsl_mount = f"/mnt/{text[0].lower()}"
            if os.path.isdir(wsl_mount):
                text = wsl_mount + text[2:]
    return os.path.expanduser(text)


def short_names(paths: Sequence[Path]) -> list[str]:
    """Return the paths' last parts, with as many parent folders as it takes to tell them apart."""
    for length in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-length:]).as_posix() for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    return names


def is_windows_path(text: str) -> bool:
    """Return whether `text` starts with a drive letter, as "C:/photos" does."""
    return _DRIVE_LETTER.match(text) is not None


def as_stored(path: Path) -> Path:
    """Return `path` as the disk spells it, where the two differ only in case or Unicode form."""
    if os.path.lexists(path) or path.parent == path:
        return path
    parent = as_stored(path.parent)
    try:
        matches = [name for name in os.listdir(parent) if fold(name) == fold(path.name)]
    except OSError:
        matches = []
    if len(matches) == 1:
        return parent / matches[0]
    return parent / path.name


def looks_like_hub_id(text: str, folder: Path = Path()) -> bool:
    """Return whether `text` is a link, or has the shape owner/name where `folder` has no subfolder called owner."""
    if _FILE_IN_FOLDER.fullmatch(text):
        return False
    if "://" in text:
        return True
    if not _HUB_ID.fullmatch(text):
        return False
    owner = text.partition("/")[0]
    return not os.path.isdir(as_stored(folder / owner))
