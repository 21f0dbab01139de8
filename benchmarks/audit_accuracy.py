"""Measure how many added faults the audit finds in real photos, and how many untouched photos it flags.

PHOTOS has a folder for each subject, as the DreamBooth data set does. The audit's limits were chosen on every other
subject, starting with the first. The report is on the others, unless you pass --tuning.
"""

from __future__ import annotations

import argparse
import random
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import nbtrain
from nbtrain.core.findings import Finding

SIDE = 1024


def out_of_focus(image: Image.Image, rng: random.Random) -> Image.Image:
    """Blur by 2 to 5 of the 512 pixels that training sees."""
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(4, 10)))


def shaken(image: Image.Image, rng: random.Random) -> Image.Image:
    """Smear along a line of 10 to 20 of 512 pixels."""
    length = rng.randint(20, 40)
    angle = rng.uniform(0, np.pi)
    padded = np.pad(np.asarray(image, np.float32), ((length, length), (length, length), (0, 0)), "edge")
    total = np.zeros((image.height, image.width, 3), np.float32)
    for distance in np.arange(length) - length / 2:
        top = length + round(distance * np.sin(angle))
        left = length + round(distance * np.cos(angle))
        total += padded[top : top + image.height, left : left + image.width]
    return Image.fromarray((total / length).round().astype(np.uint8))


def dark(image: Image.Image, rng: random.Random) -> Image.Image:
    """Keep 15 to 35% of the brightness."""
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.15, 0.35))


def bright(image: Image.Image, rng: random.Random) -> Image.Image:
    """Raise the brightness until the middle half's mean would be 1.1 to 1.5 times white."""
    middle = ImageOps.crop(image, image.width // 4).convert("L")
    return ImageEnhance.Brightness(image).enhance(rng.uniform(1.1, 1.5) * 255 / np.asarray(middle).mean())


def far_away(image: Image.Image, rng: random.Random) -> Image.Image:
    """Shrink to a fifth or a quarter, and surround it with its own borders, softened."""
    small = ImageOps.scale(image, rng.uniform(0.2, 0.25))
    left = rng.randint(100, image.width - small.width - 100)
    top = rng.randint(100, image.height - small.height - 100)
    margins = ((top, image.height - small.height - top), (left, image.width - small.width - left), (0, 0))
    whole = Image.fromarray(np.pad(np.asarray(small), margins, "edge")).filter(ImageFilter.GaussianBlur(20))
    whole.paste(small, (left, top))
    return whole


def smaller_copy(image: Image.Image, rng: random.Random) -> Image.Image:
    """Shrink it, and change its brightness a little."""
    return ImageEnhance.Brightness(ImageOps.scale(image, rng.uniform(0.55, 0.8))).enhance(rng.uniform(0.85, 1.1))


def next_in_a_burst(image: Image.Image, rng: random.Random) -> Image.Image:
    """Turn it by up to 2 degrees, and cut 2 to 6% off each side."""
    turned = image.rotate(rng.uniform(-2, 2), Image.Resampling.BICUBIC)
    left, top, right, bottom = (round(rng.uniform(0.02, 0.06) * min(image.size)) for _ in range(4))
    return ImageOps.crop(turned, (left, top, right, bottom))


@dataclass(frozen=True)
class Fault:
    """A way to spoil a photo, and the finding that should follow."""

    code: str
    spoil: Callable[[Image.Image, random.Random], Image.Image] = lambda image, rng: image
    quality: tuple[int, int] = (92, 95)
    keeps_original: bool = False


FAULTS = {
    "out of focus": Fault("blurry", out_of_focus),
    "shaken": Fault("blurry", shaken),
    "dark": Fault("too_dark", dark),
    "bright": Fault("too_bright", bright),
    "JPEG quality 5 to 15": Fault("compressed", quality=(5, 15)),
    "far away": Fault("small_subject", far_away),
    "smaller copy": Fault("near_duplicate", smaller_copy, keeps_original=True),
    "burst": Fault("near_duplicate", next_in_a_burst, keeps_original=True),
}


@dataclass(frozen=True)
class Case:
    """A folder of photos with one added fault. The finding may name any of `files`."""

    kind: str
    code: str
    folder: Path
    files: tuple[str, ...]


def cases(subject: Path, others: list[Path], output: Path) -> Iterator[Case]:
    """Write the subject's folder with each fault added, twice, and yield them."""
    photos = sorted(subject.glob("*.jpg"))
    for number in range(2):
        for kind, fault in FAULTS.items():
            rng = random.Random(f"{subject.name} {kind} {number}")
            photo = rng.choice(photos)
            folder = output / subject.name / f"{kind} {number}"
            if not folder.exists():
                link_all([one for one in photos if fault.keeps_original or one != photo], folder)
                image = ImageOps.contain(ImageOps.exif_transpose(Image.open(photo)).convert("RGB"), (SIDE, SIDE))
                fault.spoil(image, rng).save(folder / "added.jpg", quality=rng.randint(*fault.quality))
            yield Case(kind, fault.code, folder, ("added.jpg", photo.name))

        rng = random.Random(f"{subject.name} stranger {number}")
        folder = output / subject.name / f"stranger {number}"
        if not folder.exists():
            link_all(photos, folder)
            shutil.copyfile(rng.choice(sorted(rng.choice(others).glob("*.jpg"))), folder / "added.jpg")
        yield Case("another subject", "odd_one_out", folder, ("added.jpg",))


def link_all(photos: list[Path], folder: Path) -> None:
    """Put the photos into a new folder, without copying their bytes."""
    folder.mkdir(parents=True)
    for photo in photos:
        (folder / photo.name).hardlink_to(photo)


def findings_in(folder: Path) -> list[Finding]:
    """Audit a folder as the photos of one subject."""
    job = nbtrain.Job(model="sd15", images=folder, prompt="a photo of sks thing", output=folder / "no run")
    return nbtrain.audit(job, lambda event: None).findings


def main() -> None:
    """Print the share of each fault that is found, and every finding about the untouched photos."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/audit"), help="on the same disk as the photos")
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    subjects = sorted(folder for folder in options.photos.iterdir() if folder.is_dir())
    subjects = subjects[0::2] if options.tuning else subjects[1::2]

    all_cases = []
    for subject in subjects:
        all_cases += cases(subject, [other for other in subjects if other != subject], options.output)
        findings_in(options.output / subject.name)  # one worker measures them all

    found: Counter[str] = Counter()
    for case in all_cases:
        found[case.kind] += any(one.code == case.code and one.file in case.files for one in findings_in(case.folder))
    for kind, total in Counter(case.kind for case in all_cases).items():
        print(f"{kind}: {found[kind]} of {total}")
    print(f"Found {found.total()} of {len(all_cases)}.")

    flagged = set()
    for subject in subjects:
        for finding in findings_in(subject):
            print(f"{subject.name}/{finding.file}: {finding.code}")
            if finding.file:
                flagged.add((subject, finding.file))
    print(f"Flagged {len(flagged)} of {sum(len(list(one.glob('*.jpg'))) for one in subjects)} untouched photos.")


if __name__ == "__main__":
    main()
