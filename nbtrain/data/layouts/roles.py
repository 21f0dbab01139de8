"""Sort the files of a folder into photos, sources, masks, class images, texts and files that are not used."""

from __future__ import annotations

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from nbtrain.core.errors import UserError
from nbtrain.core.findings import Findings
from nbtrain.core.text import fold
from nbtrain.data.images import decode
from nbtrain.data.layouts import own_files, pair_names
from nbtrain.data.layouts.kohya_folders import kohya_folder
from nbtrain.data.layouts.names import StemIndex, extension, stem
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
MASK_ENDING = re.compile(r"[-_. ](masklabel|mask)$")  # "_mask" in "a_mask"
_MASK_FOLDER = re.compile(r"(.*[-_ ])?(masks?|masklabels?|mattes?)([-_ ].*)?")  # "masks" or "train_masks"
# "reg", "regularization_images" or "class_images"
_CLASS_FOLDER = re.compile(r"(reg|regulari[sz]ation)([-_ ]?(images?|imgs?|data|dir))?|class[-_ ](images?|data|dir)")
_NUMBERED_FOLDER = re.compile(r"\d+_.+")  # "10_sks dog"
# "test", "val_set" or "val2017"
_HELD_OUT_FOLDER = re.compile(r"(test(ing)?|val(id(ation)?)?|eval(uation)?)[-_ ]?(set|data|images?|\d{4})?")
_WORD_BREAK = re.compile(r"[\W_]")  # "_" and "." in "captions_val.csv"
_VALIDATION_SPLITS = {"validation", "valid", "val"}
_MASKS_TO_INSPECT = 3


@dataclass(frozen=True)
class _FolderRule:
    """Patterns that mark a file by the folders in its path."""

    anywhere: re.Pattern[str]
    in_kohya_project: re.Pattern[str]
    """For names that are too common to count elsewhere."""


_CLASS_IMAGES = _FolderRule(
    anywhere=re.compile(rf"/({_CLASS_FOLDER.pattern})/"),  # "/reg/"
    in_kohya_project=re.compile(r"/(regs?|class)([-_ ][^/]*)?/\d+_"),  # "/reg_dog/1_dog/"
)
_SAMPLES = _FolderRule(
    anywhere=re.compile(r"/(outputs?|models?|workspace)/(.+/)?samples?/"),  # "/model/sample/"
    in_kohya_project=re.compile(r"/(samples?|logs?)/(?!\d+_)"),  # "/log/"
)


@dataclass
class Roles:
    """The files of a folder or a zip, by what they are used for."""

    photos: list[str] = field(default_factory=list)
    class_images: list[str] = field(default_factory=list)
    masks: dict[str, str] = field(default_factory=dict)
    """The mask of each photo that has one."""
    texts: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    other_stems: dict[str, list[str]] = field(default_factory=dict)
    """For each photo, further names that its caption file may have."""


def sort_files(
    tree: Tree,
    job: Job,
    findings: Findings,
    find_sources: Callable[[Roles], list[str]] | None = None,
    holds_photos: bool = True,
) -> Roles:
    """Return each file's role, and add the files that are skipped to `findings`.

    `holds_photos` is false for a folder of class images or sources. Such a folder need not have the job's split, and
    may hold pictures that nbtrain made.
    """
    roles = Roles()
    names = in_order(tree)
    other_splits = _other_splits(names, job.split, is_required=holds_photos)
    stem_counts = Counter(stem(name) for name in names)
    for name in names:
        suffix = extension(name)
        split_words = _folders(name)
        if suffix in TABLE_SUFFIXES and stem_counts[stem(name)] == 1:  # a table such as val.csv, and not a sidecar
            split_words += _WORD_BREAK.split(posixpath.basename(fold(name)))
        if not other_splits.isdisjoint(split_words):
            findings.skip("other_split", name, f"not in the {job.split} split")
        elif holds_photos and _is_made_by_nbtrain(tree, name):
            findings.skip("made_by_nbtrain", name, "a crop, sheet, preview or sample that nbtrain made")
        elif suffix in TEXT_SUFFIXES:
            roles.texts.append(name)
        elif is_picture(tree, name):
            roles.photos.append(name)
        elif suffix in SKIP_REASONS:
            findings.skip("unsupported_file", name, SKIP_REASONS[suffix])
        else:
            findings.skip("not_a_picture", name, "not a picture")

    # So far every picture is a photo. Each of these steps takes some out.
    if find_sources:
        roles.sources = _take_from_photos(roles, find_sources(roles))
    is_kohya_project = job.kohya_folders is not False and any(map(kohya_folder, _all_folders(roles.photos)))
    _take_other_trainers_files(roles, is_kohya_project, findings)
    class_images = _matching(roles.photos, _CLASS_IMAGES, roles, is_kohya_project)
    roles.class_images = _take_from_photos(roles, class_images)
    _take_masks(roles, tree, findings)
    return roles


def no_such_split(place: str, split: str, splits: list[str]) -> UserError:
    """Return the error for a `split` that is not among those that the photos have."""
    fix = "It has no splits, so leave split out."
    if splits:
        fix = f"Set split to one of {splits[:20]}."
    message = f"{place} has no split called {split}.{did_you_mean(split, splits)} {fix}"
    return UserError.about("split", message, "unknown_name")


def is_held_out_split(folder: str) -> bool:
    """Return whether a folder has the name of a split that is not for training, such as test or val_set."""
    return _HELD_OUT_FOLDER.fullmatch(fold(folder)) is not None


def in_order(tree: Tree) -> list[str]:
    """Return the tree's files in an order that is the same on every system."""
    return sorted(tree.names, key=lambda name: (fold(name), name))


def is_picture(tree: Tree, name: str) -> bool:
    """Return whether a file is a picture, by its extension or else by its first bytes."""
    suffix = extension(name)
    if suffix in decode.SUFFIXES:
        return True
    if suffix in SKIP_REASONS:
        return False
    try:
        return decode.is_picture(tree.read(name, 16))
    except OSError:
        return False


def masked_stem(name: str) -> str:
    """Return the stem of the photo that a mask belongs to: "a" for a_mask.png, and also for a.jpg_mask.png."""
    return stem(MASK_ENDING.sub("", stem(name)) + ".png")


def has_meaning(folder: str) -> bool:
    """Return whether a folder's name changes how its pictures are read, so that it must not be renamed."""
    folded = fold(folder)
    if any(pattern.fullmatch(folded) for pattern in (_NUMBERED_FOLDER, _CLASS_FOLDER, _MASK_FOLDER)):
        return True
    return folded in SPLITS or pair_names.names_a_side(folder)


def _folders(name: str) -> list[str]:
    return fold(name).split("/")[:-1]


def _all_folders(names: list[str]) -> set[str]:
    return {folder for name in names for folder in _folders(name)}


def _is_made_by_nbtrain(tree: Tree, name: str) -> bool:
    head_bytes = own_files.HEAD_BYTES.get(extension(name))
    if not head_bytes:
        return False
    try:
        return own_files.is_own_picture(name, tree.read(name, head_bytes))
    except OSError:
        return False


def _other_splits(names: list[str], split: str, is_required: bool) -> set[str]:
    """Return the names of the folders that hold other splits. Raises `UserError` if `split` is missing."""
    folders = _all_folders(names)
    folded_split = fold(split)
    wanted = {folded_split}
    if folded_split in _VALIDATION_SPLITS:
        wanted = _VALIDATION_SPLITS
    if folders & wanted:
        splits = SPLITS | set(filter(is_held_out_split, folders))
        if not wanted <= SPLITS:  # the user has names of their own for the splits
            splits |= _sibling_folders(folded_split, names)
        return splits - wanted

    usual_splits = folders & SPLITS
    if folded_split != "train" and (is_required or usual_splits):
        top_folders = {path[0] for path in map(_folders, names) if path}
        raise no_such_split("The photos' folder", split, sorted(usual_splits or top_folders))
    return set()


def _sibling_folders(wanted: str, names: list[str]) -> set[str]:
    """Return the names of the folders that share a parent with the `wanted` one, and do not also lie on its paths."""
    paths = {tuple(_folders(name)) for name in names}
    wanted_paths = [path for path in paths if wanted in path]
    parents = {path[: path.index(wanted)] for path in wanted_paths}
    siblings = set()
    for parent in parents:
        depth = len(parent)
        for path in paths:
            if len(path) > depth and path[:depth] == parent:
                siblings.add(path[depth])
    return siblings.difference(*wanted_paths)


def _matching(names: list[str], rule: _FolderRule, roles: Roles, is_kohya_project: bool) -> list[str]:
    """Return the files whose folders match the rule. The folders that all photos lie in do not count."""
    shared_depth = 0
    for level in zip(*map(_folders, roles.photos), strict=False):
        if len(set(level)) > 1:
            break
        shared_depth += 1
    found = []
    for name in names:
        path = "/".join(["", *_folders(name)[shared_depth:], ""])
        if rule.anywhere.search(path) or (is_kohya_project and rule.in_kohya_project.search(path)):
            found.append(name)
    return found


def _take_from_photos(roles: Roles, names: list[str]) -> list[str]:
    """Remove these files from the photos, and return them. If no photo would be left, they all stay photos."""
    if len(names) == len(roles.photos):
        return []
    taken = set(names)
    roles.photos = [name for name in roles.photos if name not in taken]
    return names


def _take_other_trainers_files(roles: Roles, is_kohya_project: bool, findings: Findings) -> None:
    sample_texts = set(_matching(roles.texts, _SAMPLES, roles, is_kohya_project))
    samples = _take_from_photos(roles, _matching(roles.photos, _SAMPLES, roles, is_kohya_project))
    if samples:
        for name in [*samples, *sorted(sample_texts)]:
            findings.skip("other_trainers_file", name, "another trainer's samples or logs; move it to train on it")
        roles.texts = [name for name in roles.texts if name not in sample_texts]

    inpainting_inputs = [name for name in roles.photos if stem(name).endswith("-condlabel")]
    for name in _take_from_photos(roles, inpainting_inputs):
        findings.skip("other_trainers_file", name, "OneTrainer's picture to inpaint from")


def _take_masks(roles: Roles, tree: Tree, findings: Findings) -> None:
    """Take the masks out of the photos, and give each to its photo."""
    masks = _take_from_photos(roles, _find_masks(roles.photos, tree))
    if not masks:
        return
    photos = StemIndex({name: stem(name) for name in roles.photos})
    for mask in masks:
        photo = photos.find(masked_stem(mask))
        if not photo:
            findings.skip("mask_unused", mask, "a mask that fits no one photo by its name")
        elif photo in roles.masks:
            findings.skip("mask_unused", mask, "a second mask")
        else:
            roles.masks[photo] = mask


def _find_masks(pictures: list[str], tree: Tree) -> list[str]:
    """Return the pictures that are masks. People also photograph masks, so only OneTrainer's name is trusted."""
    candidates = defaultdict(list)  # by folder and by ending
    for name in pictures:
        ending = MASK_ENDING.search(stem(name))
        if ending:
            candidates[posixpath.dirname(name), ending[1]].append(name)
        elif any(_MASK_FOLDER.fullmatch(folder) for folder in _folders(name)):
            candidates[posixpath.dirname(name), ""].append(name)

    name_counts = Counter(posixpath.basename(masked_stem(name)) for name in pictures)
    masks = []
    for (_, word), names in candidates.items():
        if word == "masklabel":
            masks += names
            continue
        with_a_photo = {name for name in names if name_counts[posixpath.basename(masked_stem(name))] > 1}
        inspected = sorted(with_a_photo)[:_MASKS_TO_INSPECT]
        if inspected and all(_looks_like_a_mask(tree, name) for name in inspected):
            masks += [name for name in names if name in with_a_photo or _looks_like_a_mask(tree, name)]
    return masks


def _looks_like_a_mask(tree: Tree, name: str) -> bool:
    """Return whether a picture consists mostly of two flat colours."""
    try:
        decoded = decode.decode(tree.read(name), 64)
    except (OSError, decode.PhotoError):
        return False
    histogram = np.bincount(np.asarray(decoded.image.convert("L")).ravel() // 8)
    two_commonest = np.sort(histogram)[-2:]
    return bool(two_commonest.sum() > 0.75 * histogram.sum())
