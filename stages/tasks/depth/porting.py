"""The decoding in words, for an export's manifest."""

from collections.abc import Iterator

from stages.lib.scoring.decoding import Arrays, Decoding, origin
from stages.tasks.depth.results import depth_map
from stages.tasks.depth.settings import DepthTask

MEANINGS = {
    None: "Its values are in the model's own units.",
    "metric": "Its values are distances.",
    "relative": "Its values are distances, up to a factor and an offset that differ from image to image.",
    "inverse": "Its values are inverse distances, up to a factor and an offset that differ from image to image.",
}


def steps(outputs: Arrays, decoding: Decoding[DepthTask]) -> Iterator[str]:
    height, width = depth_map(outputs, decoding).shape
    yield origin(outputs, decoding, f"one map over the input, {width} wide and {height} high")
    yield MEANINGS[decoding.task.scale]
    yield "Undo the padding and the resizing, bilinearly. What a crop left out has no value."
    yield "run.py prints it as a 16-bit PNG. A pixel's value is lowest + (highest - lowest) * level / 65535."
