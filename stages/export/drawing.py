"""Draws the known image, from seeded random shapes and from nothing of the user's.

A detector finds nothing in most such images, and a check on those would pass a runtime that finds nothing at all. So
the shapes are changed one at a time, and each change that makes the model more confident is kept (hill climbing).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw

SHAPES = 24
CONFIDENT = 0.7
# A model that gives the same for this many drawings will not be moved by more.
UNMOVED = 16
DITHERED_SHARE = 0.1


@dataclass(frozen=True)
class Drawing:
    """A smooth background of 3 x 4 colours. A shape is a row of x, y, two radii, its kind and its colour, in 0-1."""

    colours: np.ndarray
    shapes: np.ndarray

    @classmethod
    def random(cls, random: np.random.Generator, channels: int) -> "Drawing":
        return cls(random.integers(0, 256, (3, 4, channels), np.uint8), random.random((SHAPES, 5 + channels)))

    def changed(self, random: np.random.Generator) -> "Drawing":
        colours, shapes = self.colours.copy(), self.shapes.copy()
        colours[random.integers(3), random.integers(4)] = random.integers(0, 256, colours.shape[2])
        for row in random.integers(SHAPES, size=2):
            step = random.choice([0.05, 0.2, 1.0])
            shapes[row] = (shapes[row] + random.normal(0, step, shapes.shape[1])) % 1
        return replace(self, shapes=shapes, colours=colours if random.random() < 0.3 else self.colours)

    def pixels(self, height: int, width: int) -> np.ndarray:
        image = Image.fromarray(self.colours).resize((width, height), Image.Resampling.BICUBIC)
        draw = ImageDraw.Draw(image)
        for shape in self.shapes:
            centre, reach = shape[:2], 0.02 + 0.3 * shape[2:4] ** 2
            box = (np.concatenate([centre - reach, centre + reach]) * [width, height, width, height]).round().tolist()
            (draw.ellipse if shape[4] < 0.7 else draw.rectangle)(box, tuple((shape[5:] * 256).astype(int).tolist()))
        return np.asarray(image)


def most_telling(start: Drawing, confidence: Callable[[Drawing], float], tries: int) -> Drawing:
    """`confidence` is from 0 to 1. The first tries are whole new drawings, and the others are changes to the best."""
    random = np.random.default_rng(0)

    def rated(drawing: Drawing) -> float:
        # Rounded, so that the last bit of a float kernel seldom decides.
        return float(f"{confidence(drawing):.3g}")

    best, highest, has_moved = start, rated(start), False
    for done in range(tries):
        if highest >= CONFIDENT or (done == UNMOVED and not has_moved):
            break
        is_new = done < max(tries // 8, UNMOVED // 2)
        drawing = Drawing.random(random, start.colours.shape[2]) if is_new else best.changed(random)
        rating = rated(drawing)
        has_moved |= rating != highest
        if rating > highest:
            best, highest = drawing, rating
    return best


def dithered(values: np.ndarray, seed: int) -> np.ndarray:
    """Pixels or floats, a few of which are moved by one level of 255. Other arrays stay as they are."""
    random = np.random.default_rng(seed)
    steps = random.choice([-1, 0, 1], values.shape, p=[DITHERED_SHARE / 2, 1 - DITHERED_SHARE, DITHERED_SHARE / 2])
    if values.dtype == np.uint8:
        return (values + steps).clip(0, 255).astype(np.uint8)
    if values.dtype.kind != "f" or not values.size:
        return values
    low, high = values.min(), values.max()
    return np.asarray((values + steps * (high - low) / 255).clip(low, high), values.dtype)
