"""Store a run's data set, so that scoring and comparing never read the photos' folder again.

It is one zip in the run's manifest folder: a list of every photo, and the few crops that scores are measured against.
"""

from __future__ import annotations

import io
import json
import math
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from nbtrain.core.files import digest, publishing
from nbtrain.core.run_folder import MANIFEST
from nbtrain.data import pairing
from nbtrain.data.photos import Photo
from nbtrain.data.training_set import TrainingSet

FORMAT = 1
_INDEX = "data-set.json"
_MOST_PICTURES = 64
_SUBJECT_SIDE = 256  # DINOv2 looks at 224 pixels


@dataclass(frozen=True)
class Pair:
    """A source picture, the picture that it should become, and the instruction."""

    source: Image.Image
    truth: Image.Image
    caption: str
    references: tuple[Image.Image, ...] = ()
    """Its further sources."""


@dataclass(frozen=True)
class References:
    """The photos that a run's samples are scored against."""

    subject: list[Image.Image]
    """Photos of the first concept."""
    pairs: list[Pair]
    are_held_out: bool
    """False if the pairs were trained on."""
    subject_files: list[str] = field(default_factory=list)
    """The names of the photos in `subject`."""


def name_of(data: TrainingSet) -> str:
    """Return the zip's name, which is the same for the same data set."""
    return f"data-set-{digest(_index(data))[:12]}.zip"


def store(data: TrainingSet, run: Path) -> None:
    """Write the data set into the run's folder, unless it is there and whole."""
    name = name_of(data)
    if load(name, [run]):
        return
    references = references_of(data)
    pictures = {f"subject/{number}.png": image for number, image in enumerate(references.subject)}
    for number, pair in enumerate(references.pairs):
        pictures[f"source/{number}.png"] = pair.source
        pictures[f"truth/{number}.png"] = pair.truth
        for place, reference in enumerate(pair.references):
            pictures[f"reference-{place}/{number}.png"] = reference
    index = _index(data) | {
        "subject_pictures": len(references.subject),
        "pair_captions": [pair.caption for pair in references.pairs],
        "pairs_are_held_out": references.are_held_out,
        "references": len(data.job.further_sources),
    }
    with publishing(run / MANIFEST / name) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_INDEX), json.dumps(index), zipfile.ZIP_DEFLATED)
        for member, image in pictures.items():
            with archive.open(zipfile.ZipInfo(member), "w") as stream:
                image.save(stream, "PNG")


def load(name: str, folders: Iterable[Path]) -> References | None:
    """Return the pictures in the first whole copy of that zip, or None if none of these run folders has one."""
    for folder in folders:
        with suppress(OSError, ValueError, KeyError, zipfile.BadZipFile):
            return _read(folder / MANIFEST / name)
    return None


def references_of(data: TrainingSet) -> References:
    """Decode the photos that scores are measured against."""
    reader = data.reader
    if data.job.objective.has_right_answers:
        shown = pairing.shown_pairs(data.job, data.photos)[:_MOST_PICTURES]
        pairs = []
        for photo in shown:
            source, *references = reader.all_sources(photo)
            pairs.append(Pair(source, reader.crop(photo), photo.caption, tuple(references)))
        return References([], pairs, bool(pairing.held_out(data.job, data.photos)))
    photos = [item.photo for item in data.items if item.photo and item.scanned.concept_number == 1]
    photos = photos[:: _stride(len(photos))]
    # Samples show a whole scene, so the photos are not cropped to their subject either.
    subject = [_shrunk(reader.crop(replace(photo, box=None))) for photo in photos]
    return References(subject, pairs=[], are_held_out=False, subject_files=[photo.file for photo in photos])


def _stride(photos: int) -> int:
    """Return n, where every n-th of that many photos is stored."""
    return max(1, math.ceil(photos / _MOST_PICTURES))


def _read(file: Path) -> References:
    with zipfile.ZipFile(file) as archive:

        def picture(folder: str, number: int) -> Image.Image:
            return Image.open(io.BytesIO(archive.read(f"{folder}/{number}.png"))).convert("RGB")

        index = json.loads(archive.read(_INDEX))
        subject = [picture("subject", number) for number in range(index["subject_pictures"])]
        pairs = []
        for number, caption in enumerate(index["pair_captions"]):
            references = tuple(picture(f"reference-{place}", number) for place in range(index.get("references", 0)))
            pairs.append(Pair(picture("source", number), picture("truth", number), caption, references))
    files = [photo["file"] for photo in index["photos"] if photo["concept"] == 1]
    return References(subject, pairs, index["pairs_are_held_out"], files[:: _stride(len(files))][: len(subject)])


def _index(data: TrainingSet) -> dict[str, Any]:
    held_out = set(pairing.held_out(data.job, data.photos))
    photos = [
        _describe_photo(item.photo) | {"concept": item.scanned.concept_number, "held_out": item.photo in held_out}
        for item in data.items
        if item.photo
    ]
    class_images = [_describe_photo(photo) for group in data.class_images.values() for photo in group]
    return {"format": FORMAT, "photos": photos, "class_images": class_images}


def _describe_photo(photo: Photo) -> dict[str, Any]:
    mask = None
    if photo.has_auto_mask:
        mask = "auto"
    elif photo.mask:
        mask = photo.mask.digest
    return {
        "file": photo.file,
        "hash": photo.digest,
        "captions": photo.marked_captions or photo.captions,
        "trigger": photo.trigger,
        "repeats": photo.repeats,
        "class_prompt": photo.class_prompt,
        "size": photo.bucket,
        "mask": mask,
        "source": " ".join(source.digest for source in photo.source_pictures) or None,
        "degradation": photo.degradation and repr(photo.degradation),
    }


def _shrunk(image: Image.Image) -> Image.Image:
    scale = _SUBJECT_SIDE / min(image.size)
    if scale >= 1:
        return image
    return image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.LANCZOS)
