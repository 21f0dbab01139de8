"""Write booru tags with a WD tagger, which is an ONNX model with a table that names its outputs."""

from __future__ import annotations

import csv
import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from nbtrain.core.errors import UserError, summary
from nbtrain.models.helpers import TAGGER_FILES

THRESHOLD = 0.35
# Only general tags are kept. Ratings are not tags, and a known character's name would compete with the trigger word.
_GENERAL = "0"
# Two letters in a row, which tell a word such as "blue_sky" from a face such as "o_o".
_WORD = re.compile(r"[A-Za-z]{2}")


class Tagger:
    """A WD tagger, which runs on the CPU."""

    def __init__(self, folder: Path) -> None:
        import onnxruntime

        model, table = (folder / name for name in TAGGER_FILES)
        try:
            self.session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
            with table.open(encoding="utf-8-sig", newline="") as rows:
                self.tags = [(row["name"], row["category"]) for row in csv.DictReader(rows)]
        except Exception as error:  # onnxruntime's errors have no narrower base class
            raise UserError(f"The tagger in {folder} cannot be read ({summary(error)}). Download it again.") from None
        [self.input] = self.session.get_inputs()
        if self.input.shape[-1] != 3 or self.session.get_outputs()[0].shape[-1] != len(self.tags):
            raise UserError(f'The tagger in {folder} is not in the WD format. Try caption_model = "wd".')

    def describe(self, image: Image.Image, noun: str) -> str:
        """Return the likely tags between commas, the most certain first. `noun` is not used."""
        square = ImageOps.pad(image, self.input.shape[1:3], Image.Resampling.BICUBIC, "white")
        blue_first = np.asarray(square, dtype=np.float32)[None, ..., ::-1].copy()
        chances = self.session.run(None, {self.input.name: blue_first})[0][0]
        likely = [self.tags[index] for index in np.argsort(-chances, kind="stable") if chances[index] >= THRESHOLD]
        return ", ".join(_spaced(name) for name, category in likely if category == _GENERAL)


def _spaced(tag: str) -> str:
    """Replace a tag's underscores with spaces, except in faces such as ^_^ and o_o."""
    if _WORD.search(tag):
        return tag.replace("_", " ")
    return tag
