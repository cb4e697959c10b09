"""The way from an image to the first part's inputs, and from the last part's outputs to the source's, in words.

They are exact enough to port from. `parts` is the manifest's entry of that name.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stages.lib.declare.preprocess import Preprocess
from stages.lib.samples.preprocessing import ImageInput, image_inputs

Parts = Sequence[Mapping[str, Any]]

_CENTRES = "Along each axis, the new pixel i lies at (i + 0.5) * old side / new side - 0.5 among the old ones."
_SHARP = f"{_CENTRES} Repeat the edges, do not antialias, and round the result to the nearest level."
_ANTIALIASED = (
    f"{_CENTRES} Antialias: where a side shrinks, stretch the filter by old side / new side. Scale its weights inside "
    "the image to a sum of 1. Resize the width first, and round to the nearest level after each axis."
)
_FILTERS = {
    "nearest": ("OpenCV's nearest", "The new pixel i is the old pixel i * old side / new side, rounded down."),
    "linear": ("OpenCV's linear", f"That is bilinear. {_SHARP}"),
    "area": ("OpenCV's area", "Where it shrinks, a new pixel is the mean of the area that it covers, rounded."),
    "cubic": ("OpenCV's cubic", f"That is bicubic, with a = -0.75. {_SHARP}"),
    "lanczos": ("OpenCV's lanczos", f"Its filter has a = 4. {_SHARP}"),
    "pil-bilinear": ("Pillow's bilinear", f"Its filter is a triangle. {_ANTIALIASED}"),
    "pil-bicubic": ("Pillow's bicubic", f"Its filter has a = -0.5. {_ANTIALIASED}"),
    "pil-lanczos": ("Pillow's lanczos", f"Its filter has a = 3. {_ANTIALIASED}"),
}
_TO_EVEN = "to the nearest whole number, and a half to the even one"


def feeding_steps(preprocess: Preprocess, interface: Mapping[str, Any], parts: Parts) -> Iterator[str]:
    images = image_inputs(interface, preprocess)
    if not images and not preprocess.function:
        yield "The model takes arrays, as `source.inputs` lists them."
        return
    subject = "each input's image" if len(images) > 1 else "the image"
    mode = "RGBA" if preprocess.channels == 4 else "RGB"
    yield f"Decode {subject} to 8-bit {mode}" + (", upright by its EXIF orientation." if preprocess.exif else ".")
    white = f"{preprocess.white:g}" if preprocess.white else "its white, which is 65535 for 16 bits"
    yield f"An image of over 8 bits keeps them: multiply it by 255 and divide it by {white}, in floats."
    if preprocess.function:
        yield f"Call {preprocess.function} on that, as height x width x channels. It gives the model's inputs."
    for image in () if preprocess.function else images.values():
        yield from _resizing(preprocess, *image.size)
        yield from _giving(image, parts)
    for each in interface["inputs"]:
        if "from" in each:
            yield f"Give the input {each['name']!r} zeros for a first frame, and then the last output {each['from']!r}."
        elif "range" in each:
            yield f"Give the input {each['name']!r} a value from {each['range'][0]} to {each['range'][1]}."
        elif "value" in each:
            yield f"Give the input {each['name']!r} its `value` from `source.inputs`."


def _resizing(preprocess: Preprocess, height: int, width: int) -> Iterator[str]:
    if preprocess.resize == "stretch":
        yield f"Resize the image to a width of {width} and a height of {height}."
    elif preprocess.resize == "letterbox":
        yield f"Scale the image by min({width} / width, {height} / height). Round each side {_TO_EVEN}."
    elif preprocess.short_side:
        yield f"Scale the image until its short side is {preprocess.short_side}. Round the other side down."
    else:
        yield f"Scale the image by max({width} / width, {height} / height). Round each side down."
    yield "Do that with {} interpolation. {}".format(*_FILTERS[preprocess.interpolation])
    if preprocess.resize == "letterbox":
        place = "in the middle (round the offsets down)" if preprocess.align == "center" else "at the top left"
        yield f"Put it {place} of a canvas {width} wide and {height} high, with the value {preprocess.pad} all over."
    elif preprocess.resize == "crop":
        yield f"Crop the middle, {width} wide and {height} high. Round the offsets {_TO_EVEN}."


def _giving(image: ImageInput, parts: Parts) -> Iterator[str]:
    """A tail may read the image too."""
    ports = ((part, port) for part in parts if part["needed"] for port in part["inputs"])
    for index, (part, port) in enumerate(each for each in ports if each[1]["tensor"] == image.name):
        if index:
            yield f"For {part['files'][0]}, start again from the resized RGB pixels."
        yield from _giving_to(part["files"][0], port, image)


def _giving_to(file: str, port: Mapping[str, Any], image: ImageInput) -> Iterator[str]:
    preprocess = image.preprocess
    if port["color"] == "gray":
        yield "Make it gray: 0.299 R + 0.587 G + 0.114 B, rounded."
    elif port["color"].startswith("bgr"):
        yield f"Order the channels as {port['color'].upper()}."
    if port["pixels"]:
        yield "Do not normalise the pixels, since the model does that itself."
    elif image.is_float:
        yield f"Compute (pixel - {preprocess.mean}) / {preprocess.std} for each channel, from pixels in 0-255."
    if port["scale"] is not None:
        limits = np.iinfo(port["dtype"])
        yield (
            f"Divide that by {port['scale']!r}, round it {_TO_EVEN}, add {port['zero_point']}, and clip it to "
            f"{limits.min} to {limits.max}."
        )
    yield (
        f"Give that to the input {port['name']!r} of {file}, as {port['dtype']} {port['shape']} in "
        f"{port['layout'].upper()} order."
    )


def reading_steps(parts: Parts) -> Iterator[str]:
    """A task's steps speak of the source's outputs, and the last part may store them otherwise."""
    last = [part for part in parts if part["needed"]][-1]
    for port in (port for port in last["outputs"] if port["tensor"] is not None):
        if port["scale"] is not None:
            yield f"Subtract {port['zero_point']} from the output {port['name']!r}, and multiply by {port['scale']!r}."
        if port["axes"] and port["axes"] != sorted(port["axes"]):
            yield (
                f"The output {port['name']!r} {port['shape']} holds the axes of {port['tensor']} in the order "
                f"{port['axes']}. The steps below speak of {port['tensor']}'s own order."
            )
