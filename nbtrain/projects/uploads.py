"""Take uploads into a project's own photo folder: beside what is there, and with each caption at its picture."""

from __future__ import annotations

import filecmp
import itertools
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath

from nbtrain.core.errors import UserError
from nbtrain.core.files import files_under, scratch_beside, sweep_abandoned
from nbtrain.core.findings import Findings
from nbtrain.core.full_disk import explaining_full_disk
from nbtrain.core.text import fold
from nbtrain.data.captions.tables import TABLE_NAME
from nbtrain.data.images.decode import SUFFIXES, PhotoError, decode
from nbtrain.data.layouts.roles import has_meaning
from nbtrain.data.layouts.trees import TABLE_SUFFIXES, Zip
from nbtrain.projects import paired_uploads
from nbtrain.runs.safe_files import move

_CAPTION = re.compile(r"(\.(txt|caption|tags|cap|text|json))+$|-masklabel\.\w+$", re.IGNORECASE)
"""What belongs to the picture of its name: a caption or a mask."""
_MASK_ENDING = re.compile(r"[-_. ]mask$", re.IGNORECASE)  # of a_mask.png, without its suffix
_UNSAFE = re.compile(r'[<>:"|?*\x00-\x1f\ud800-\udfff]')  # Windows refuses these, and UTF-8 the surrogates
_LONGEST_NAME = 200  # bytes, which leaves room for a number
Members = list[tuple[PurePosixPath, Path]]
"""Files by the names that they came under."""
Bundle = tuple[str, Members]
"""Files that stay together, after the name of their folder."""


@dataclass
class Stored:
    """What became of an upload."""

    files: list[Path] = field(default_factory=list)
    added: list[Path] = field(default_factory=list)
    """Those of `files` that were not there yet."""
    renamed: dict[str, Path] = field(default_factory=dict)
    """Where the pictures went whose names were taken, by the names that they came under."""
    attached: dict[str, Path] = field(default_factory=dict)
    """For each caption or mask that came without its picture: the picture that it went to."""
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
        """Move a file out of the photos, into `earlier-captions` or `earlier-pictures`."""
        shelf = "earlier-captions" if _is_text(path) else "earlier-pictures"
        shelved = self._move(path, photos.with_name(shelf) / path.relative_to(photos))
        self.replaced.setdefault(shelf, []).append(shelved)

    def put(self, file: Path, path: Path, photos: Path) -> None:
        """Move an uploaded file to `path`. A different file that is there is shelved first."""
        if not _fits(file, path):
            self.shelve(path, photos)
        if not path.exists():
            self.added.append(self._move(file, path))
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


def store(files: list[tuple[str, Path]], photos: Path, used_names: list[str], expects_pairs: bool = False) -> Stored:
    """Add all of the files to `photos`, or none of them. `used_names` is the draft's, and is brought up to date.

    A picture takes another's place only if that is damaged, or if the job `expects_pairs` and the upload plainly
    corrects some.
    """
    stored = Stored()
    new_names = set(used_names)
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
    used_names[:] = sorted(new_names)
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
    """Return whether the file is hidden and came with a folder. One that comes alone was chosen on purpose."""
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
        if free != stem:
            safe = PurePosixPath(free + str(safe)[len(stem) :])
        members.append((safe, file))
    return members


def _numbered(stem: str) -> Iterator[str]:
    yield stem
    for number in itertools.count(2):
        yield f"{stem}-{number}"


def _place(
    sets: list[Bundle], loose: Members, photos: Path, used_names: set[str], expects_pairs: bool, stored: Stored
) -> None:
    """Move the staged files to their places among the photos."""
    sets, loose, paired = _take_out_pairs(sets, loose, expects_pairs)
    if expects_pairs:
        for home, members in paired:
            _store_pairs(members, photos, home, stored)
    else:  # they only look like pairs, so they stay together and replace no picture
        sets = [*paired, *sets]
    pictures = {_stem(name) for name, _ in loose if not _is_text(name)}
    index = _Index(photos)
    if any(_is_table(name, pictures, index) for name, _ in loose):
        sets = [*sets, (_home_of_tables(loose, index), loose)]  # a table names its pictures, so they keep their names
        loose = []
    for home, members in sets:
        folder = next(folder for folder in _folders(photos, home) if _has_room(folder, members))
        for name, file in members:
            stored.put(file, folder / name, photos)
            if folder != photos / home and not _is_text(name):
                stored.renamed[str(home / name)] = folder / name
    index = _Index(photos)
    groups = defaultdict(list)
    for member in loose:
        stem = _stem(member[0])
        of_photo = _MASK_ENDING.sub("", stem)
        if of_photo in pictures or index.pictures_called(of_photo):
            stem = of_photo
        groups[stem].append(member)
    for stem, group in groups.items():
        _store_group(stem, group, index, used_names, stored)


class _Index:
    """The files that are among the photos, by their names without endings."""

    def __init__(self, photos: Path) -> None:
        self.photos = photos
        self.by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_own_name: dict[str, list[Path]] = defaultdict(list)
        for file in files_under(photos):
            self.add(file)

    def add(self, file: Path) -> None:
        stem = fold(self.stem_of(file))
        self.by_stem[stem].append(file)
        self._by_own_name[PurePosixPath(stem).name].append(file)

    def stem_of(self, file: Path) -> str:
        return _stem(PurePosixPath(file.relative_to(self.photos).as_posix()))

    def files_called(self, stem: str) -> list[Path]:
        """Return the files of that name, in any folder."""
        return self._by_own_name[fold(stem)]

    def pictures_called(self, stem: str) -> list[Path]:
        """Return the pictures of that very name, or else, for a name without a folder, those in any folder."""
        for files in (self.by_stem[fold(stem)], self.files_called(stem)):
            if pictures := [file for file in files if not _is_text(file) and file.exists()]:
                return pictures
        return []


def _home_of_tables(loose: Members, index: _Index) -> str:
    """Return the folder for loose files with a table. Without pictures, it corrects the one table of its name."""
    names = {str(name) for name, _ in loose}
    earlier = [file for name, _ in loose for file in index.files_called(_stem(name)) if file.name in names]
    folders = {file.parent for file in earlier if file.suffix.lower() in TABLE_SUFFIXES}
    if _pictures(loose) or len(folders) != 1 or index.photos in folders:
        return ""
    return folders.pop().relative_to(index.photos).as_posix()


def _take_out_pairs(
    sets: list[Bundle], loose: Members, expects_pairs: bool
) -> tuple[list[Bundle], Members, list[Bundle]]:
    """Return the other zips, the other loose files, and the sets of pairs. Zips that each hold a side make one set."""

    def are_paired(members: Members) -> bool:
        return paired_uploads.are_paired(list(_pictures(members)), expects_pairs)

    paired: list[Bundle] = []
    others: list[Bundle] = []
    rounds: dict[int, list[Bundle]] = defaultdict(list)
    seen: Counter[str] = Counter()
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
    if are_paired(loose):
        return others, [], [*paired, ("", loose)]
    return others, loose, paired


def _store_pairs(members: Members, photos: Path, home: str, stored: Stored) -> None:
    """Store pairs over the set that they correct, or else all in one folder that has room for them."""
    pictures = _pictures(members)

    def same_in(folder: Path) -> set[str]:
        return {name for name, file in pictures.items() if (folder / name).is_file() and _fits(file, folder / name)}

    for folder in _folders(photos, home):
        there = {name for name in pictures if (folder / name).exists()}
        same = same_in(folder)
        if paired_uploads.is_a_correction(list(pictures), there, same):
            if len(same) < len(pictures):
                stored.bystanders |= {folder / name for name in same}
            for earlier in paired_uploads.in_other_formats(pictures.keys() - there, set(pictures), folder):
                stored.shelve(earlier, photos)
            break
        if _has_room(folder, members):
            break
    for name, file in members:
        stored.put(file, folder / name, photos)


def _folders(photos: Path, home: str) -> Iterator[Path]:
    """Yield the folders where a set called `home` may go, best first."""
    yield photos / home
    # A name such as "reg" or "10_sks dog" has to stay as it is.
    keeps_its_name = not home or has_meaning(PurePosixPath(home).name)
    for number in itertools.count(2):
        if keeps_its_name:
            yield photos / f"upload-{number}" / home
        else:
            yield photos / f"{home}-{number}"


def _has_room(folder: Path, members: Members) -> bool:
    """Return whether no picture would meet another of its name in the folder, and no table lose its pictures."""
    pictures = _pictures(members)
    in_the_way = [name for name, file in members if not _fits(file, folder / name)]
    if folder.is_file() or any(not _is_text(name) and not _is_damaged(folder / name) for name in in_the_way):
        return False
    replaces = any(map(_is_text, in_the_way))
    return not (replaces and pictures) or all(
        _is_text(file) or file.relative_to(folder).as_posix() in pictures for file in files_under(folder)
    )


def _pictures(members: Members) -> dict[str, Path]:
    return {str(name): file for name, file in members if not _is_text(name)}


def _store_group(stem: str, group: Members, index: _Index, used_names: set[str], stored: Stored) -> None:
    """Store a picture with its captions and mask, under one name. Those alone go to the picture of their name."""
    photos = index.photos
    pictures = [(name, file) for name, file in group if _stem(name) == stem and not _is_text(name)]
    companions = [one for one in group if one not in pictures]

    def target(name: PurePosixPath, new: str) -> Path:
        return photos / (new + str(name)[len(stem) :])

    def suits(file: Path, name: PurePosixPath, new: str) -> bool:
        there = [path for path in index.by_stem[fold(new)] if path.exists()]
        if any(not _is_text(path) for path in there):
            return target(name, new).exists() and _fits(file, target(name, new))
        # A caption alone is waiting for its picture, unless that has been here and gone.
        return not there or not (companions or new in used_names)

    new = stem
    for name, file in pictures:
        damaged = [path for path in index.pictures_called(stem) if _is_damaged(path)]
        if len(damaged) == 1 and not _is_damaged(file, name.suffix):
            new = index.stem_of(damaged[0])
            stored.shelve(damaged[0], photos)
        else:
            new = next(new for new in _numbered(stem) if suits(file, name, new))
            if new != stem:
                stored.renamed[str(name)] = target(name, new)
        stored.put(file, target(name, new), photos)
        index.add(stored.files[-1])
        used_names.add(new)
    if not pictures and (owner := _owner(stem, companions[0][0], index)):
        new = index.stem_of(owner)
        stored.attached |= {str(name): owner for name, _ in companions}
    for name, file in companions:
        stored.put(file, target(name, new), photos)


def _owner(stem: str, name: PurePosixPath, index: _Index) -> Path | None:
    """Return the picture that a caption or mask is for, or None if that has yet to come."""
    pictures = index.pictures_called(stem)
    places = sorted({index.stem_of(picture) for picture in pictures})
    if len(places) > 1:
        raise UserError(
            f"{name} could be for {' or '.join(places[:4])}, so nothing was added. Drop it inside a folder of that"
            f" name, or put it into the right folder under {index.photos}.",
            code="ambiguous_upload",
        )
    return next(iter(pictures), None)


def _is_damaged(file: Path, suffix: str = "") -> bool:
    """Return whether a file has a picture's ending, and cannot be read as one."""
    if (suffix or file.suffix).lower() not in SUFFIXES:
        return False
    try:
        decode(file.read_bytes(), 64)
    except PhotoError:
        return True
    except OSError:
        return False
    return False


def _is_text(name: PurePath) -> bool:
    return bool(_CAPTION.search(name.name) or name.suffix.lower() in TABLE_SUFFIXES)


def _is_table(name: PurePosixPath, pictures: set[str], index: _Index) -> bool:
    has_a_picture = _stem(name) in pictures or index.pictures_called(_stem(name))
    is_no_pictures = name.suffix.lower() in TABLE_SUFFIXES and not has_a_picture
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
        raise UserError(str(error).replace(str(file), name), code=error.code) from None
    left_out += [finding.about(f"{name}/{finding.file}") for finding in tree.left_out]
    return _safely_named(members)


def _stem(name: PurePosixPath) -> str:
    """Return the name without its endings, which is the same for a.png, a.txt and a.png.txt."""
    bare = PurePosixPath(_CAPTION.sub("", str(name)) or "caption")
    if bare == name or bare.suffix.lower() in SUFFIXES:
        bare = bare.with_suffix("")
    return str(bare)


def _fits(file: Path, path: Path) -> bool:
    """Return whether `path` is free, or already has the file's content."""
    return not path.exists() or (path.is_file() and filecmp.cmp(file, path, shallow=False))


def safe_name(name: str) -> PurePosixPath:
    """Return a relative path that every file system takes."""
    parts = []
    for part in name.replace("\\", "/").split("/"):
        if not part.strip("."):
            continue
        path = PurePosixPath(_UNSAFE.sub("_", part).lstrip("."))
        parts.append(path.stem.encode()[:_LONGEST_NAME].decode(errors="ignore") + path.suffix[:20])
    return PurePosixPath(*parts or ["upload"])
