"""Take uploads into a project's own photo folder: beside what is there, and with each caption at its picture."""

from __future__ import annotations

import filecmp
import itertools
import re
import shutil
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath

from nbtrain.core.errors import UserError
from nbtrain.core.files import GIB, files_under, publishing
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import fold
from nbtrain.data import pair_names
from nbtrain.data.decode import SUFFIXES
from nbtrain.data.roles import has_meaning
from nbtrain.data.tables import TABLE_NAME
from nbtrain.data.trees import MAX_FILES, MAX_UNPACKED_BYTES, TABLE_SUFFIXES, Zip
from nbtrain.runs.placing import move

_CAPTION = re.compile(r"(\.(txt|caption|tags|cap|text|json))+$|-masklabel\.\w+$", re.IGNORECASE)
"""What belongs to the picture of its name: a caption or a mask."""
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
    replaced: dict[str, list[Path]] = field(default_factory=dict)
    """Where the earlier files went that an upload has corrected, by their folder's name."""

    def put(self, file: Path, path: Path, photos: Path) -> None:
        if not _fits(file, path):
            shelf = "earlier-captions" if _is_text(path) else "earlier-pictures"
            self.replaced.setdefault(shelf, []).append(move(path, photos.with_name(shelf) / path.relative_to(photos)))
        if not path.exists():
            with publishing(path, durable=False) as aside:
                shutil.copyfile(file, aside)
        self.files.append(path)


def store(files: list[tuple[str, Path]], photos: Path, uploads: dict[str, str]) -> Stored:
    """`uploads` is the draft's, and is brought up to date."""
    stored = Stored()
    zips = [(name, file) for name, file in files if name.lower().endswith(".zip")]
    loose = [(safe_name(name), file) for name, file in files if not name.lower().endswith(".zip")]
    with tempfile.TemporaryDirectory() as scratch:
        # Every zip is opened before anything is stored, so that a damaged one adds nothing.
        sets = [
            (str(safe_name(name).with_suffix("")), _unpacked(name, file, Path(scratch, str(index))))
            for index, (name, file) in enumerate(zips)
        ]
        pictures = {_stem(name) for name, _ in loose if not _is_text(name)}
        if any(_is_table(name, pictures | uploads.keys()) for name, _ in loose):
            sets, loose = [*sets, ("", loose)], []  # a table names its pictures, so they keep their names
        for home, members in sets:
            _store_together(members, photos, home, stored)
    groups = defaultdict(list)
    for member in loose:
        stem = _stem(member[0])
        of_photo = re.sub(r"(?i)[-_. ]mask$", "", stem)
        groups[of_photo if of_photo in pictures else stem].append(member)
    stems = defaultdict(list)
    for file in files_under(photos):
        stems[fold(_stem(PurePosixPath(file.relative_to(photos).as_posix())))].append(file)
    for stem, group in groups.items():
        _store_group(stem, group, photos, stems, uploads, stored)
    return stored


def _store_together(members: list[tuple[PurePosixPath, Path]], photos: Path, home: str, stored: Stored) -> None:
    """In the first folder where no picture meets another of its name, and no table loses its pictures."""
    pictures = {name: file for name, file in members if not _is_text(name)}

    are_paired = pair_names.names_a_side(PurePosixPath(home).name) or pair_names.plain_pair(list(map(str, pictures)))

    def suits(folder: Path) -> bool:
        if are_paired and _corrects(pictures, folder):  # elsewhere, a corrected picture would miss its partner
            return True
        if folder.is_file() or not all(_fits(file, folder / name) for name, file in pictures.items()):
            return False
        replaces = any(not _fits(file, folder / name) for name, file in members)
        return not (replaces and pictures) or all(
            _is_text(file) or PurePosixPath(file.relative_to(folder).as_posix()) in pictures
            for file in files_under(folder)
        )

    def place(number: int) -> Path:
        if number == 1:
            return photos / home
        # A name such as "reg" or "10_sks dog" has to stay as it is.
        keeps_its_name = not home or has_meaning(PurePosixPath(home).name)
        return photos / f"upload-{number}" / home if keeps_its_name else photos / f"{home}-{number}"

    folder = next(filter(suits, map(place, itertools.count(1))))
    for name, file in members:
        stored.put(file, folder / name, photos)


def _corrects(pictures: dict[PurePosixPath, Path], folder: Path) -> bool:
    """Whether most of these are there as they are. A second set of pairs has the same names, and other pictures."""
    same = [name for name, file in pictures.items() if (folder / name).is_file() and _fits(file, folder / name)]
    return len(same) > len(pictures) / 2


def _store_group(
    stem: str,
    group: list[tuple[PurePosixPath, Path]],
    photos: Path,
    stems: dict[str, list[Path]],
    uploads: dict[str, str],
    stored: Stored,
) -> None:
    """A picture with its captions and mask, which are given one new name together."""
    pictures = [(name, file) for name, file in group if _stem(name) == stem and not _CAPTION.search(name.name)]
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
        stored.put(file, target(name, new), photos)
        stems[fold(new)].append(stored.files[-1])
    for name, file in captions:
        stored.put(file, target(name, uploads.get(stem, stem)), photos)


def _is_text(name: PurePath) -> bool:
    return bool(_CAPTION.search(name.name) or name.suffix.lower() in TABLE_SUFFIXES)


def _is_table(name: PurePosixPath, pictures: set[str]) -> bool:
    is_no_pictures = name.suffix.lower() in TABLE_SUFFIXES and _stem(name) not in pictures
    return is_no_pictures or TABLE_NAME.fullmatch(name.name) is not None


def _unpacked(name: str, file: Path, scratch: Path) -> list[tuple[PurePosixPath, Path]]:
    scratch.mkdir()
    members = []
    try:
        tree = Zip(file)
        with tree.archive:
            for index, member in enumerate(tree.names):
                (scratch / str(index)).write_bytes(tree.read(member))
                members.append((safe_name(member), scratch / str(index)))
    except UserError as error:
        raise UserError(str(error).replace(str(file), name)) from None
    return members


def _stem(name: PurePosixPath) -> str:
    """The same for a.png, a.txt and a.png.txt."""
    bare = PurePosixPath(_CAPTION.sub("", str(name)) or "caption")
    return str(bare.with_suffix("") if bare == name or bare.suffix.lower() in SUFFIXES else bare)


def _fits(file: Path, path: Path) -> bool:
    return not path.exists() or (path.is_file() and filecmp.cmp(file, path, shallow=False))


def safe_name(name: str) -> PurePosixPath:
    parts = []
    for part in filter(lambda part: part.strip("."), re.split(r"[/\\]", name)):
        path = PurePosixPath(re.sub(r'[<>:"|?*\x00-\x1f]', "_", part).lstrip("."))
        parts.append(path.stem.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore") + path.suffix[:20])
    return PurePosixPath(*parts or ["upload"])
