"""What each file of a folder is: a photo, a source, a mask, a class image, a text, or nothing to train on."""

from __future__ import annotations

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from nbtrain.core.errors import UserError
from nbtrain.core.findings import Findings
from nbtrain.core.text import fold
from nbtrain.data.images import decode
from nbtrain.data.layouts import own_files, pair_names
from nbtrain.data.layouts.kohya_folders import kohya_folder
from nbtrain.data.layouts.names import Namesakes, stem
from nbtrain.data.layouts.trees import TABLE_SUFFIXES, TEXT_SUFFIXES, Tree
from nbtrain.settings.job import Job
from nbtrain.settings.validation import did_you_mean

SPLITS = {"train", "test", "validation", "valid", "val"}
SKIP_REASONS = {
    ".zip": "a zip inside the folder; give the zip itself as images",
    **dict.fromkeys((".rar", ".7z", ".tar", ".gz", ".tgz"), "an archive that is not a zip; unpack it"),
    **dict.fromkeys((".mov", ".mp4"), "a video"),
    # Opened as TIFF, these give only their thumbnail.
    **dict.fromkeys(
        (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".jxl"),
        "camera RAW or JPEG XL; export it as JPEG",
    ),
}
MASK_ENDING = re.compile(r"[-_. ](masklabel|mask)$")
_MASK_FOLDER = re.compile(r"(.*[-_ ])?(masks?|masklabels?|mattes?)([-_ ].*)?")
_CLASS_FOLDER = re.compile(r"(reg|regulari[sz]ation)([-_ ]?(images?|imgs?|data|dir))?|class[-_ ](images?|data|dir)")
_CLASS_IMAGES = re.compile(rf"/({_CLASS_FOLDER.pattern})/"), re.compile(r"/(regs?|class)([-_ ][^/]*)?/\d+_")
_SAMPLES = re.compile(r"/(outputs?|models?|workspace)/(.+/)?samples?/"), re.compile(r"/(samples?|logs?)/(?!\d+_)")
_COUNTED = re.compile(r"\d+_.+")
_VALIDATION = {"validation", "valid", "val"}
_HELD_OUT = re.compile(r"(test(ing)?|val(id(ation)?)?|eval(uation)?)[-_ ]?(set|data|images?|\d{4})?")
_TRIED = 3


@dataclass
class Roles:
    photos: list[str] = field(default_factory=list)
    class_images: list[str] = field(default_factory=list)
    masks: dict[str, str] = field(default_factory=dict)
    """By photo."""
    texts: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    other_stems: dict[str, list[str]] = field(default_factory=dict)
    """By photo: further names that its caption's file may have."""


def sort_files(
    tree: Tree,
    job: Job,
    findings: Findings,
    find_sources: Callable[[Roles], list[str]] | None = None,
    holds_photos: bool = True,
) -> Roles:
    """Return each file's role. A place that `holds_photos` has to have the split, and nbtrain's pictures are none."""
    roles = Roles()
    names = in_order(tree)
    others = _other_splits(names, job.split, is_required=holds_photos)
    stems = Counter(map(stem, names))
    for name in names:
        suffix = posixpath.splitext(name)[1].lower()
        marks = _folders(name)
        if suffix in TABLE_SUFFIXES and stems[stem(name)] == 1:  # a table such as val.csv, and no picture's own file
            marks += re.split(r"[\W_]", posixpath.basename(fold(name)))
        if not others.isdisjoint(marks):
            findings.skip("other_split", name, f"not in the {job.split} split")
        elif holds_photos and _is_nbtrains(tree, name):
            findings.skip("made_by_nbtrain", name, "a crop, sheet, preview or sample that nbtrain made")
        elif suffix in TEXT_SUFFIXES:
            roles.texts.append(name)
        elif is_picture(tree, name):
            roles.photos.append(name)
        elif suffix in SKIP_REASONS:
            findings.skip("unsupported_file", name, SKIP_REASONS[suffix])
        else:
            findings.skip("not_a_picture", name, "not a picture")
    roles.sources = _taken(roles, find_sources(roles)) if find_sources else []
    folders = {folder for name in roles.photos for folder in _folders(name)}
    is_project = job.kohya_folders is not False and any(map(kohya_folder, folders))
    _take_samples(roles, is_project, findings)
    roles.class_images = _taken(roles, _in_folders(roles, roles.photos, is_project, *_CLASS_IMAGES))
    _take_masks(roles, tree, findings)
    return roles


def no_such_split(place: str, split: str, splits: list[str]) -> UserError:
    """Return the error for a `split` that is not among those that the photos have."""
    fix = f"Set split to one of {splits[:20]}." if splits else "It has no splits, so leave split out."
    message = f"{place} has no split called {split}.{did_you_mean(split, splits)} {fix}"
    return UserError.about("split", message, "unknown_name")


def is_held_out_split(folder: str) -> bool:
    """Return whether a folder has the name of a split that is not for training, such as test or val_set."""
    return _HELD_OUT.fullmatch(fold(folder)) is not None


def in_order(tree: Tree) -> list[str]:
    """The same on every system."""
    return sorted(tree.names, key=lambda name: (fold(name), name))


def is_picture(tree: Tree, name: str) -> bool:
    suffix = posixpath.splitext(name)[1].lower()
    try:
        return suffix in decode.SUFFIXES or (suffix not in SKIP_REASONS and decode.is_picture(tree.read(name, 16)))
    except OSError:
        return False


def masked_stem(name: str) -> str:
    """That of the photo which a mask of this name belongs to."""
    return stem(MASK_ENDING.sub("", stem(name)) + ".png")


def has_meaning(folder: str) -> bool:
    """Whether a folder's name says how its pictures are read."""
    is_special = any(one.fullmatch(fold(folder)) for one in (_COUNTED, _CLASS_FOLDER, _MASK_FOLDER))
    return is_special or fold(folder) in SPLITS or pair_names.names_a_side(folder)


def _folders(name: str) -> list[str]:
    return fold(name).split("/")[:-1]


def _is_nbtrains(tree: Tree, name: str) -> bool:
    head_bytes = own_files.HEAD_BYTES.get(posixpath.splitext(name)[1].lower())
    if not head_bytes:
        return False
    try:
        return own_files.is_own_picture(name, tree.read(name, head_bytes))
    except OSError:
        return False


def _other_splits(names: list[str], split: str, is_required: bool) -> set[str]:
    """Return the names of the folders that hold other splits."""
    folders = {folder for name in names for folder in _folders(name)}
    wanted = _VALIDATION if fold(split) in _VALIDATION else {fold(split)}
    if folders & wanted:
        splits = SPLITS | set(filter(is_held_out_split, folders))
        if wanted <= SPLITS:
            return splits - wanted
        return (splits | _folders_beside(fold(split), names)) - wanted
    if fold(split) != "train" and (is_required or folders & SPLITS):
        at_the_top = {path[0] for path in map(_folders, names) if path}
        raise no_such_split("The photos' folder", split, sorted(folders & SPLITS or at_the_top))
    return set()


def _folders_beside(wanted: str, names: list[str]) -> set[str]:
    """Return the names of the folders that share a parent with the `wanted` one, and do not also lie on its paths."""
    paths = {tuple(_folders(name)) for name in names}
    inside = [path for path in paths if wanted in path]
    beside = set()
    for parent in {path[: path.index(wanted)] for path in inside}:
        beside |= {path[len(parent)] for path in paths if len(path) > len(parent) and path[: len(parent)] == parent}
    return beside.difference(*inside)


def _in_folders(
    roles: Roles, names: list[str], is_project: bool, pattern: re.Pattern[str], in_a_project: re.Pattern[str]
) -> list[str]:
    """What all pictures have in their path tells none apart. Some names count only in a kohya project."""
    levels = zip(*map(_folders, roles.photos), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    paths = {name: "/".join(["", *_folders(name)[shared:], ""]) for name in names}
    return [name for name, path in paths.items() if pattern.search(path) or (is_project and in_a_project.search(path))]


def _taken(roles: Roles, names: list[str]) -> list[str]:
    """Out of the photos, unless that would leave none: then they are what was meant."""
    if len(names) == len(roles.photos):
        return []
    gone = set(names)
    roles.photos = [name for name in roles.photos if name not in gone]
    return names


def _take_samples(roles: Roles, is_project: bool, findings: Findings) -> None:
    texts = set(_in_folders(roles, roles.texts, is_project, *_SAMPLES))
    if samples := _taken(roles, _in_folders(roles, roles.photos, is_project, *_SAMPLES)):
        for name in [*samples, *sorted(texts)]:
            findings.skip("other_trainers_file", name, "another trainer's samples or logs; move it to train on it")
        roles.texts = [name for name in roles.texts if name not in texts]
    for name in _taken(roles, [name for name in roles.photos if stem(name).endswith("-condlabel")]):
        findings.skip("other_trainers_file", name, "OneTrainer's picture to inpaint from")


def _take_masks(roles: Roles, tree: Tree, findings: Findings) -> None:
    """People also photograph masks, so only OneTrainer's name is taken on trust."""
    groups, sharing_a_name = defaultdict(list), Counter(posixpath.basename(masked_stem(name)) for name in roles.photos)
    for name in roles.photos:
        ending = MASK_ENDING.search(stem(name))
        if ending or any(map(_MASK_FOLDER.fullmatch, _folders(name))):
            groups[posixpath.dirname(name), ending and ending[1]].append(name)
    found = []
    for (_, suffix), names in groups.items():
        paired = {name for name in names if sharing_a_name[posixpath.basename(masked_stem(name))] > 1}
        if suffix == "masklabel":
            found += names
        elif paired and _look_like_masks(tree, sorted(paired)):
            found += [name for name in names if name in paired or _look_like_masks(tree, [name])]
    masks = _taken(roles, found)
    photos = Namesakes({name: stem(name) for name in roles.photos})
    for mask in masks:
        photo = photos.find(masked_stem(mask))
        if not photo or roles.masks.setdefault(photo, mask) != mask:
            findings.skip(
                "mask_unused", mask, "a second mask" if photo else "a mask that fits no one photo by its name"
            )


def _look_like_masks(tree: Tree, names: list[str]) -> bool:
    """Whether the first few are mostly of two flat colours."""

    def is_flat(name: str) -> bool:
        try:
            decoded = decode.decode(tree.read(name), 64)
        except (OSError, decode.PhotoError):
            return False
        counts = np.bincount(np.asarray(decoded.image.convert("L")).ravel() // 8)
        return bool(np.sort(counts)[-2:].sum() > 0.75 * counts.sum())

    return all(map(is_flat, names[:_TRIED]))
