"""Cache text embeddings and latents on disk, under a hash of everything that went into them.

Each entry is computed alone and used as stored, so a warm cache gives exactly the same run as a cold one.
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
from nbtrain.core.files import cache_folder, digest, publishing, remove
from nbtrain.core.text import counted
from nbtrain.data.photos import Photo
from nbtrain.data.sources import PhotoReader
from nbtrain.events import Stage
from nbtrain.models.header import read_header
from nbtrain.worker import meter
from nbtrain.worker.context import Context
from nbtrain.worker.devices import DTYPES
from nbtrain.worker.encoding import encode_pixels, to_pixels
from nbtrain.worker.families.values import Tensors
from nbtrain.worker.objectives.catalog import objective_of
from nbtrain.worker.sourced_text import EncoderInput
from nbtrain.worker.tensorfiles import TensorFiles, write_tensors

_KEPT_IN_RAM = 256
_LARGE_TEXTS_KEPT_IN_RAM = 16  # up to 7.5 MiB each
_VERSION = 1  # raise it when decoding, cropping or encoding changes


class _Store:
    """A folder of safetensors files, one for each key. The most recently read ones are also kept in RAM."""

    def __init__(self, context: Context, kind: str, *settings: object, kept: int = _KEPT_IN_RAM) -> None:
        self.context = context
        self.damaged = 0
        identity = context.family.base.encoders_identity
        self.folder = cache_folder() / kind / digest(_VERSION, identity, context.setup.device, *settings)
        self.read = functools.lru_cache(kept)(lambda key: dict(TensorFiles([self.file(key)])))

    def file(self, key: str) -> Path:
        # Subfolders, since some file systems crawl with thousands of files in one.
        return self.folder / key[:2] / f"{key}.safetensors"

    def missing(self, keys: Iterable[str]) -> list[str]:
        """Return the keys that any process lacks. All processes must agree on them, because they share the work."""
        lacking = [key for key in keys if not self._is_intact(key)]
        if self.damaged:
            self.context.notify(
                f"{counted(self.damaged, 'damaged file')} in the cache will be made again.", code="damaged_cache"
            )
            self.damaged = 0
        return list(dict.fromkeys(self.context.processes.gather(lacking)))

    def write(self, key: str, tensors: Tensors) -> None:
        with meter.uncounted(), publishing(self.file(key), durable=False) as temporary:
            tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            write_tensors(tensors, temporary, {"checksum": _checksum(key, tensors)})

    def _is_intact(self, key: str) -> bool:
        """Verify an entry's checksum. Entries are not flushed, so a power cut can damage their values."""
        try:
            stored = read_header(self.file(key)).metadata.get("checksum")
            if stored is None:  # written by a release without checksums
                return False
            with meter.uncounted():
                is_intact = stored == _checksum(key, TensorFiles([self.file(key)]))
        except FileNotFoundError:
            return False
        except (OSError, UserError):
            is_intact = False
        if not is_intact:
            self.damaged += 1
        return is_intact


def _checksum(key: str, tensors: Mapping[str, Tensor]) -> str:
    sums = {
        name: (tensor.dtype, tensor.shape, zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data))
        for name, tensor in tensors.items()
    }
    return digest(key, sums)


class TextCache:
    """The text encoders' output for each caption. All jobs share it, unless it is given an `owner`."""

    def __init__(self, context: Context, owner: str | None = None) -> None:
        base = context.family.base
        self.is_large = base.spec.has_large_text_encoder and base.is_full_size
        kept = _KEPT_IN_RAM
        if self.is_large:
            kept = _LARGE_TEXTS_KEPT_IN_RAM
        self.context = context
        settings: list[object] = [context.setup.text_precision, context.family.text_rules]
        if owner:
            settings.append(owner)
        self.store = _Store(context, "text", *settings, kept=kept)

    def keep_only(self, captions: Iterable[EncoderInput]) -> None:
        """Delete the embeddings of all other captions."""
        wanted = {self.store.file(digest(caption)) for caption in captions}
        for file in set(self.store.folder.glob("*/*.safetensors")) - wanted:
            remove(file)

    def read(self, caption: EncoderInput) -> Tensors:
        """Return the embeddings of a caption that `fill` has stored."""
        return self.store.read(digest(caption))

    @torch.no_grad()
    def fill(
        self, captions: Iterable[EncoderInput], encoders: Callable[[], AbstractContextManager[Any]] | None = None
    ) -> None:
        """Encode and store the captions that are not in the cache yet.

        The text encoders are loaded only if a caption is missing, and are freed afterwards. A caller that already has
        them passes `encoders`, which opens a context that provides them.
        """
        context = self.context
        wanted = {digest(caption): caption for caption in captions}
        missing = self.store.missing(wanted)
        if not missing:
            return
        context.emit(events.Progress(Stage.ENCODING_TEXT, 0, len(missing)))
        with (encoders or self._load_encoders)() as loaded:
            for key in context.share_with_progress(Stage.ENCODING_TEXT, missing):
                self.store.write(key, self._encode(loaded, wanted[key]))

    def _load_encoders(self) -> AbstractContextManager[dict[str, Any]]:
        context = self.context
        dtype = DTYPES[context.setup.text_precision]
        return nullcontext({part: context.load(part, dtype) for part in context.family.base.spec.text_encoders})

    def _encode(self, encoders: Mapping[str, Any], caption: EncoderInput) -> Tensors:
        text = self.context.family.encode_text(encoders, self.context.tokens(caption))
        if not all(value.isfinite().all() for value in text.values()):
            raise UserError(
                'The text encoder gave values that are not finite. Set precision = "fp32". If that does not help, the'
                " model may be damaged, so download it again."
            )
        if self.is_large:
            return {name: value.bfloat16() for name, value in text.items()}
        return text


class LatentCache:
    """Each photo's latent distribution, from which every step samples afresh, with its mask and other inputs."""

    def __init__(self, context: Context) -> None:
        setup = context.setup
        self.context = context
        self.store = _Store(context, "latents", setup.vae_precision, setup.encode_tile, setup.resolution)

    def read(self, photo: Photo, flipped: bool) -> Tensors:
        """Return the entry of a photo that `fill` has stored."""
        return self.store.read(_key(photo, flipped))

    @torch.no_grad()
    def fill(self, views: Iterable[tuple[Photo, bool]]) -> None:
        """Encode and store the missing `views`, each of which is a photo and whether it is flipped."""
        context = self.context
        wanted = {_key(photo, flipped): (photo, flipped) for photo, flipped in views}
        missing = self.store.missing(wanted)
        if not missing:
            return
        context.emit(events.Progress(Stage.ENCODING_PHOTOS, 0, len(missing)))
        reader = PhotoReader(context.job, context.setup.resolution)
        vae = context.load("vae", DTYPES[context.setup.vae_precision])
        context.family.set_tile(vae, context.setup.encode_tile)
        vae.decoder = torch.nn.Identity()  # frees its memory
        for key in context.share_with_progress(Stage.ENCODING_PHOTOS, missing):
            self.store.write(key, self._entry(vae, reader, *wanted[key]))

    def _entry(self, vae: Any, reader: PhotoReader, photo: Photo, flipped: bool) -> Tensors:
        def pixels(image: Image.Image) -> Tensor:
            if flipped:
                image = ImageOps.mirror(image)
            return to_pixels(image.convert("RGB"))

        entry = encode_pixels(self.context, vae, pixels(reader.crop(photo)), photo.file)
        if photo.mask:
            brightness = (pixels(reader.mask(photo)).mean(1, keepdim=True) + 1) / 2
            entry["mask"] = functional.avg_pool2d(brightness, self.context.family.base.pixels_per_latent)
        for name, image in objective_of(photo).input_images(photo, reader).items():
            entry[name] = encode_pixels(self.context, vae, pixels(image), photo.file)["mean"]
        return entry


def _key(photo: Photo, flipped: bool) -> str:
    parts: list[object] = [photo.digest, photo.bucket, flipped, photo.box]
    for companion in (photo.mask, photo.source_picture):
        parts.append(companion.digest if companion else None)
    if photo.degradation:
        parts.append(photo.degradation)
    for reference in photo.references:
        parts.append((reference.picture.digest, reference.bucket))
    return digest(*parts)
