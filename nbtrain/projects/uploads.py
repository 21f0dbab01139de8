"""Take uploads into a project's own photo folder: beside what is there, and with each caption at its picture."""

from __future__ import annotations

import filecmp
import itertools
import re
import shutil
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from nbtrain.core.errors import UserError
from nbtrain.core.files import GIB, files_under, free_name, publishing
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import decode_text, fold, tidy
from nbtrain.data.decode import SUFFIXES
from nbtrain.data.tables import TABLE_NAME
from nbtrain.data.trees import MAX_FILES, MAX_UNPACKED_BYTES, Zip

_CAPTION = re.compile(r"(\.(txt|caption))+$", re.IGNORECASE)
_LONGEST_NAME = 200  # bytes, which leaves room for a number


class Batch:
    """Files that were chosen together, and arrive in pieces. None is used before all are whole."""

    def __init__(self, sizes: list[tuple[str, int]]) -> None:
        refuse_tokens({"A file's name": [name for name, _ in sizes]})
        if len(sizes) > MAX_FILES or sum(size for _, size in sizes) > MAX_UNPACKED_BYTES:
            raise UserError(f"An upload may have {MAX_FILES:,} files and {MAX_UNPACKED_BYTES // GIB} GiB. Send fewer.")
        self.sizes, self.received = sizes, [0] * len(sizes)
        self.scratch = tempfile.TemporaryDirectory(prefix="nbtrain-upload-")

    def add(self, index: int, offset: int, data: bytes) -> None:
        name, size = self.sizes[index]
        if offset != self.received[index] or offset + len(data) > size:
            raise UserError(f"A piece of {name} was lost on the way, so nothing was added. Upload it again.")
        with Path(self.scratch.name, str(index)).open("ab") as file:
            self.received[index] += file.write(data)

    def files(self) -> list[tuple[str, Path]]:
        for index, (name, size) in enumerate(self.sizes):
            if self.received[index] != size:
                raise UserError(f"{name} did not arrive whole, so nothing was added. Upload it again.")
            Path(self.scratch.name, str(index)).touch()
        return [(name, Path(self.scratch.name, str(index))) for index, (name, _) in enumerate(self.sizes)]


@dataclass
class Stored:
    files: list[Path] = field(default_factory=list)
    captions: dict[str, str] = field(default_factory=dict)
    """By picture: new captions for those that have a caption file already."""


def store(files: list[tuple[str, Path]], photos: Path, uploads: dict[str, str]) -> Stored:
    """`uploads` is the draft's, and is brought up to date."""
    stored = Stored()
    zips = [(name, file) for name, file in files if name.lower().endswith(".zip")]
    loose = [(_safe(name), file) for name, file in files if not name.lower().endswith(".zip")]
    with tempfile.TemporaryDirectory() as scratch:
        # Every zip is opened before anything is stored, so that a damaged one adds nothing.
        sets = [
            (str(_safe(name).with_suffix("")), _unpacked(name, file, Path(scratch, str(index))))
            for index, (name, file) in enumerate(zips)
        ]
        if any(TABLE_NAME.fullmatch(name.name) for name, _ in loose):
            sets, loose = [*sets, ("", loose)], []  # a table names its pictures, so they keep their names
        for home, members in sets:
            stored.files += _store_together(members, photos, home)
    groups = defaultdict(list)
    for member in loose:
        groups[_stem(member[0])].append(member)
    stems = defaultdict(list)
    for file in files_under(photos):
        stems[fold(_stem(PurePosixPath(file.relative_to(photos).as_posix())))].append(file)
    for stem, group in groups.items():
        _store_group(stem, group, photos, stems, uploads, stored)
    return stored


def _store_together(members: list[tuple[PurePosixPath, Path]], photos: Path, home: str) -> list[Path]:
    """In the first folder where none of them meets another file of its name."""
    folders = (photos / (home if number == 1 else f"{home or 'upload'}-{number}") for number in itertools.count(1))
    folder = next(
        one for one in folders if not one.is_file() and all(_fits(file, one / name) for name, file in members)
    )
    return [_put(file, folder / name) for name, file in members]


def _store_group(
    stem: str,
    group: list[tuple[PurePosixPath, Path]],
    photos: Path,
    stems: dict[str, list[Path]],
    uploads: dict[str, str],
    stored: Stored,
) -> None:
    """A picture and its captions, which are given one new name together."""
    pictures = [(name, file) for name, file in group if not _CAPTION.search(name.name)]
    captions = [one for one in group if one not in pictures]

    def target(name: PurePosixPath, new: str) -> Path:
        return photos / (new + str(name)[len(stem) :])

    def suits(file: Path, name: PurePosixPath, new: str) -> bool:
        there = stems[fold(new)]
        if any(not _CAPTION.search(path.name) for path in there):
            return target(name, new).exists() and _fits(file, target(name, new))
        # A caption alone is waiting for its picture, unless that has been here and gone.
        return not there or not (captions or new in uploads.values())

    for name, file in pictures:
        numbered = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
        uploads[stem] = new = next(new for new in numbered if suits(file, name, new))
        stored.files.append(_put(file, target(name, new)))
        stems[fold(new)].append(stored.files[-1])
    new = uploads.get(stem, stem)
    for name, file in captions:
        if _fits(file, target(name, new)):
            stored.files.append(_put(file, target(name, new)))
            continue
        text = tidy(decode_text(file.read_bytes())[0])
        owners = [path for path in stems[fold(new)] if not _CAPTION.search(path.name)]
        stored.captions |= {path.relative_to(photos).as_posix(): text for path in owners}
        if not owners:
            stored.files.append(_put(file, free_name(target(name, new))))


def _unpacked(name: str, file: Path, scratch: Path) -> list[tuple[PurePosixPath, Path]]:
    scratch.mkdir()
    members = []
    try:
        tree = Zip(file)
        with tree.archive:
            for index, member in enumerate(tree.names):
                (scratch / str(index)).write_bytes(tree.read(member))
                members.append((_safe(member), scratch / str(index)))
    except UserError as error:
        raise UserError(str(error).replace(str(file), name)) from None
    return members


def _stem(name: PurePosixPath) -> str:
    """The same for a.png, a.txt and a.png.txt."""
    bare = PurePosixPath(_CAPTION.sub("", str(name)) or "caption")
    return str(bare.with_suffix("") if bare == name or bare.suffix.lower() in SUFFIXES else bare)


def _fits(file: Path, path: Path) -> bool:
    return not path.exists() or (path.is_file() and filecmp.cmp(file, path, shallow=False))


def _put(file: Path, path: Path) -> Path:
    if not path.exists():
        with publishing(path, durable=False) as aside:
            shutil.copyfile(file, aside)
    return path


def _safe(name: str) -> PurePosixPath:
    parts = []
    for part in filter(lambda part: part.strip("."), re.split(r"[/\\]", name)):
        path = PurePosixPath(re.sub(r'[<>:"|?*\x00-\x1f]', "_", part).lstrip("."))
        parts.append(path.stem.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore") + path.suffix[:20])
    return PurePosixPath(*parts or ["upload"])
