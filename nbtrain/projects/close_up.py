"""One photo, large: all of it, the part that training takes, and its mask, which can be painted."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from nbtrain.core import pictures
from nbtrain.core.errors import UserError
from nbtrain.data import masks
from nbtrain.data.images import decode, painted_masks
from nbtrain.data.images.buckets import Box
from nbtrain.data.photos import Photo
from nbtrain.data.sources import content_digest
from nbtrain.data.training_set import TrainingSet

_SIDE = 768
_PNG_URL = "data:image/png;base64,"


class CloseUp:
    def __init__(self, data: TrainingSet, name: str) -> None:
        """Raises `UserError` if the photo is gone or cannot be read."""
        self.data = data
        self.name = name
        item = next((item for item in (*data.items, *data.excluded_items) if item.name == name), None)
        if item is None:
            raise UserError(f"{name} is no longer among the photos. Close this view, and choose another.")
        self.photo = item.scanned.picture.photo  # None if its mask or its source cannot be used
        try:
            self.content = data.reader.source(item.scanned.concept.images).read(item.scanned.entry.file)
            self.image = decode.decode(self.content, _SIDE).image
        except (OSError, decode.PhotoError) as error:
            raise UserError(f"{name}: {error}. Replace the file, or remove the photo.") from None

    def view(self) -> dict[str, Any]:
        """Return all that the large view shows, as plain values. `cover` is opaque where the photo does not count."""
        scale = _SIDE / max(self.image.size)
        size = (max(1, round(self.image.width * scale)), max(1, round(self.image.height * scale)))
        view: dict[str, Any] = {
            "file": self.name,
            "picture": pictures.data_url(self.image.resize(size), quality=85),
            "size": size,
            "cover": "",
            "crop": None,
            "is_painted": self._painted_file().exists() if painted_masks.folder_of(self.data.job) else False,
        }
        if self.photo:
            view["crop"] = _crop_of(self.photo)
        if self.photo and self.photo.mask:
            mask = masks.weights(self.data.reader.decoded(self.photo, self.photo.mask))
            cover = Image.new("LA", size)
            cover.putalpha(ImageOps.invert(mask.resize(size)))
            view["cover"] = _PNG_URL + base64.b64encode(_as_png(cover)).decode()
        return view

    def paint(self, url: str) -> None:
        """Give the photo the mask in a canvas's data URL, where what is opaque does not count."""
        with Image.open(io.BytesIO(base64.b64decode(url.removeprefix(_PNG_URL)))) as canvas:
            mask = ImageOps.invert(canvas.convert("RGBA").getchannel("A"))
        if not mask.point(lambda weight: 255 * (weight > 127)).getbbox():
            raise UserError(
                "Nothing of the photo would be left, so this is not saved. Paint the subject.", code="empty_mask"
            )
        self._save(_as_png(mask))

    def drop(self) -> None:
        """Have all of the photo count."""
        self._save(painted_masks.DROPPED)

    def reset(self) -> None:
        """Go back to the mask that the photo's own files or the job give it."""
        self._painted_file().unlink(missing_ok=True)

    def _save(self, png: bytes) -> None:
        if self.data.job.masks == "off":
            raise UserError('masks is "off", so no mask would be used. Empty that setting first.')
        painted_masks.save(self._folder(), content_digest(self.content), png)

    def _painted_file(self) -> Path:
        return painted_masks.file_in(self._folder(), content_digest(self.content))

    def _folder(self) -> Path:
        folder = painted_masks.folder_of(self.data.job)
        if folder is None:
            raise UserError(
                "The mask cannot be saved, since output is outside the project. Clear output, and paint again."
            )
        return folder


def _crop_of(photo: Photo) -> Box:
    """Return the part that training takes, in shares of the whole picture's sides."""
    left, top, right, bottom = photo.box or (0, 0, 1, 1)
    scale = max(photo.bucket[0] / photo.size[0], photo.bucket[1] / photo.size[1])
    across = (right - left) * (1 - photo.bucket[0] / (photo.size[0] * scale)) / 2
    down = (bottom - top) * (1 - photo.bucket[1] / (photo.size[1] * scale)) / 2
    return left + across, top + down, right - across, bottom - down


def _as_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
