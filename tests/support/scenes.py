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
    for _ in range(6):  # so that no two backgrounds are alike
        left, top = rng.randint(-50, 450), rng.randint(-50, 450)
        box = (left, top, left + rng.randint(40, 220), top + rng.randint(40, 220))
        ImageDraw.Draw(scene).ellipse(box, tuple(rng.choices(range(30, 230), k=3)))
    scene = scene.filter(ImageFilter.GaussianBlur(8))
    side = (280, 440, 340, 400, 310)[seed % 5]
    head = head.rotate(40 * (seed % 5 - 2), Image.Resampling.BICUBIC).resize((side, side), Image.Resampling.LANCZOS)
    scene.paste(head, (rng.randint(0, SIDE - side), rng.randint(0, SIDE - side)), head)
    return scene


def wall():
    """Something else altogether: rough bricks."""
    rng = np.random.default_rng(0)
    bricks = Image.new("RGB", (SIDE, SIDE), (190, 185, 175))
    for row, top in enumerate(range(0, SIDE, 27)):
        for left in range(-35 * (row % 2), SIDE, 70):
            colour = tuple(int(value) for value in np.array([150, 70, 50]) * rng.uniform(0.6, 1.3))
            ImageDraw.Draw(bricks).rectangle((left, top, left + 64, top + 21), colour)
    grain = rng.normal(0, 14, (SIDE, SIDE, 1))
    return Image.fromarray((np.asarray(bricks) + grain).clip(0, 255).astype(np.uint8))


GOOD = ["0.png", "1.png", "2.png", "4.png", "5.png"]
BAD = {
    "blurred.png": "blurry",
    "gloomy.png": "too_dark",
    "wall.png": "odd_one_out",
    "0 copy.png": "near_duplicate",
    "blocky.jpg": "compressed",
}


def good_and_bad():
    """The files of `GOOD` and `BAD`."""
    return {name: encoded(face(int(name[0]))) for name in GOOD} | {
        "blurred.png": encoded(face(7).filter(ImageFilter.GaussianBlur(5))),
        "gloomy.png": encoded(ImageEnhance.Brightness(face(6)).enhance(0.2)),
        "wall.png": encoded(wall()),
        "0 copy.png": encoded(face(0).resize((300, 300)).resize((400, 400))),
        "blocky.jpg": encoded(face(8), "JPEG", quality=8),
    }
