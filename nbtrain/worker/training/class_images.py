"""Class images for prior preservation: the user's own first, then the cache's, topped up to exactly N."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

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
from nbtrain.worker.inference.generator import FLAGGED, ImageGenerator
from nbtrain.worker.seeds import seed_for

ATTEMPTS = 12


def gather_class_images(context: Context, own: dict[str, list[Photo]], texts: TextCache) -> dict[str, list[Photo]]:
    job, side = context.job, context.setup.resolution
    gathered, generated = {}, 0
    for prompt, own_photos in own.items():
        folder = prior_folder(context.family.base, job, prompt, side)
        shortfall = job.num_class_images - len(own_photos) if job.generate_class_images else 0
        files = [prior_file(folder, index) for index in range(shortfall)]
        missing = set(
            context.processes.gather([index for index, file in enumerate(files) if not _is_valid(file, side)])
        )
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
    text, negative = texts.read(prompt), generator.negative(texts.read)
    sampler = replace(context.sampler, guided_share=context.job.class_guided_share)

    def generate(indices: range, attempt: int) -> list[Image.Image | str]:
        seeds = [seed_for("class image", index, attempt) for index in indices]
        results = generator.generate(denoiser, text, negative, seeds, sampler)
        return [one.fault or ("blank" if decode.is_blank(one.image) else one.image) for one in results]

    # A whole group is drawn even for one missing image: a picture's last bits depend on its batch.
    for group in context.work_through(Stage.CLASS_IMAGES, groups, units=len(missing)):
        indices = range(group * size, (group + 1) * size)
        for index, result in zip(indices, generate(indices, 0), strict=True):
            if index not in missing:
                continue
            for attempt in range(1, ATTEMPTS):
                if isinstance(result, str):
                    [result] = generate(range(index, index + 1), attempt)
            if isinstance(result, str):
                fix = (
                    "Reword class_prompt, or set safety_checker = false"
                    if result == FLAGGED
                    else 'Check prediction_type, or try precision = "fp32"'
                )
                raise UserError(f'{ATTEMPTS} class images in a row for "{prompt}" were {result}. {fix}.')
            save_png(result, prior_file(folder, index))


def _is_valid(file: Path, side: int) -> bool:
    try:
        decoded = decode.decode(file.read_bytes(), side)
    except (OSError, decode.PhotoError):
        return False
    return decoded.size == (side, side) and not decode.is_blank(decoded.image)
