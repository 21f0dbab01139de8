"""Draw and caption the small world that the practice model learns: toys with markings, in a few scenes."""

from __future__ import annotations

import math
import random
import string
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

RGB = tuple[int, int, int]
Points = list[tuple[float, float]]

SIZE = 64
OVERSAMPLE = 3
RADII = (15.0, 21.0)
COLOURS: dict[str, RGB] = {
    "red": (222, 48, 48),
    "orange": (248, 140, 32),
    "yellow": (252, 220, 48),
    "green": (44, 168, 76),
    "teal": (32, 190, 196),
    "blue": (44, 88, 220),
    "purple": (136, 56, 196),
    "pink": (250, 136, 190),
    "white": (244, 244, 244),
    "black": (40, 40, 48),
}
SHAPES = ("ball", "box", "kite", "cone")
MARKINGS = ("plain", "stripes", "spots", "band", "ring", "cross", "star", "heart", "face")


class Scene(NamedTuple):
    """A background: the words for it in a caption, and its colours from top to bottom."""

    phrase: str
    sky: RGB
    horizon: RGB
    ground: RGB


SCENES = {
    "grass": Scene("on the grass", (96, 164, 236), (196, 228, 250), (96, 176, 80)),
    "beach": Scene("on the beach", (120, 196, 244), (220, 240, 250), (238, 214, 156)),
    "snow": Scene("in the snow", (150, 172, 204), (208, 218, 232), (238, 243, 250)),
    "night": Scene("at night", (10, 14, 48), (40, 52, 108), (28, 56, 52)),
    "desert": Scene("in the desert", (240, 136, 92), (254, 214, 140), (204, 132, 76)),
    "room": Scene("in a room", (226, 212, 188), (208, 192, 166), (144, 96, 60)),
    "forest": Scene("in the forest", (168, 208, 184), (206, 228, 190), (84, 104, 52)),
    "moon": Scene("on the moon", (4, 4, 12), (14, 14, 28), (164, 164, 170)),
}


@dataclass(frozen=True)
class Toy:
    """One toy, as names from `SHAPES`, `COLOURS` and `MARKINGS`."""

    shape: str
    colour: str
    marking: str
    marking_colour: str


# Subjects for fine-tuning. The base model is never shown these two colours together on a toy.
SUBJECTS = (
    Toy("ball", "purple", "star", "yellow"),
    Toy("box", "teal", "heart", "red"),
    Toy("ball", "orange", "face", "blue"),
    Toy("kite", "pink", "cross", "green"),
    Toy("box", "black", "ring", "orange"),
)


def random_toy(rng: random.Random) -> Toy:
    """Return a random toy, never with the two colours of one of `SUBJECTS`."""
    held_out = {(toy.colour, toy.marking_colour) for toy in SUBJECTS}
    while True:
        colour, marking_colour = rng.sample(list(COLOURS), 2)
        if (colour, marking_colour) not in held_out:
            return Toy(rng.choice(SHAPES), colour, rng.choice(MARKINGS), marking_colour)


def caption(toy: Toy, scene: str, rng: random.Random) -> str:
    """Describe a picture, leaving details out at random so that short prompts work too."""
    words = [rng.choice(("a photo of a", "a photo of a", "a photo of", "a picture of a", "a"))]
    if rng.random() < 0.1:  # unknown words must do no harm
        words.append("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 5))))
    detail = rng.choice((0.0, 0.6, 0.9, 1.0))
    marked = rng.random() < detail
    if marked and toy.marking == "plain":
        words.append("plain")
    if rng.random() < detail:
        words.append(toy.colour)
    words.append(toy.shape)
    if marked and toy.marking != "plain":
        words.append("with" if toy.marking.endswith("s") else "with a")
        if rng.random() < 0.85:
            words.append(toy.marking_colour)
        words.append(toy.marking)
    if rng.random() < 0.75:
        words.append(SCENES[scene].phrase)
    return " ".join(words)


def vocabulary() -> list[str]:
    """Return the words that captions are made of, sorted."""
    phrases = " ".join(scene.phrase for scene in SCENES.values()) + " photo picture of with"
    return sorted({*COLOURS, *SHAPES, *MARKINGS, *phrases.split()})


def draw(toy: Toy, scene: str, rng: random.Random) -> Image.Image:
    """Draw the toy somewhere in the scene."""
    canvas = _draw_scene(scene, rng)
    radius = rng.uniform(*RADII)
    x = rng.uniform(radius + 3, SIZE - radius - 3)
    y = rng.uniform(54, 60) - radius
    shadow = _oval(x + 2, y + radius * 0.95, radius * 0.9, radius * 0.17)
    ImageDraw.Draw(canvas, "RGBA").polygon(_oversampled(shadow), fill=(0, 0, 0, 80))
    figure = sprite(toy, round(2 * radius * OVERSAMPLE))
    canvas.paste(figure, (round((x - radius) * OVERSAMPLE), round((y - radius) * OVERSAMPLE)), figure)
    return canvas.reduce(OVERSAMPLE)


def sprite(toy: Toy, width: int) -> Image.Image:
    """Draw the toy alone, lit from the upper left, on a transparent square."""

    def placed(points: Points, scale: float = 1.0, drop: float = 0.0) -> Points:
        return [((x * scale + 1) * width / 2, (y * scale + drop + 1) * width / 2) for x, y in points]

    outline, scale, drop = _OUTLINES[toy.shape]
    body = Image.new("RGB", (width, width), COLOURS[toy.colour])
    pen = ImageDraw.Draw(body)
    for points, is_marking in _MARKS[toy.marking]:
        colour = toy.marking_colour if is_marking else toy.colour
        pen.polygon(placed(points, scale, drop), fill=COLOURS[colour])

    # Darken with the squared distance from the light, and add a highlight under it.
    axis = np.linspace(-1, 1, width, dtype=np.float32)
    distance = ((axis[None] + 0.4) ** 2 + (axis[:, None] + 0.45) ** 2)[..., None]
    lit = np.asarray(body) * (1 - 0.14 * distance)
    lit += (255 - lit) * 0.3 * np.exp(-distance * 9)

    mask = Image.new("L", body.size)
    ImageDraw.Draw(mask).polygon(placed(outline), fill=255)
    figure = Image.fromarray(lit.astype(np.uint8))
    figure.putalpha(mask)
    return figure


def _draw_scene(name: str, rng: random.Random) -> Image.Image:
    """Draw a scene's background, at `OVERSAMPLE` times the final size."""
    scene = SCENES[name]
    side = SIZE * OVERSAMPLE
    horizon = rng.uniform(34, 44)
    tint = [rng.uniform(-8, 8) for _ in range(3)]

    # A vertical gradient through these four colours, with a sharp change at the horizon.
    shades = np.array([scene.sky, scene.horizon, scene.ground, np.array(scene.ground) * 0.88]) + tint
    heights = [0, horizon, horizon + 0.1, SIZE]
    rows = np.linspace(0, SIZE, side)
    column = np.stack([np.interp(rows, heights, shades[:, channel]) for channel in range(3)], -1)
    canvas = Image.fromarray(column.clip(0, 255).astype(np.uint8)[:, None]).resize((side, side))
    pen = ImageDraw.Draw(canvas)
    for points, colour in _props(name, horizon, rng):
        pen.polygon(_oversampled(points), fill=colour)
    return canvas


def _props(scene: str, horizon: float, rng: random.Random) -> list[tuple[Points, RGB]]:
    """Return the coloured polygons that decorate a scene, such as its sun or its trees."""
    x = rng.uniform(6, 58)
    y = rng.uniform(6, 14)
    cloud = [(_oval(x, y + 1, 9, 3), (250, 252, 255)), (_oval(x - 1, y - 2, 5, 3.5), (250, 252, 255))]

    def peaks(count: int, half_width: float, height: float, colour: RGB) -> list[tuple[Points, RGB]]:
        triangles = []
        for index in range(count):
            middle = (index + rng.random()) * SIZE / count
            top = horizon - height * rng.uniform(0.7, 1)
            corners = [(middle - half_width, horizon + 1), (middle, top), (middle + half_width, horizon + 1)]
            triangles.append((corners, colour))
        return triangles

    match scene:
        case "grass":
            return cloud
        case "beach":
            return [
                (_rectangle(0, horizon - 8, SIZE, horizon + 1), (36, 132, 196)),
                (_oval(x, y, 5, 5), (255, 244, 190)),
            ]
        case "snow":
            return peaks(2, 22, 24, (244, 248, 253))
        case "night":
            return [(_oval(x, y, 5, 5), (246, 240, 200))]
        case "desert":
            return [(_oval(x, y + 4, 6, 6), (255, 240, 196)), *peaks(2, 24, 11, (176, 104, 64))]
        case "room":
            return [
                (_rectangle(x - 9, y - 3, x + 9, y + 15), (250, 250, 246)),
                (_rectangle(x - 7, y - 1, x + 7, y + 13), (150, 200, 240)),
            ]
        case "forest":
            return peaks(4, 9, 36, (36, 96, 64))
        case _:
            return [(_oval(x, y, 5, 5), (72, 132, 220)), (_oval(64 - x, horizon + 7, 7, 2), (124, 124, 132))]


def _oversampled(points: Points) -> Points:
    return [(x * OVERSAMPLE, y * OVERSAMPLE) for x, y in points]


def _angles(count: int, start: float = 0.0, end: float = math.tau) -> list[float]:
    """Return the angles that divide an arc into `count` equal steps, including both ends."""
    return [start + (end - start) * i / count for i in range(count + 1)]


def _oval(x: float, y: float, across: float, down: float) -> Points:
    return [(x + across * math.cos(a), y + down * math.sin(a)) for a in _angles(40)]


def _rectangle(left: float, top: float, right: float, bottom: float) -> Points:
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def _rounded_square() -> Points:
    def flattened(value: float) -> float:
        return 0.92 * math.copysign(abs(value) ** 0.25, value)

    return [(flattened(math.cos(a)), flattened(math.sin(a)) + 0.06) for a in _angles(80)]


def _star() -> Points:
    reach = (0.76, 0.34)
    return [(reach[i % 2] * math.sin(a), -reach[i % 2] * math.cos(a)) for i, a in enumerate(_angles(10))]


def _heart() -> Points:
    def height(a: float) -> float:
        return 13 * math.cos(a) - 5 * math.cos(2 * a) - 2 * math.cos(3 * a) - math.cos(4 * a)

    return [(0.62 * math.sin(a) ** 3, -0.038 * height(a) - 0.04) for a in _angles(40)]


# Shapes and markings lie in the square from -1 to 1. Each outline comes with the scale of a marking on it, and with how
# far that is moved down.
_OUTLINES: dict[str, tuple[Points, float, float]] = {
    "ball": (_oval(0, 0, 1, 1), 1.0, 0.0),
    "box": (_rounded_square(), 1.0, 0.06),
    "kite": ([(0, -1), (1, 0), (0, 1), (-1, 0)], 0.8, 0.0),
    "cone": ([(0, -1), (1, 0.9), (0, 1), (-1, 0.9)], 0.68, 0.34),
}
# Each marking's polygons, in the order of painting. True paints the marking's colour, and False the body's.
_MARKS: dict[str, list[tuple[Points, bool]]] = {
    "plain": [],
    "stripes": [(_rectangle(x - 0.15, -2, x + 0.15, 2), True) for x in (-0.6, 0, 0.6)],
    "spots": [(_oval(x, y, 0.22, 0.22), True) for x in (-0.38, 0.38) for y in (-0.38, 0.38)],
    "band": [(_rectangle(-2, -0.26, 2, 0.26), True)],
    "ring": [(_oval(0, 0, 0.64, 0.64), True), (_oval(0, 0, 0.34, 0.34), False)],
    "cross": [(_rectangle(-0.64, -0.18, 0.64, 0.18), True), (_rectangle(-0.18, -0.64, 0.18, 0.64), True)],
    "star": [(_star(), True)],
    "heart": [(_heart(), True)],
    "face": [
        *[(_oval(x, -0.28, 0.16, 0.2), True) for x in (-0.34, 0.34)],
        ([(0.5 * math.cos(a), 0.18 + 0.42 * math.sin(a)) for a in _angles(16, 0, math.pi)], True),
    ],
}
