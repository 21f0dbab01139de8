"""Text conditioning and latents, computed once and kept on disk under the hash of what made them.

Each entry is computed alone and used as stored, so a warm cache gives the very same run as a cold one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder, digest, publishing
from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.models.header import read_header
from nbtrain.worker.context import Context
from nbtrain.worker.families.family import Tensors
from nbtrain.worker.families.loading import DTYPES, set_tile
from nbtrain.worker.tensorfiles import TensorFiles, write_tensors

_KEPT_IN_RAM = 256
_LARGE_TEXTS_KEPT_IN_RAM = 16  # up to 7.5 MiB each
_VERSION = 1  # raise it when decoding, cropping or encoding changes


class _Store:
    def __init__(self, context: Context, kind: str, *settings: object, kept: int = _KEPT_IN_RAM) -> None:
        self.context = context
        self.folder = (
            cache_folder() / kind / digest(_VERSION, context.family.base.identity, context.setup.device, *settings)
        )
        self.read = functools.lru_cache(kept)(lambda key: dict(TensorFiles([self.file(key)])))

    def file(self, key: str) -> Path:
        # Subfolders, since some file systems crawl with thousands of files in one.
        return self.folder / key[:2] / f"{key}.safetensors"

    def missing(self, keys: Iterable[str]) -> list[str]:
        """What any process lacks. All must agree, as they share out the work."""
        return list(dict.fromkeys(self.context.processes.gather([key for key in keys if not self._holds(key)])))

    def write(self, key: str, tensors: Tensors) -> None:
        with publishing(self.file(key), durable=False) as aside:
            write_tensors(tensors, aside)

    def _holds(self, key: str) -> bool:
        try:
            return bool(read_header(self.file(key)).shapes)
        except (OSError, UserError):
            return False


class TextCache:
    def __init__(self, context: Context) -> None:
        base = context.family.base
        self.is_large = bool(base.spec.large_parts) and base.is_full_size
        kept = _LARGE_TEXTS_KEPT_IN_RAM if self.is_large else _KEPT_IN_RAM
        self.context, self.store = context, _Store(context, "text", context.setup.text_precision, kept=kept)

    def __getitem__(self, caption: str) -> Tensors:
        return self.store.read(digest(caption))

    @torch.no_grad()
    def fill(self, captions: Iterable[str]) -> None:
        context, family = self.context, self.context.family
        wanted = {digest(caption): caption for caption in captions}
        if not (missing := self.store.missing(wanted)):
            return
        context.emit(events.Progress("encoding text", 0, len(missing)))
        encoders = {
            part: context.load(part, DTYPES[context.setup.text_precision]) for part in family.base.spec.text_encoders
        }
        for key in context.work_through("encoding text", missing):
            tokens = {part: ids.to(context.device) for part, ids in family.tokenize([wanted[key]]).items()}
            text = family.encode_text(encoders, tokens)
            if not all(value.isfinite().all() for value in text.values()):
                raise UserError(
                    "The text encoder gave values that are not finite. The model may be damaged; else try precision ="
                    ' "fp32".'
                )
            self.store.write(key, {name: value.bfloat16() for name, value in text.items()} if self.is_large else text)


class LatentCache:
    """Holds each photo's latent distribution, from which every step draws afresh."""

    def __init__(self, context: Context) -> None:
        setup = context.setup
        self.context, self.store = (
            context,
            _Store(context, "latents", setup.vae_precision, setup.encode_tile, setup.resolution),
        )

    def __getitem__(self, view: tuple[Photo, bool]) -> Tensors:
        return self.store.read(_key(*view))

    @torch.no_grad()
    def fill(self, views: Iterable[tuple[Photo, bool]]) -> None:
        context = self.context
        wanted = {_key(photo, flipped): (photo, flipped) for photo, flipped in views}
        if not (missing := self.store.missing(wanted)):
            return
        context.emit(events.Progress("encoding photos", 0, len(missing)))
        reader = PhotoReader(context.job, context.setup.resolution)
        vae = set_tile(context.load("vae", DTYPES[context.setup.vae_precision]), context.setup.encode_tile)
        vae.decoder = None
        for key in context.work_through("encoding photos", missing):
            photo, flipped = wanted[key]
            image = reader.crop(photo)
            self.store.write(key, self._encode(vae, to_pixels(ImageOps.mirror(image) if flipped else image), photo))

    def _encode(self, vae: Any, pixels: Tensor, photo: Photo) -> Tensors:
        mean, deviation = self.context.family.encode_images(vae, pixels.to(self.context.device))
        if (mean + deviation).isfinite().all():
            return {"mean": mean, "deviation": deviation}
        if vae.dtype == torch.float32:
            raise UserError(
                f"The model's VAE gives values that are not finite, even in fp32. {photo.file} is fine; use another"
                " model."
            )
        self.context.emit(events.Notice("This model's VAE overflows in half precision, so it runs in fp32."))
        return self._encode(vae.float(), pixels, photo)


def _key(photo: Photo, flipped: bool) -> str:
    return digest(photo.digest, photo.bucket, flipped)


def to_pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous() / 127.5 - 1
