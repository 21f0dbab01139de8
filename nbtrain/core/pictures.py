"""Showing and saving pictures: grids for notebooks, sheets for files."""

from __future__ import annotations

import base64
import hashlib
import io
import itertools
import math
import os
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from nbtrain.core.files import numbered, publishing
from nbtrain.core.text import as_html

TILE = 192
GAP = 8
LINE = 16
_LABEL_LINES = 5
_HEADING_LINE = 20
_INK = (32, 32, 40)
_PIXELS = "pixels"
PAIR = "pair"
"""The PNG text key that marks a preview of a pair, which shows the source, the result and the target."""
MADE_BY_NBTRAIN = "Made by nbtrain"
_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


class OwnPicture(Image.Image):
    """A picture that nbtrain made. It is saved with a comment that says so, and is then never taken for a photo."""

    def __init__(self, image: Image.Image | None = None) -> None:
        super().__init__()
        if image:
            self.__setstate__(image.__getstate__())

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None:
        """Save the picture as PIL does, and add nbtrain's comment if the format is PNG or JPEG."""
        from PIL.PngImagePlugin import PngInfo

        note = PngInfo()
        note.add_text("Comment", MADE_BY_NBTRAIN)
        # Each format ignores the other's option.
        super().save(fp, format, **{"pnginfo": note, "comment": MADE_BY_NBTRAIN} | params)


class Pictures(list[Image.Image]):
    """A list of PIL images that shows as a grid in a notebook. `paths` has their files, in the same order."""

    def __init__(
        self,
        paths: Iterable[str | Path],
        heading: str = "",
        read: Callable[[Path], Image.Image | None] = lambda path: None,
    ) -> None:
        self.paths = [Path(path) for path in paths]
        self.heading = heading
        super().__init__(read(path) or OwnPicture(load(path)) for path in self.paths)

    def __repr__(self) -> str:
        return f"<{len(self)} pictures: {self.heading}>"

    def _repr_html_(self) -> str:
        if not self:
            side = 0
        elif len(self) > 8:
            side = 96
        else:
            side = min(256, 2 * self[0].width)
        grid = html_grid([(image, "") for image in self[:64]], side)
        return f"<p>{as_html(self.heading)}</p>{grid}"


def load(path: Path) -> Image.Image:
    """Decode an image file completely, and close it."""
    with Image.open(path) as image:
        image.load()
        return image


def notes(path: Path) -> dict[str, str]:
    """Return the settings that `save_png` wrote into a file, or {} if it has been damaged or edited since."""
    image = _load_if_intact(path)
    if image is None:
        return {}
    return {str(key): str(value) for key, value in image.info.items()}


def is_whole(path: Path) -> bool:
    """Return whether a file can be decoded and, if it records a hash of its pixels, still matches it."""
    return _load_if_intact(path) is not None


def is_own(path: Path) -> bool:
    """Return whether `save_png` wrote the file, and its pixels have not changed since."""
    return _PIXELS in notes(path)


def pixel_hash(path: Path) -> str:
    """Return a hash of a file's pixels, or "" if it is missing, damaged or edited."""
    image = _load_if_intact(path)
    if image is None:
        return ""
    return _pixels(image)


def _load_if_intact(path: Path) -> Image.Image | None:
    try:
        image = load(path)
    except _UNREADABLE:
        return None
    if image.info.get(_PIXELS) not in (None, _pixels(image)):
        return None
    return image


def origin(path: Path) -> tuple[str, int]:
    """Return the id of the training segment and the step that a preview or sample came from, or ("", -1)."""
    try:
        with Image.open(path) as image:
            return str(image.info.get("leg", "")), int(image.info["step"])
    except (KeyError, *_UNREADABLE):
        return "", -1


def save_png(image: Image.Image, path: Path, settings: dict[str, object] | None = None) -> None:
    """Write `image` atomically as a PNG whose text fields hold `settings` and a hash of its pixels."""
    from PIL.PngImagePlugin import PngInfo

    info = PngInfo()
    for key, value in {**(settings or {}), _PIXELS: _pixels(image)}.items():
        info.add_text(key, str(value))
    with publishing(path, durable=False) as aside:
        image.save(aside, "PNG", pnginfo=info)


def save_new(image: Image.Image, path: Path, settings: dict[str, object] | None = None) -> Path:
    """Save `image` without replacing another file, and return the path that it has.

    If `path` holds anything else, a numbered name is used. A file with the same pixels and `settings` is reused.
    """
    path = next(name for name in numbered(path) if not os.path.lexists(name) or _holds(name, image, settings or {}))
    if not path.exists():
        save_png(image, path, settings)
    return path


def _holds(path: Path, image: Image.Image, settings: dict[str, object]) -> bool:
    noted = notes(path)
    return noted.get(_PIXELS) == _pixels(image) and all(noted.get(key) == str(settings[key]) for key in settings)


def _pixels(image: Image.Image) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()[:32]


def data_url(image: Image.Image, quality: int = 90, subsampling: int = 0) -> str:
    """Return `image` as a JPEG in a `data:` URL."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling=subsampling)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def thumbnail_url(image: Image.Image, side: int) -> str:
    """Return a `data:` URL of `image`, scaled to fit a square of `side` pixels."""
    return data_url(_fitted(image, side), quality=80, subsampling=2)


def side_by_side(images: Sequence[Image.Image]) -> Image.Image:
    """Join images of the same size into one row, with white gaps between them."""
    width, height = images[0].size
    gap = max(2, width // 32)
    row = Image.new("RGB", (len(images) * (width + gap) - gap, height), "white")
    for index, image in enumerate(images):
        row.paste(image, (index * (width + gap), 0))
    return row


def html_figure(image: Image.Image, label: str, side: int) -> str:
    """Return an HTML figure of `image` above `label`. It is `side` pixels wide, or wider for a pair's preview."""
    if PAIR in image.info:
        side = min(400, 3 * side)
        label = f"{label}: source, result, truth".lstrip(": ")
    style = "font-size:12px;line-height:1.3;text-align:left;white-space:pre-wrap;overflow-wrap:anywhere"
    return (
        f'<figure style="margin:0;width:{side}px"><img alt="" style="display:block"'
        f' src="{data_url(_fitted(image, side))}"><figcaption style="{style}">{as_html(label)}</figcaption></figure>'
    )


def html_row(figures: Iterable[str]) -> str:
    """Return HTML that lays out `figures` in a row that wraps."""
    return f'<div style="display:flex;flex-wrap:wrap;gap:{GAP}px">{"".join(figures)}</div>'


def html_grid(tiles: Sequence[tuple[Image.Image, str]], side: int = 160) -> str:
    """Return an HTML grid of (image, label) tiles, each `side` pixels wide."""
    return html_row(html_figure(image, label, side) for image, label in tiles)


def contact_sheet(tiles: Sequence[tuple[Image.Image, list[str]]], columns: int = 6) -> Image.Image:
    """Return one image that shows (image, labels) tiles in a grid, each above a few lines of text."""
    columns = min(columns, len(tiles))
    rows = math.ceil(len(tiles) / columns)
    cell_width = TILE + GAP
    cell_height = TILE + _LABEL_LINES * LINE + GAP
    sheet = Image.new("RGB", (columns * cell_width + GAP, rows * cell_height + GAP), "white")
    pen = ImageDraw.Draw(sheet)
    font = _font(12)
    for index, (image, labels) in enumerate(tiles):
        row, column = divmod(index, columns)
        left = GAP + column * cell_width
        top = GAP + row * cell_height
        fitted = _fitted(image, TILE)
        sheet.paste(fitted, (left + (TILE - fitted.width) // 2, top + (TILE - fitted.height) // 2))
        lines = []
        for label in labels:
            lines += textwrap.wrap(_printable(label), 29, max_lines=_LABEL_LINES - 1)
        pen.multiline_text((left, top + TILE + 2), "\n".join(lines[:_LABEL_LINES]), _INK, font, spacing=3)
    return OwnPicture(sheet)


def labelled_rows(
    rows: Sequence[tuple[str, Sequence[Image.Image]]], side: int = 128, footer: Sequence[str] = ()
) -> Image.Image:
    """Return one image that shows each (heading, images) row. `footer` labels equal groups of columns."""
    width = max(len(images) for _, images in rows) * (side + GAP) + GAP
    headings = [_wrapped(heading, width - 2 * GAP, _font(16), 12) for heading, _ in rows]
    row_heights = [side + _HEADING_LINE * (len(lines) + 1) for lines in headings]
    tops = list(itertools.accumulate(row_heights, initial=0))
    height = tops[-1] + GAP
    if footer:
        height += 4 * LINE
    sheet = Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(sheet)
    for index, label in enumerate(footer):
        lines = _wrapped(label, width // len(footer) - 2 * GAP, _font(12), 4)
        pen.multiline_text((GAP + index * (width // len(footer)), tops[-1] + GAP), "\n".join(lines), _INK, _font(12))
    for (_, images), lines, top, bottom in zip(rows, headings, tops, tops[1:], strict=False):
        for number, line in enumerate(lines):
            pen.text((GAP, top + GAP + 4 + number * _HEADING_LINE), line, _INK, _font(16))
        for column, image in enumerate(images):
            sheet.paste(_fitted(image, side), (GAP + column * (side + GAP), bottom - side))
    return OwnPicture(sheet)


def _wrapped(text: str, pixels: int, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, most: int) -> list[str]:
    text = _printable(text)[:2000]
    if font.getlength(text) <= pixels:
        return [text]
    characters = int(0.9 * len(text) * pixels / font.getlength(text))
    return textwrap.wrap(text, max(1, characters), max_lines=most, placeholder="…")


def _fitted(image: Image.Image, side: int) -> Image.Image:
    return ImageOps.contain(image.convert("RGB"), (side, side), Image.Resampling.LANCZOS)


def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    # Pillow's own font has hardly more than ASCII.
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf", "LiberationSans-Regular.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)


def _printable(text: str) -> str:
    return text.encode("utf-8", "replace").decode()
