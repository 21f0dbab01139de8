"""Booru tags from a WD tagger: an ONNX model, and a table that names its outputs."""

from __future__ import annotations

import csv
import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from nbtrain.core.errors import UserError, summary
from nbtrain.models.helpers import TAGGER_FILES

THRESHOLD = 0.35
# Ratings are no tags, and a known character's name would take the trigger word's place.
_GENERAL = "0"


class Tagger:
    def __init__(self, folder: Path) -> None:
        import onnxruntime

        model, table = (folder / name for name in TAGGER_FILES)
        try:
            self.session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
            with table.open(encoding="utf-8-sig", newline="") as rows:
                self.tags = [(row["name"], row["category"]) for row in csv.DictReader(rows)]
        except Exception as error:  # onnxruntime's own derive from nothing closer
            raise UserError(f"The tagger in {folder} cannot be read ({summary(error)}). Download it again.") from None
        [self.input] = self.session.get_inputs()
        if self.input.shape[-1] != 3 or self.session.get_outputs()[0].shape[-1] != len(self.tags):
            raise UserError(f'The tagger in {folder} is not in the WD format. Try caption_model = "wd".')

    def describe(self, image: Image.Image, noun: str) -> str:
        """The surest first."""
        square = ImageOps.pad(image, self.input.shape[1:3], Image.Resampling.BICUBIC, "white")
        blue_first = np.asarray(square, dtype=np.float32)[None, ..., ::-1].copy()
        chances = self.session.run(None, {self.input.name: blue_first})[0][0]
        likely = [self.tags[index] for index in np.argsort(-chances, kind="stable") if chances[index] >= THRESHOLD]
        return ", ".join(_spaced(name) for name, category in likely if category == _GENERAL)


def _spaced(tag: str) -> str:
    """Faces such as ^_^ and o_o keep their underscore."""
    return tag.replace("_", " ") if re.search(r"[A-Za-z]{2}", tag) else tag
