"""List and read the files of a folder or a zip through one interface. A zip is never unpacked to disk."""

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
_SYSTEM_FILES = {
    "__macosx",
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "__pycache__",
    "icon\r",
}
_SYSTEM_PREFIXES = ("._", ".ipynb_checkpoints", ".thumbnails", ".git", ".cache")
_RECORD_HEAD_BYTES = 64
_ZIP_CODE_PAGES = ("cp850", "cp932", "gb18030", "cp949", "cp950", "cp866", "cp852", "cp1252")
_UTF8_FLAG = 0x800
_ENCRYPTED_FLAG = 0x1
_DEFLATE64 = 9
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # the byte E9 in a file's name is "\udce9" to Python


class Tree(Protocol):
    """The files of a folder or a zip."""

    names: list[str]
    """Their relative paths, with forward slashes, and without hidden or system files."""
    left_out: Findings
    """The hidden pictures and the runs that `names` leaves out."""

    def read(self, name: str, most: int = -1) -> bytes:
        """Return a file's bytes, or only its first `most`. Raises `OSError`."""

    def spellings(self, name: str) -> set[str]:
        """Return the names that a file may have had on the system that it came from."""


def _is_hidden(part: str) -> bool:
    """Return whether one part of a path is a dot file, or something that the operating system made."""
    if part.lower() in _SYSTEM_FILES:
        return True
    return part.startswith(".") and part not in (".", "..")


def _report_if_hidden(name: str, is_folder: bool, findings: Findings) -> None:
    """Report a hidden picture or folder, since that may be a mistake. System files are not reported."""
    parts = name.split("/")
    if any(part.lower() in _SYSTEM_FILES or part.startswith(_SYSTEM_PREFIXES) for part in parts):
        return
    if is_folder or posixpath.splitext(name)[1].lower() in SUFFIXES:
        findings.skip("hidden", name, "hidden by a dot at the start of a name")


def _as_text(name: str) -> str:
    """Return a file's name with the bytes that are not UTF-8 spelt as %XX, so that it can be saved and shown."""
    return _UNDECODED_BYTE.sub(lambda found: f"%{ord(found[0]) - 0xDC00:02X}", name)


def _list_within_limit(names: Iterator[str], where: Path) -> list[str]:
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
    """The `Tree` of a folder at any depth, without the folders in `leave_out`. `path` may also be one photo."""

    def __init__(self, path: Path, leave_out: frozenset[Path] = frozenset()) -> None:
        self.left_out = Findings()
        if path.is_dir():
            self.root = path
            files = self._walk(leave_out)
        else:
            self.root = path.parent
            files = self._files_of_photo(path)
        self._on_disk = {_as_text(name): name for name in _list_within_limit(files, path)}
        self.names = list(self._on_disk)

    def path(self, name: str) -> Path:
        """Return where the file of that name is."""
        return self.root / self._on_disk.get(name, name)

    def _files_of_photo(self, photo: Path) -> Iterator[str]:
        """Yield the names of one photo, its captions and its mask."""
        for file in self.root.iterdir():
            is_its_caption = file.stem in (photo.stem, photo.name) and file.suffix in (*CAPTION_SUFFIXES, ".json")
            if file == photo or is_its_caption or file.stem == f"{photo.stem}-masklabel":
                yield file.name

    def _walk(self, leave_out: frozenset[Path]) -> Iterator[str]:
        """Yield the files below the root. Links are followed, but no folder is visited twice."""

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
            for name in filter(_is_hidden, [*folders, *files]):
                _report_if_hidden(_as_text((place / name).as_posix()), name in folders, self.left_out)
            folders[:] = sorted(name for name in folders if not _is_hidden(name))
            for name in files:
                if not _is_hidden(name):
                    yield (place / name).as_posix()

    def read(self, name: str, most: int = -1) -> bytes:
        """Return a file's bytes, or only its first `most`. Raises `OSError`."""
        path = self.path(name)
        if not path.is_file():
            raise OSError("a broken link, or not a regular file")
        if most < 0:
            _check_size(path.stat().st_size)
        with path.open("rb") as file:
            return file.read(min(most, path.stat().st_size))

    def spellings(self, name: str) -> set[str]:
        """Return only the name itself, since a folder's names are not in doubt."""
        return {name}


def _head(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(_RECORD_HEAD_BYTES)
    return b""


class Zip:
    """The `Tree` of a zip file, which is read in place."""

    def __init__(self, path: Path) -> None:
        try:
            self.archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
            raise UserError(
                f"{path} is damaged or cut off ({summary(error)}). Upload it again.", code="damaged_zip"
            ) from None
        named = {_member_name(member): member for member in self.archive.infolist()}
        self.members: dict[str, zipfile.ZipInfo] = {}
        self.left_out = Findings()
        for name, member in named.items():
            if any(map(_is_hidden, name.split("/"))):
                _report_if_hidden(name, False, self.left_out)
            elif not name.endswith("/"):
                self.members[name] = member
        self.names = _list_within_limit(iter(self.members), path)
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
        records = [name for name in self.names if name.endswith(f"/{RECORD}")]
        for record in records:
            with suppress(OSError):
                if is_run_folder(self.read(record, _RECORD_HEAD_BYTES), ()):
                    yield posixpath.dirname(record)

    def read(self, name: str, most: int = -1) -> bytes:
        """Return a file's bytes, or only its first `most`. Raises `OSError`."""
        member = self.members[name]
        if most < 0:
            _check_size(member.file_size)
            wanted = member.file_size
        else:
            wanted = min(most, member.file_size)
        try:
            if member.compress_type == _DEFLATE64:
                return self._read_deflate64(member, wanted)
            with self.archive.open(member) as file:
                return file.read(wanted)
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, NotImplementedError) as error:
            raise OSError(summary(error)) from None

    def _read_deflate64(self, member: zipfile.ZipInfo, wanted: int) -> bytes:
        """Unpack a Deflate64 member, which Windows uses in large archives and zipfile does not support."""
        from inflate64 import Inflater

        # Told that the member is not compressed, zipfile hands over its packed bytes.
        packed = copy.copy(member)
        packed.compress_type = zipfile.ZIP_STORED
        packed.file_size = member.compress_size
        del packed.CRC  # it is the unpacked bytes' checksum
        inflater = Inflater()
        data = bytearray()
        with self.archive.open(packed) as file:
            while len(data) < wanted:
                chunk = file.read(4096)
                if not chunk:
                    break
                data += inflater.inflate(chunk)
        if wanted == member.file_size and zlib.crc32(data) != member.CRC:
            raise zipfile.BadZipFile("wrong checksum")
        return bytes(data[:wanted])

    def spellings(self, name: str) -> set[str]:
        """Return the name in each common code page. Windows writes the local one, and does not say which."""
        member = self.members[name]
        found = {name}
        if member.flag_bits & _UTF8_FLAG:
            return found
        for code_page in _ZIP_CODE_PAGES:
            with suppress(UnicodeError):
                found.add(member.filename.encode("cp437").decode(code_page))
        return found


def _member_name(member: zipfile.ZipInfo) -> str:
    """Return a member's relative path, with forward slashes."""
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):  # macOS and Linux write UTF-8 without the flag
            name = name.encode("cp437").decode("utf-8")
    return name.replace("\\", "/").removeprefix("./").lstrip("/")
