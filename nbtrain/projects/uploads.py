"""Take uploads into a project's own photo folder: beside what is there, and with each caption at its picture."""

from __future__ import annotations

import filecmp
import itertools
import os
import re
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath

from nbtrain.core.errors import UserError
from nbtrain.core.files import GIB, files_under, scratch_beside, sweep_abandoned
from nbtrain.core.findings import Findings
from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.core.secrets import refuse_tokens
from nbtrain.core.text import fold
from nbtrain.data.decode import SUFFIXES
from nbtrain.data.roles import has_meaning
from nbtrain.data.tables import TABLE_NAME
from nbtrain.data.trees import MAX_FILES, MAX_UNPACKED_BYTES, TABLE_SUFFIXES, Zip
from nbtrain.projects import paired_uploads
from nbtrain.runs.placing import move

_CAPTION = re.compile(r"(\.(txt|caption|tags|cap|text|json))+$|-masklabel\.\w+$", re.IGNORECASE)
"""What belongs to the picture of its name: a caption or a mask."""
_LONGEST_NAME = 200  # bytes, which leaves room for a number
Members = list[tuple[PurePosixPath, Path]]
"""Files by the names that they came under."""
Bundle = tuple[str, Members]
"""Files that stay together, after the name of their folder."""


class Batch:
    """Files that were chosen together, and arrive in pieces. None is used before all are whole."""

    def __init__(self, sizes: list[tuple[str, int]]) -> None:
        refuse_tokens({"A file's name": [name for name, _ in sizes]})
        if len(sizes) > MAX_FILES or sum(size for _, size in sizes) > MAX_UNPACKED_BYTES:
            raise UserError(f"An upload may have {MAX_FILES:,} files and {MAX_UNPACKED_BYTES // GIB} GiB. Send fewer.")
        self.sizes, self.received = sizes, [0] * len(sizes)
        with explaining_full_disk("the upload"):
            self.scratch = tempfile.TemporaryDirectory(prefix="nbtrain-upload-")

    def add(self, index: int, offset: int, data: bytes) -> None:
        name, size = self.sizes[index]
        if offset != self.received[index] or offset + len(data) > size:
            raise UserError(f"A piece of {name} was lost on the way, so nothing was added. Upload it again.")
        try:
            with explaining_full_disk("the upload"), Path(self.scratch.name, str(index)).open("ab") as file:
                file.write(data)
        except OSError:
            self.scratch.cleanup()  # part of the piece may have been written, so the batch is of no more use
            raise
        self.received[index] += len(data)

    def files(self) -> list[tuple[str, Path]]:
        for index, (name, size) in enumerate(self.sizes):
            if self.received[index] != size:
                raise UserError(f"{name} did not arrive whole, so nothing was added. Upload it again.")
            with explaining_full_disk("the upload"):
                Path(self.scratch.name, str(index)).touch()
        return [(name, Path(self.scratch.name, str(index))) for index, (name, _) in enumerate(self.sizes)]


@dataclass
class Stored:
    """What became of an upload."""

    files: list[Path] = field(default_factory=list)
    left_out: Findings = field(default_factory=Findings)
    """The hidden pictures and the runs that came with it."""
    replaced: dict[str, list[Path]] = field(default_factory=dict)
    """Where the earlier files went that an upload has corrected, by their folder's name."""
    bystanders: set[Path] = field(default_factory=set)
    """Pictures that came again only because others beside them were corrected."""
    moves: list[tuple[Path, Path]] = field(default_factory=list)
    """Each file that was moved, from where to where, in order."""
    new_folders: set[Path] = field(default_factory=set)

    def shelve(self, path: Path, photos: Path) -> None:
        shelf = "earlier-captions" if _is_text(path) else "earlier-pictures"
        shelved = self._move(path, photos.with_name(shelf) / path.relative_to(photos))
        self.replaced.setdefault(shelf, []).append(shelved)

    def put(self, file: Path, path: Path, photos: Path) -> None:
        if not _fits(file, path):
            self.shelve(path, photos)
        if not path.exists():
            self._move(file, path)
        self.files.append(path)

    def undo(self) -> None:
        """Move every file back to where it came from."""
        for source, target in reversed(self.moves):
            shutil.move(target, source)
        for folder in sorted(self.new_folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()

    def _move(self, source: Path, wanted: Path) -> Path:
        self.new_folders |= {folder for folder in wanted.parents if not os.path.lexists(folder)}
        target = move(source, wanted)
        self.moves.append((source, target))
        return target


def store(files: list[tuple[str, Path]], photos: Path, uploads: dict[str, str], expects_pairs: bool = False) -> Stored:
    """Add all of the files to `photos`, or none of them. `uploads` is the draft's, and is brought up to date.

    A picture takes another's place only if the job `expects_pairs`, and the upload plainly corrects some.
    """
    stored = Stored()
    new_names = dict(uploads)
    real_photos = photos.resolve()  # a link may lead to another disk
    sweep_abandoned(real_photos.parent)
    with explaining_full_disk("the upload"), scratch_beside(real_photos) as scratch:
        # Everything is first written beside the photos, so a damaged zip or a full disk is met before any has changed.
        sets, loose = _staged(files, scratch, stored.left_out)
        try:
            _place(sets, loose, photos, new_names, expects_pairs, stored)
        except BaseException:
            stored.undo()
            raise
    uploads.update(new_names)
    return stored


def _staged(files: list[tuple[str, Path]], scratch: Path, left_out: Findings) -> tuple[list[Bundle], Members]:
    """Unpack the zips and copy the other files into `scratch`. Return the zips' contents, and the other files."""
    scratch.mkdir()
    sets: list[Bundle] = []
    loose = []
    for index, (name, file) in enumerate(files):
        place = scratch / str(index)
        if _is_hidden_in_a_folder(name):
            left_out.skip("hidden", name.removeprefix("./"), "hidden by a dot at the start of a name")
        elif name.lower().endswith(".zip"):
            sets.append((str(safe_name(name).with_suffix("")), _unpacked(name, file, place, left_out)))
        else:
            shutil.copyfile(file, place)
            loose.append((name, place))
    return sets, _safely_named(loose)


def _is_hidden_in_a_folder(name: str) -> bool:
    """A hidden file that comes without a folder was chosen on purpose."""
    parts = name.split("/")
    return len(parts) > 1 and any(part.startswith(".") and part.strip(".") for part in parts)


def _safely_named(files: list[tuple[str, Path]]) -> Members:
    """Return the files under their safe names. Names that differed still do: a?.png and a*.png are two pictures."""
    owners: dict[str, str] = {}
    members = []
    for name, file in files:
        safe = safe_name(name)
        stem = _stem(safe)
        own_stem = _stem(PurePosixPath(name))
        free = next(one for one in _numbered(stem) if owners.setdefault(one, own_stem) == own_stem)
        members.append((PurePosixPath(free + str(safe)[len(stem) :]) if free != stem else safe, file))
    return members


def _numbered(stem: str) -> Iterator[str]:
    yield stem
    for number in itertools.count(2):
        yield f"{stem}-{number}"


def _place(
    sets: list[Bundle], loose: Members, photos: Path, uploads: dict[str, str], expects_pairs: bool, stored: Stored
) -> None:
    """Move the staged files to their places among the photos."""
    sets, loose, paired = _take_out_pairs(sets, loose, expects_pairs)
    if expects_pairs:
        for home, members in paired:
            _store_pairs(members, photos, home, stored)
    else:  # they only look like pairs, so they stay together and replace no picture
        sets = [*paired, *sets]
    pictures = {_stem(name) for name, _ in loose if not _is_text(name)}
    if any(_is_table(name, pictures | uploads.keys()) for name, _ in loose):
        sets = [*sets, ("", loose)]  # a table names its pictures, so they keep their names
        loose = []
    for home, members in sets:
        folder = next(folder for folder in _folders(photos, home) if _has_room(folder, members))
        for name, file in members:
            stored.put(file, folder / name, photos)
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


def _take_out_pairs(
    sets: list[Bundle], loose: Members, expects_pairs: bool
) -> tuple[list[Bundle], Members, list[Bundle]]:
    """The other zips, the other loose files, and the sets of pairs. Zips that each hold a side make one set."""

    def are_paired(members: Members) -> bool:
        return paired_uploads.are_paired(list(_pictures(members)), expects_pairs)

    paired, others, rounds, seen = list[Bundle](), list[Bundle](), defaultdict[int, list[Bundle]](list), Counter[str]()
    for home, members in sorted(sets, key=lambda one: one[0]):
        if are_paired(members):
            paired.append((paired_uploads.first_name(home), members))
        else:  # before.zip goes with after (1).zip, unless after.zip came too
            seen[paired_uploads.first_name(home)] += 1
            rounds[seen[paired_uploads.first_name(home)]].append((home, members))
    for zips in rounds.values():
        joined = [(paired_uploads.first_name(home) / name, file) for home, members in zips for name, file in members]
        if are_paired(joined):
            paired.append(("", joined))
        else:
            others += zips
    return (others, [], [*paired, ("", loose)]) if are_paired(loose) else (others, loose, paired)


def _store_pairs(members: Members, photos: Path, home: str, stored: Stored) -> None:
    """Over the set that they correct, or else all in one folder that has room for them."""
    pictures = _pictures(members)

    def same_in(folder: Path) -> set[str]:
        return {name for name, file in pictures.items() if (folder / name).is_file() and _fits(file, folder / name)}

    for folder in _folders(photos, home):
        there, same = {name for name in pictures if (folder / name).exists()}, same_in(folder)
        if paired_uploads.is_a_correction(list(pictures), there, same):
            stored.bystanders |= {folder / name for name in same} if len(same) < len(pictures) else set()
            for earlier in paired_uploads.in_other_formats(pictures.keys() - there, set(pictures), folder):
                stored.shelve(earlier, photos)
            break
        if _has_room(folder, members):
            break
    for name, file in members:
        stored.put(file, folder / name, photos)


def _folders(photos: Path, home: str) -> Iterator[Path]:
    """Where a set called `home` may go, in order."""
    yield photos / home
    # A name such as "reg" or "10_sks dog" has to stay as it is.
    keeps_its_name = not home or has_meaning(PurePosixPath(home).name)
    for number in itertools.count(2):
        yield photos / f"upload-{number}" / home if keeps_its_name else photos / f"{home}-{number}"


def _has_room(folder: Path, members: Members) -> bool:
    """Whether no picture would meet another of its name there, and no table lose its pictures."""
    pictures = _pictures(members)
    if folder.is_file() or not all(_fits(file, folder / name) for name, file in pictures.items()):
        return False
    replaces = any(not _fits(file, folder / name) for name, file in members)
    return not (replaces and pictures) or all(
        _is_text(file) or file.relative_to(folder).as_posix() in pictures for file in files_under(folder)
    )


def _pictures(members: Members) -> dict[str, Path]:
    return {str(name): file for name, file in members if not _is_text(name)}


def _store_group(
    stem: str,
    group: Members,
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
        uploads[stem] = new = next(new for new in _numbered(stem) if suits(file, name, new))
        stored.put(file, target(name, new), photos)
        stems[fold(new)].append(stored.files[-1])
    for name, file in captions:
        stored.put(file, target(name, uploads.get(stem, stem)), photos)


def _is_text(name: PurePath) -> bool:
    return bool(_CAPTION.search(name.name) or name.suffix.lower() in TABLE_SUFFIXES)


def _is_table(name: PurePosixPath, pictures: set[str]) -> bool:
    is_no_pictures = name.suffix.lower() in TABLE_SUFFIXES and _stem(name) not in pictures
    return is_no_pictures or TABLE_NAME.fullmatch(name.name) is not None


def _unpacked(name: str, file: Path, scratch: Path, left_out: Findings) -> Members:
    scratch.mkdir()
    members = []
    try:
        tree = Zip(file)
        with tree.archive:
            for index, member in enumerate(tree.names):
                (scratch / str(index)).write_bytes(tree.read(member))
                members.append((member, scratch / str(index)))
    except UserError as error:
        raise UserError(str(error).replace(str(file), name)) from None
    left_out += [finding.about(f"{name}/{finding.file}") for finding in tree.left_out]
    return _safely_named(members)


def _stem(name: PurePosixPath) -> str:
    """The same for a.png, a.txt and a.png.txt."""
    bare = PurePosixPath(_CAPTION.sub("", str(name)) or "caption")
    return str(bare.with_suffix("") if bare == name or bare.suffix.lower() in SUFFIXES else bare)


def _fits(file: Path, path: Path) -> bool:
    return not path.exists() or (path.is_file() and filecmp.cmp(file, path, shallow=False))


def safe_name(name: str) -> PurePosixPath:
    """Return a relative path that every file system takes."""
    parts = []
    for part in filter(lambda part: part.strip("."), re.split(r"[/\\]", name)):
        path = PurePosixPath(re.sub(r'[<>:"|?*\x00-\x1f\ud800-\udfff]', "_", part).lstrip("."))
        parts.append(path.stem.encode()[:_LONGEST_NAME].decode(errors="ignore") + path.suffix[:20])
    return PurePosixPath(*parts or ["upload"])
