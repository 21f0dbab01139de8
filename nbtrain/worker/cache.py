"""Text conditioning and latents, computed once and kept on disk under the hash of what made them.

Each entry is computed alone and used as stored, so a warm cache gives the very same run as a cold one.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from nbtrain import events
from nbtrain.core.errors import UserError
from nbtrain.core.files import cache_folder, digest, publishing
from nbtrain.core.text import counted
from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.events import Stage
from nbtrain.models.header import read_header
from nbtrain.worker import meter
from nbtrain.worker.context import Context
from nbtrain.worker.devices import DTYPES
from nbtrain.worker.encoding import encoded, to_pixels
from nbtrain.worker.families.values import Tensors
from nbtrain.worker.tensorfiles import TensorFiles, write_tensors

_KEPT_IN_RAM = 256
_LARGE_TEXTS_KEPT_IN_RAM = 16  # up to 7.5 MiB each
_VERSION = 1  # raise it when decoding, cropping or encoding changes


class _Store:
    def __init__(self, context: Context, kind: str, *settings: object, kept: int = _KEPT_IN_RAM) -> None:
        self.context, self.damaged = context, 0
        self.folder = (
            cache_folder() / kind / digest(_VERSION, context.family.base.identity, context.setup.device, *settings)
        )
        self.read = functools.lru_cache(kept)(lambda key: dict(TensorFiles([self.file(key)])))

    def file(self, key: str) -> Path:
        # Subfolders, since some file systems crawl with thousands of files in one.
        return self.folder / key[:2] / f"{key}.safetensors"

    def missing(self, keys: Iterable[str]) -> list[str]:
        """What any process lacks. All must agree, as they share out the work."""
        lacking = [key for key in keys if not self._holds(key)]
        if self.damaged:
            self.context.emit(
                events.Notice(f"{counted(self.damaged, 'damaged file')} in the cache will be made again.")
            )
            self.damaged = 0
        return list(dict.fromkeys(self.context.processes.gather(lacking)))

    def write(self, key: str, tensors: Tensors) -> None:
        with meter.uncounted(), publishing(self.file(key), durable=False) as aside:
            tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            write_tensors(tensors, aside, {"checksum": _checksum(key, tensors)})

    def _holds(self, key: str) -> bool:
        """Entries are not flushed, so a power cut can leave one whose header is whole and whose values are not."""
        try:
            stored = read_header(self.file(key)).metadata.get("checksum")
            if stored is None:  # an earlier release's
                return False
            with meter.uncounted():
                is_intact = stored == _checksum(key, TensorFiles([self.file(key)]))
        except FileNotFoundError:
            return False
        except (OSError, UserError):
            is_intact = False
        self.damaged += not is_intact
        return is_intact


def _checksum(key: str, tensors: Mapping[str, Tensor]) -> str:
    sums = {
        name: (tensor.dtype, tensor.shape, zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data))
        for name, tensor in tensors.items()
    }
    return digest(key, sums)


class TextCache:
    def __init__(self, context: Context) -> None:
        base = context.family.base
        self.is_large = base.spec.has_large_text_encoder and base.is_full_size
        kept = _LARGE_TEXTS_KEPT_IN_RAM if self.is_large else _KEPT_IN_RAM
        self.context, self.store = (
            context,
            _Store(context, "text", context.setup.text_precision, context.family.text_rules, kept=kept),
        )

    def read(self, caption: str) -> Tensors:
        return self.store.read(digest(caption))

    @torch.no_grad()
    def fill(self, captions: Iterable[str], encoders: Callable[[], AbstractContextManager[Any]] | None = None) -> None:
        """The encoders are loaded only if a caption is missing, and let go again, unless `encoders` lends them."""
        context = self.context
        wanted = {digest(caption): caption for caption in captions}
        if not (missing := self.store.missing(wanted)):
            return
        context.emit(events.Progress(Stage.ENCODING_TEXT, 0, len(missing)))
        with encoders() if encoders else nullcontext(self._load_encoders()) as loaded:
            for key in context.work_through(Stage.ENCODING_TEXT, missing):
                self.store.write(key, self._encode(loaded, wanted[key]))

    def _load_encoders(self) -> dict[str, Any]:
        context, dtype = self.context, DTYPES[self.context.setup.text_precision]
        return {part: context.load(part, dtype) for part in context.family.base.spec.text_encoders}

    def _encode(self, encoders: Mapping[str, Any], caption: str) -> Tensors:
        text = self.context.family.encode_text(encoders, self.context.tokens(caption))
        if not all(value.isfinite().all() for value in text.values()):
            raise UserError(
                "The text encoder gave values that are not finite. The model may be damaged; else try precision ="
                ' "fp32".'
            )
        return {name: value.bfloat16() for name, value in text.items()} if self.is_large else text


class LatentCache:
    """Holds each photo's latent distribution, from which every step draws afresh, and its companions."""

    def __init__(self, context: Context) -> None:
        setup = context.setup
        self.context, self.store = (
            context,
            _Store(context, "latents", setup.vae_precision, setup.encode_tile, setup.resolution),
        )

    def read(self, photo: Photo, flipped: bool) -> Tensors:
        return self.store.read(_key(photo, flipped))

    @torch.no_grad()
    def fill(self, views: Iterable[tuple[Photo, bool]]) -> None:
        context = self.context
        wanted = {_key(photo, flipped): (photo, flipped) for photo, flipped in views}
        if not (missing := self.store.missing(wanted)):
            return
        context.emit(events.Progress(Stage.ENCODING_PHOTOS, 0, len(missing)))
        reader = PhotoReader(context.job, context.setup.resolution)
        vae = context.family.set_tile(
            context.load("vae", DTYPES[context.setup.vae_precision]), context.setup.encode_tile
        )
        vae.decoder = torch.nn.Identity()
        for key in context.work_through(Stage.ENCODING_PHOTOS, missing):
            self.store.write(key, self._entry(vae, reader, *wanted[key]))

    def _entry(self, vae: Any, reader: PhotoReader, photo: Photo, flipped: bool) -> Tensors:
        def pixels(image: Image.Image) -> Tensor:
            return to_pixels((ImageOps.mirror(image) if flipped else image).convert("RGB"))

        entry = encoded(self.context, vae, pixels(reader.crop(photo)), photo.file)
        if photo.mask:
            brightness = (pixels(reader.mask(photo)).mean(1, keepdim=True) + 1) / 2
            entry["mask"] = functional.avg_pool2d(brightness, self.context.family.base.pixels_per_latent)
        if photo.is_paired:
            entry["source"] = encoded(self.context, vae, pixels(reader.source_crop(photo)), photo.file)["mean"]
        return entry


def _key(photo: Photo, flipped: bool) -> str:
    companions = [companion and companion.digest for companion in (photo.mask, photo.source_picture)]
    return digest(photo.digest, photo.bucket, flipped, photo.box, *companions, *filter(None, [photo.degradation]))
