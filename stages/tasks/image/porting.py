"""The decoding in words, for an export's manifest."""

from collections.abc import Iterator

from stages.lib.scoring.decoding import Arrays, Decoding, origin
from stages.tasks.image.results import scaled_picture
from stages.tasks.image.settings import ImageTask


def steps(outputs: Arrays, decoding: Decoding[ImageTask]) -> Iterator[str]:
    (height, width, channels), (black, white) = scaled_picture(outputs, decoding).shape, decoding.task.range
    yield origin(outputs, decoding, f"a picture {width} wide and {height} high, with {channels} channel(s)")
    order = f" The channels are {decoding.color.upper()}." if channels == len(decoding.color) else ""
    yield f"{black:g} is black and {white:g} is white. Clip what lies outside.{order}"
    yield "It shows the model's input, with any padding or crop. run.py prints it as a PNG."
