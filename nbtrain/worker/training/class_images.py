"""Gather the class images for prior preservation: the user's own, then cached ones, then newly generated ones."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.core.pictures import save_png
from nbtrain.data.images import decode
from nbtrain.data.photos import Photo
from nbtrain.data.priors import prior_file, prior_folder
from nbtrain.data.sources import content_digest
from nbtrain.events import Stage
from nbtrain.worker.cache import TextCache
from nbtrain.worker.context import Context
from nbtrain.worker.inference.generator import FLAGGED, Generated, ImageGenerator
from nbtrain.worker.seeds import seed_for

ATTEMPTS = 12


def gather_class_images(context: Context, own: dict[str, list[Photo]], texts: TextCache) -> dict[str, list[Photo]]:
    """Return each class prompt's images. `own` has the user's, and any shortfall is generated into the cache."""
    job = context.job
    side = context.setup.resolution
    gathered = {}
    generated = 0
    for prompt, own_photos in own.items():
        folder = prior_folder(context.family.base, job, prompt, side)
        shortfall = 0
        if job.generate_class_images:
            shortfall = job.num_class_images - len(own_photos)
        files = [prior_file(folder, index) for index in range(shortfall)]
        invalid = [index for index, file in enumerate(files) if not _is_valid(file, side)]
        missing = set(context.processes.gather(invalid))
        if missing:
            _generate(context, texts, prompt, folder, missing)
            context.release_memory()
        generated += len(missing)
        gathered[prompt] = own_photos + [
            Photo(str(folder), file.name, prompt, content_digest(file.read_bytes()), (side, side), (side, side))
            for file in files
        ]
    if any(gathered.values()):
        paths = [str(Path(photo.source, photo.file)) for photos in gathered.values() for photo in photos]
        context.emit(events.ClassImages(generated, len(paths) - generated, paths))
    return gathered


def _generate(context: Context, texts: TextCache, prompt: str, folder: Path, missing: set[int]) -> None:
    size = context.setup.sample_batch
    groups = sorted({index // size for index in missing})
    context.emit(events.Progress(Stage.CLASS_IMAGES, 0, len(missing)))
    denoiser: Any = context.load(context.family.base.spec.denoiser)
    context.apply_patches(denoiser)
    generator = ImageGenerator(context, context.setup.decode_tile)
    text = texts.read(prompt)
    negative = generator.negative(texts.read)
    sampler = replace(context.sampler, guided_share=context.job.class_guided_share)

    def generate(indices: range, attempt: int) -> list[Generated]:
        seeds = [seed_for("class image", index, attempt) for index in indices]
        return generator.generate(denoiser, text, negative, seeds, sampler)

    # A whole group is generated even for one missing image, because an image's last bits depend on its batch.
    for group in context.share_with_progress(Stage.CLASS_IMAGES, groups, units=len(missing)):
        indices = range(group * size, (group + 1) * size)
        for index, result in zip(indices, generate(indices, 0), strict=True):
            if index not in missing:
                continue
            fault = _fault_of(result)
            for attempt in range(1, ATTEMPTS):
                if not fault:
                    break
                [result] = generate(range(index, index + 1), attempt)
                fault = _fault_of(result)
            if fault:
                fix = 'Check prediction_type, or try precision = "fp32"'
                if fault == FLAGGED:
                    fix = "Reword class_prompt, or set safety_checker = false"
                raise UserError(
                    f'{ATTEMPTS} class images in a row for "{prompt}" were {fault}. {fix}.', code="faulty_class_images"
                )
            save_png(result.image, prior_file(folder, index))


def _fault_of(result: Generated) -> str | None:
    """Return why a generated image cannot be a class image, or None if it can."""
    if result.fault:
        return result.fault
    if decode.is_blank(result.image):
        return "blank"
    return None


def _is_valid(file: Path, side: int) -> bool:
    try:
        decoded = decode.decode(file.read_bytes(), side)
    except (OSError, decode.PhotoError):
        return False
    return decoded.size == (side, side) and not decode.is_blank(decoded.image)
