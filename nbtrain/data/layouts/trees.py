"""A folder or a zip, seen as named files. A zip is read in place and never unpacked."""

from __future__ import annotations

import copy
import lzma
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from nbtrain.core.errors import UserError, summary
from nbtrain.core.files import GIB
from nbtrain.core.findings import Findings
from nbtrain.core.run_folder import RECORD
from nbtrain.data.images.decode import SUFFIXES
from nbtrain.data.layouts.own_files import is_run_folder

CAPTION_SUFFIXES = (".txt", ".caption", ".tags", ".cap", ".text")
DOCUMENT_SUFFIXES = (".rtf", ".md", ".doc", ".docx", ".odt", ".yaml", ".yml")
TABLE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv")
TEXT_SUFFIXES = (*CAPTION_SUFFIXES, *DOCUMENT_SUFFIXES, *TABLE_SUFFIXES)
MAX_FILES = 200_000
MAX_FILE_BYTES = 2 * GIB
MAX_UNPACKED_BYTES = 50 * GIB
_LITTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"}
_SYSTEM_PREFIXES = ("._", ".ipynb_checkpoints", ".thumbnails", ".git", ".cache")
_RECORD_HEAD_BYTES = 64
_ZIP_CODE_PAGES = ("cp850", "cp932", "gb18030", "cp949", "cp950", "cp866", "cp852", "cp1252")
_UTF8_FLAG, _ENCRYPTED_FLAG, _DEFLATE64 = 0x800, 0x1, 9


class Tree(Protocol):
    names: list[str]
    """Relative, with forward slashes, and without hidden or system files."""
    left_out: Findings
    """The hidden pictures and the runs that `names` leaves out."""

    def read(self, name: str, most: int = -1) -> bytes:
        """The file's bytes, or its first `most`. Raises OSError."""

    def spellings(self, name: str) -> set[str]:
        """What the file may have been called where it came from."""


def _is_litter(part: str) -> bool:
    return (part.startswith(".") and part not in (".", "..")) or part.lower() in _LITTER


def _report_if_hidden(name: str, is_folder: bool, findings: Findings) -> None:
    """A user may have hidden a photo by mistake. What the system hides goes without a word."""
    parts = name.split("/")
    if any(part.lower() in _LITTER or part.startswith(_SYSTEM_PREFIXES) for part in parts):
        return
    if is_folder or posixpath.splitext(name)[1].lower() in SUFFIXES:
        findings.skip("hidden", name, "hidden by a dot at the start of a name")


def _as_text(name: str) -> str:
    """Return a file's name with the bytes that are not UTF-8 spelt as %XX, so that it can be saved and shown."""
    return re.sub("[\udc80-\udcff]", lambda found: f"%{ord(found[0]) - 0xDC00:02X}", name)


def _limited(names: Iterator[str], where: Path) -> list[str]:
    found = []
    for name in names:
        found.append(name)
        if len(found) > MAX_FILES:
            raise UserError(f"{where} holds more than the limit of {MAX_FILES:,} files. Give only the photos' folder.")
    return found


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise OSError(f"larger than the limit of {MAX_FILE_BYTES // GIB} GiB for one file")


class Folder:
    def __init__(self, path: Path, leave_out: frozenset[Path] = frozenset()) -> None:
        self.root = path if path.is_dir() else path.parent
        self.left_out = Findings()
        on_disk = _limited(self._walk(leave_out) if path.is_dir() else self._beside(path), path)
        self._on_disk = {_as_text(name): name for name in on_disk}
        self.names = list(self._on_disk)

    def path(self, name: str) -> Path:
        """Return where the file of that name is."""
        return self.root / self._on_disk.get(name, name)

    def _beside(self, photo: Path) -> Iterator[str]:
        """One photo alone brings its caption and its mask along."""
        for file in self.root.iterdir():
            is_its_caption = file.stem in (photo.stem, photo.name) and file.suffix in (*CAPTION_SUFFIXES, ".json")
            if file == photo or is_its_caption or file.stem == f"{photo.stem}-masklabel":
                yield file.name

    def _walk(self, leave_out: frozenset[Path]) -> Iterator[str]:
        def refuse(error: OSError) -> None:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")

        seen = {path.resolve() for path in leave_out} - {self.root.resolve()}
        for parent, folders, files in os.walk(self.root, onerror=refuse, followlinks=True):
            here = Path(parent)
            place = here.relative_to(self.root)
            if here.resolve() in seen:
                folders.clear()
                continue
            if RECORD in files and here != self.root and is_run_folder(_head(here / RECORD), folders):
                self.left_out.skip("run_folder", _as_text(place.as_posix()), "a run of nbtrain's")
                folders.clear()
                continue
            seen.add(here.resolve())
            for name in filter(_is_litter, [*folders, *files]):
                _report_if_hidden(_as_text((place / name).as_posix()), name in folders, self.left_out)
            folders[:] = sorted(name for name in folders if not _is_litter(name))
            yield from ((place / name).as_posix() for name in files if not _is_litter(name))

    def read(self, name: str, most: int = -1) -> bytes:
        path = self.path(name)
        if not path.is_file():
            raise OSError("a broken link, or not a regular file")
        if most < 0:
            _check_size(path.stat().st_size)
        with path.open("rb") as file:
            return file.read(min(most, path.stat().st_size))

    def spellings(self, name: str) -> set[str]:
        return {name}


def _head(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(_RECORD_HEAD_BYTES)
    return b""


class Zip:
    def __init__(self, path: Path) -> None:
        try:
            self.archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
            raise UserError(f"{path} is damaged or cut off ({summary(error)}). Upload it again.") from None
        named = {_member_name(member): member for member in self.archive.infolist()}
        self.members, self.left_out = {}, Findings()
        for name, member in named.items():
            if any(map(_is_litter, name.split("/"))):
                _report_if_hidden(name, False, self.left_out)
            elif not name.endswith("/"):
                self.members[name] = member
        self.names = _limited(iter(self.members), path)
        if sum(member.file_size for member in self.members.values()) > MAX_UNPACKED_BYTES:
            raise UserError(
                f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // GIB} GiB. Zip fewer or smaller"
                " photos."
            )
        if any(member.flag_bits & _ENCRYPTED_FLAG for member in self.members.values()):
            raise UserError(f"{path} has a password. Unpack it, and give the folder.")
        for folder in self._run_folders():
            self.left_out.skip("run_folder", folder, "a run of nbtrain's")
            self.names = [name for name in self.names if not name.startswith(f"{folder}/")]

    def _run_folders(self) -> Iterator[str]:
        for record in [name for name in self.names if name.endswith(f"/{RECORD}")]:
            with suppress(OSError):
                if is_run_folder(self.read(record, _RECORD_HEAD_BYTES), ()):
                    yield posixpath.dirname(record)

    def read(self, name: str, most: int = -1) -> bytes:
        member = self.members[name]
        if most < 0:
            _check_size(member.file_size)
        wanted = member.file_size if most < 0 else min(most, member.file_size)
        try:
            if member.compress_type == _DEFLATE64:
                return self._read_deflate64(member, wanted)
            with self.archive.open(member) as file:
                return file.read(wanted)
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, NotImplementedError) as error:
            raise OSError(summary(error)) from None

    def _read_deflate64(self, member: zipfile.ZipInfo, wanted: int) -> bytes:
        """Windows packs large archives this way, and zipfile cannot unpack it."""
        from inflate64 import Inflater

        packed = copy.copy(member)
        packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
        del packed.CRC  # it is the unpacked bytes' checksum
        inflater, data = Inflater(), bytearray()
        with self.archive.open(packed) as file:
            while len(data) < wanted and (chunk := file.read(4096)):
                data += inflater.inflate(chunk)
        if wanted == member.file_size and zlib.crc32(data) != member.CRC:
            raise zipfile.BadZipFile("wrong checksum")
        return bytes(data[:wanted])

    def spellings(self, name: str) -> set[str]:
        # Windows writes names in the local code page, and does not say which that was.
        member, found = self.members[name], {name}
        for code_page in () if member.flag_bits & _UTF8_FLAG else _ZIP_CODE_PAGES:
            with suppress(UnicodeError):
                found.add(member.filename.encode("cp437").decode(code_page))
        return found


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):  # macOS and Linux write UTF-8 without the flag
            name = name.encode("cp437").decode("utf-8")
    return name.replace("\\", "/").removeprefix("./").lstrip("/")
