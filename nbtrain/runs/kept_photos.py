"""A mirrored run keeps a copy of photos that lie on the machine's own disk, such as uploads."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from nbtrain.core import hosts
from nbtrain.core.files import cache_folder, publishing
from nbtrain.core.job import POLICIES, Job
from nbtrain.core.policy import PathKind
from nbtrain.data.trees import Folder


def keep_photos(job: Job, skipped: list[tuple[str, str]]) -> None:
    """Copy photos that would die with this machine into the mirrored folder."""
    output = Path(job.output)
    for path, copy in _photo_copies(job).items():
        if hosts.mount_of(path) or not path.exists() or path.is_relative_to(output):
            continue
        tree = Folder(path, frozenset([output, cache_folder()]))
        with publishing(copy) as aside:
            home = aside / path.name if path.is_dir() else aside
            for name in set(tree.names) - {file for file, _ in skipped}:
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(tree.root / name, home / name)


def with_kept_photos(job: Job) -> Job:
    """On a fresh machine, the job takes the photos that `keep_photos` saved."""
    moved = {
        str(path): str(copy / path.name)
        for path, copy in _photo_copies(job).items()
        if not os.path.exists(path) and os.path.exists(copy / path.name)
    }

    def relocated(_name: str, kind: PathKind, path: str) -> str:
        return moved.get(path, path) if kind.holds_pictures else path

    return Job(**POLICIES.with_paths(job.given(), relocated)) if moved else job


def _photo_copies(job: Job) -> dict[Path, Path]:
    places = dict.fromkeys(
        Path(place) for concept in job.all_concepts for place in (concept.images, concept.class_images) if place
    )
    return {
        path: Path(job.output, "kept-photos", str(index)) for index, path in enumerate(places) if path.is_absolute()
    }
