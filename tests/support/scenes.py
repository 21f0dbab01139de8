"""Drawn pictures at a photo's size, good ones and spoilt ones, for the audit."""

import random

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from support.helpers import encoded

SIDE = 512


def face(seed):
    """A large, sharp cat's face in another place and tilt for each seed, on a soft background."""
    rng = random.Random(seed)
    blobs = np.random.default_rng(seed).integers(40, 220, (4, 4, 3), dtype=np.uint8)
    scene = Image.fromarray(blobs).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    head = Image.new("RGBA", (360, 360))
    pen = ImageDraw.Draw(head)
    for left in (60, 210):
        pen.polygon([(left, 140), (left + 45, 20), (left + 90, 140)], (220, 130, 40), "black", 5)
    pen.ellipse((45, 80, 315, 320), (220, 130, 40), "black", 5)
    for left in (105, 205):
        pen.ellipse((left, 150, left + 50, 195), (90, 200, 90), "black", 4)
        pen.ellipse((left + 19, 155, left + 31, 190), "black")
    pen.polygon([(165, 215), (195, 215), (180, 238)], (200, 70, 100))
    for height in (215, 240, 265):
        pen.line((20, height, 140, 240), "black", 3)
        pen.line((340, height, 220, 240), "black", 3)
    head = head.rotate(25 * (seed % 5 - 2), Image.Resampling.BICUBIC)
    scene.paste(head, (rng.randint(0, 150), rng.randint(0, 150)), head)
    return scene


def bars():
    """Something else altogether."""
    chart = Image.new("RGB", (SIDE, SIDE), (200, 210, 220))
    pen = ImageDraw.Draw(chart)
    for index, height in enumerate((120, 300, 220, 400, 340, 180)):
        pen.rectangle((50 + 72 * index, 470 - height, 100 + 72 * index, 470), (30, 60, 150), "black", 3)
    pen.line((30, 30, 30, 470, 490, 470), "black", 4)
    return chart


GOOD = ["0.png", "1.png", "2.png", "3.png", "4.png"]
BAD = {
    "blurred.png": "blurry",
    "gloomy.png": "too_dark",
    "chart.png": "odd_one_out",
    "0 copy.png": "near_duplicate",
    "blocky.jpg": "compressed",
}


def good_and_bad():
    """The files of `GOOD` and `BAD`."""
    return {name: encoded(face(seed)) for seed, name in enumerate(GOOD)} | {
        "blurred.png": encoded(face(5).filter(ImageFilter.GaussianBlur(5))),
        "gloomy.png": encoded(ImageEnhance.Brightness(face(6)).enhance(0.2)),
        "chart.png": encoded(bars()),
        "0 copy.png": encoded(face(0).resize((300, 300)).resize((400, 400))),
        "blocky.jpg": encoded(face(8), "JPEG", quality=8),
    }
