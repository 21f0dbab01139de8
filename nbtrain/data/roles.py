"""What each file of a folder is: a photo, a mask, a class image, a text, or nothing to train on."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from nbtrain.core.text import fold
from nbtrain.data import decode
from nbtrain.data.photos import Findings
from nbtrain.data.trees import TEXT_SUFFIXES, Tree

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
_SAMPLES = re.compile(r"(^|/)((models?|outputs?|workspace)/(.+/)?samples?|logs?)/")
_TRIED = 3


@dataclass
class Roles:
    photos: list[str] = field(default_factory=list)
    class_images: list[str] = field(default_factory=list)
    masks: dict[str, str] = field(default_factory=dict)
    """By photo."""
    texts: list[str] = field(default_factory=list)


def sort_files(tree: Tree, split: str, findings: Findings) -> Roles:
    roles, names = Roles(), in_order(tree)
    homes = {home for name in names for home, folder in _folders(name) if folder == split}
    for name in names:
        suffix = posixpath.splitext(name)[1].lower()
        if any(home in homes and folder in SPLITS - {split} for home, folder in _folders(name)):
            findings.skipped.append((name, f"not in the {split} split"))
        elif suffix in TEXT_SUFFIXES:
            roles.texts.append(name)
        elif is_picture(tree, name):
            roles.photos.append(name)
        else:
            findings.skipped.append((name, SKIP_REASONS.get(suffix, "not a picture")))
    _take_samples(roles, findings)
    roles.class_images = _taken(roles, [name for name in roles.photos if _in_folder(name, _CLASS_FOLDER)])
    _take_masks(roles, tree, findings)
    return roles


def in_order(tree: Tree) -> list[str]:
    """The same on every system."""
    return sorted(tree.names, key=lambda name: (fold(name), name))


def is_picture(tree: Tree, name: str) -> bool:
    suffix = posixpath.splitext(name)[1].lower()
    try:
        return suffix in decode.SUFFIXES or (suffix not in SKIP_REASONS and decode.is_picture(tree.read(name, 16)))
    except OSError:
        return False


def stem(name: str) -> str:
    """Folded, and the same for a.png and a.jpg.png."""
    bare = posixpath.splitext(fold(name))[0]
    inner, suffix = posixpath.splitext(bare)
    return inner if suffix in decode.SUFFIXES else bare


class Namesakes:
    """Finds a file by its stem: of several with that name, the one whose folders are most like the asker's."""

    def __init__(self, stems: dict[str, str]) -> None:
        """`stems` is by file."""
        self.by_path: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for file, path in stems.items():
            parts = tuple(path.split("/"))
            for start in range(len(parts)):
                self.by_path[parts[start:]].append(file)
            self.by_path["", *parts].append(file)

    def find(self, path: str) -> str | None:
        parts = tuple(path.split("/"))
        found = next(filter(None, map(self.by_path.get, [("", *parts), *(parts[at:] for at in range(len(parts)))])), [])
        return found[0] if len(found) == 1 else None


def _folders(name: str) -> list[tuple[str, str]]:
    """Each folder that the file is in, as the place that holds it and its own name."""
    parts = fold(name).split("/")[:-1]
    return [("/".join(parts[:depth]), part) for depth, part in enumerate(parts)]


def _in_folder(name: str, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(folder) for _, folder in _folders(name))


def _taken(roles: Roles, names: list[str]) -> list[str]:
    """Out of the photos, unless that would leave none: then they are what was meant."""
    if len(names) == len(roles.photos):
        return []
    gone = set(names)
    roles.photos = [name for name in roles.photos if name not in gone]
    return names


def _take_samples(roles: Roles, findings: Findings) -> None:
    if samples := _taken(roles, [name for name in roles.photos if _SAMPLES.search(fold(name))]):
        texts = [name for name in roles.texts if _SAMPLES.search(fold(name))]
        findings.skipped += [(name, "another trainer's samples or logs") for name in samples + texts]
        roles.texts = [name for name in roles.texts if not _SAMPLES.search(fold(name))]
    conditions = _taken(roles, [name for name in roles.photos if stem(name).endswith("-condlabel")])
    findings.skipped += [(name, "OneTrainer's picture to inpaint from") for name in conditions]


def _take_masks(roles: Roles, tree: Tree, findings: Findings) -> None:
    kinds = defaultdict(list)
    for name in roles.photos:
        ending = MASK_ENDING.search(stem(name))
        if ending or _in_folder(name, _MASK_FOLDER):
            kinds[ending[1] if ending else "folder"].append(name)
    # People also photograph masks, so only OneTrainer's name is taken on trust.
    masks = [
        name for kind, names in kinds.items() if kind == "masklabel" or _look_like_masks(tree, names) for name in names
    ]
    masks = _taken(roles, masks)
    photos = Namesakes({name: stem(name) for name in roles.photos})
    for mask in masks:
        photo = photos.find(stem(MASK_ENDING.sub("", stem(mask)) + ".png"))
        if not photo or roles.masks.setdefault(photo, mask) != mask:
            findings.skipped.append((mask, "a second mask" if photo else "a mask with no photo of that name"))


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
