"""One file's content to the feeds of one run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from stages.lib.core.errors import UserError, listing, suggest
from stages.lib.core.predictor import Arrays
from stages.lib.core.preprocess import Preprocess
from stages.lib.graph.probes import constant_feeds
from stages.lib.samples.arrays import decode_arrays, fit_to_input
from stages.lib.samples.decode import BadSample, decode_image
from stages.lib.samples.resize import Geometry, fit


@dataclass(frozen=True)
class Fed:
    feeds: Arrays
    pixels: np.ndarray | None
    geometry: Geometry


class Feeder:
    """A graph with a fixed batch gets one sample repeated, so padding can neither skew a histogram nor be scored."""

    def __init__(
        self, interface: Mapping[str, Any], preprocess: Preprocess, function: Callable[..., Any] | None = None
    ) -> None:
        self._preprocess, self._function = preprocess, function
        self._image = interface["image"]
        self._inputs = {spec["name"]: spec for spec in interface["inputs"]}
        self._constants = constant_feeds(interface)
        self._unbound = [name for name in self._inputs if name not in self._constants]

    def from_arrays(self, content: bytes) -> Fed:
        return self.from_feeds(self._bind(decode_arrays(content)))

    def from_feeds(self, feeds: Arrays) -> Fed:
        height, width = self._image["size"] if self._image else (1, 1)
        return Fed(feeds, None, Geometry(width, height))

    def from_image(self, content: bytes) -> Fed:
        image = decode_image(content, self._preprocess.exif)
        if self._function:
            return self._through_function(self._function, image)
        self._check_takes_images()
        pixels, geometry = fit(image, self._image["size"], self._preprocess)
        if self._preprocess.color == "gray":
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        elif self._preprocess.color == "bgr":
            pixels = pixels[..., ::-1]
        return Fed({**self._constants, self._image["name"]: self.normalise(pixels)}, pixels, geometry)

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        channels_first = self._image["layout"].endswith("chw")
        spec = self._inputs[self._image["name"]]
        ordered = pixels.transpose(2, 0, 1) if channels_first else pixels
        if np.dtype(spec["dtype"]).kind != "f":
            return fit_to_input(ordered, spec)
        tensor = np.empty(spec["shape"], np.float32)
        tensor[...] = ordered
        per_channel = (-1, 1, 1) if channels_first else (-1,)
        tensor -= np.array(self._preprocess.mean, np.float32).reshape(per_channel)
        tensor /= np.array(self._preprocess.std, np.float32).reshape(per_channel)
        return tensor.astype(spec["dtype"], copy=False)

    def denormalise(self, tensor: np.ndarray) -> np.ndarray:
        """The first row of an image input, as height x width x channels in 0-255. It is not rounded."""
        first = tensor[0] if tensor.ndim == 4 else tensor
        pixels = first.transpose(1, 2, 0) if self._image["layout"].endswith("chw") else first
        if tensor.dtype.kind != "f":
            return pixels
        return pixels * np.array(self._preprocess.std, np.float32) + np.array(self._preprocess.mean, np.float32)

    def _through_function(self, function: Callable[..., Any], image: np.ndarray) -> Fed:
        """Boxes map back as if the function had stretched the image."""
        result = function(image.copy())
        arrays = {
            key: np.asarray(value) for key, value in (result if isinstance(result, dict) else {"": result}).items()
        }
        try:
            if any(array.dtype.kind not in "biuf" for array in arrays.values()):
                raise BadSample("it is not an array of numbers, nor a dict of them")
            feeds = self._bind(arrays)
        except BadSample as reason:
            raise UserError(f"what {self._preprocess.function} returns does not fit: {reason}.") from None
        height, width = image.shape[:2]
        to_height, to_width = self._image["size"] if self._image else (height, width)
        return Fed(feeds, None, Geometry(width, height, (to_width / width, to_height / height)))

    def _bind(self, arrays: Arrays) -> Arrays:
        if len(arrays) == 1 and len(self._unbound) == 1 and not arrays.keys() & self._inputs.keys():
            arrays = {self._unbound[0]: next(iter(arrays.values()))}
        if missing := [name for name in self._unbound if name not in arrays]:
            raise BadSample(
                f"it has no array for the input {missing[0]!r}.{suggest(missing[0], arrays)} "
                "Give each input by name, or a constant value under `inputs`"
            )
        given = {name: fit_to_input(arrays[name], spec) for name, spec in self._inputs.items() if name in arrays}
        return self._constants | given

    def _check_takes_images(self) -> None:
        if self._image is None:
            shapes = listing(f"{name!r} {self._inputs[name]['shape']}" for name in self._unbound)
            raise UserError(
                f"no single input takes an image: those without a value are {shapes}. Give the others a value under "
                "`inputs`, set `preprocess.function`, or use .npy or .npz samples."
            )
        name, channels, color = self._image["name"], self._image["channels"], self._preprocess.color
        for other in self._unbound:
            if other != name:
                spec = self._inputs[other]
                raise UserError(
                    f"the input {other!r} ({spec['dtype']} {spec['shape']}) has no value. "
                    f"Give it one in the model's settings: `inputs: {{{other}: ...}}`."
                )
        if channels != (1 if color == "gray" else 3):
            remedy = {1: "`color: gray`", 3: "`color: rgb` or `bgr`"}.get(channels, "`function`")
            raise UserError(f"the input {name!r} has {channels} channel(s). Under `preprocess`, set {remedy}.")
        scaled = np.any(self._preprocess.mean) or not np.isin(self._preprocess.std, (1, 255)).all()
        if scaled and np.dtype(self._image["dtype"]).kind != "f":
            raise UserError(
                f"the input {name!r} is {self._image['dtype']}, so it takes pixels as they are and the graph "
                "normalises them. Remove `mean` and `std` from `preprocess`."
            )
