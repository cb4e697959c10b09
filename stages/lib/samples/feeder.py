"""Turns the content of a sample's files into the inputs of one run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.declare.preprocess import Preprocess
from stages.lib.graph.probes import constant_feeds
from stages.lib.samples.arrays import decode_arrays, fit_to_input
from stages.lib.samples.decode import BadSample, decode_image
from stages.lib.samples.image_input import ImageInput, image_inputs
from stages.lib.samples.regions import chained, crop_region
from stages.lib.samples.resize import Geometry
from stages.lib.step.predictor import Arrays


@dataclass(frozen=True)
class Fed:
    feeds: Arrays
    pixels_by_input: Arrays
    """Each image input before `mean` and `std`. Empty unless edgekiln did the preprocessing."""
    geometry: Geometry
    """Of the first image input."""

    @property
    def pixels(self) -> np.ndarray | None:
        return next(iter(self.pixels_by_input.values()), None)


class Feeder:
    """A graph with a fixed batch gets one sample repeated, so padding can neither skew a histogram nor be scored."""

    def __init__(
        self, interface: Mapping[str, Any], preprocess: Preprocess, function: Callable[..., Any] | None = None
    ) -> None:
        self._preprocess, self._function = preprocess, function
        self.images = image_inputs(interface, preprocess)
        self._first: ImageInput | None = next(iter(self.images.values()), None)
        self._inputs = {spec["name"]: spec for spec in interface["inputs"]}
        self._constants = constant_feeds(interface)
        self._without_value = [name for name in self._inputs if name not in self._constants]

    def from_arrays(self, content: bytes) -> Fed:
        return self.from_feeds(self._bind(decode_arrays(content)))

    def from_feeds(self, feeds: Arrays) -> Fed:
        height, width = self._first.size if self._first else (1, 1)
        return Fed(feeds, {}, Geometry(width, height))

    def from_image(
        self, content: bytes, region: Sequence[float] | None = None, paired: Mapping[str, bytes] | None = None
    ) -> Fed:
        """`content` is for the first image input, and `paired` holds the other inputs' files, by input name.

        With `region`, a box on the image, the model is given only that part.
        """
        files = {self._first.name if self._first else "": content, **(paired or {})}
        has_alpha = self._preprocess.channels == 4
        images = {name: decode_image(file, self._preprocess.exif, has_alpha) for name, file in files.items()}
        if region is None:
            return self.from_pixels(images)
        size = self._first.size if self._first else None
        crops = {name: crop_region(image, region, size) for name, image in images.items()}
        fed = self.from_pixels({name: part for name, (part, _) in crops.items()})
        return replace(fed, geometry=chained(next(iter(crops.values()))[1], fed.geometry))

    def from_pixels(self, images: Arrays) -> Fed:
        if self._function:
            return self._through_function(self._function, images)
        self._check_all_inputs_are_fed(images)
        fitted = {name: self.images[name].fit(image) for name, image in images.items()}
        pixels = {name: each for name, (each, _) in fitted.items()}
        tensors = {name: self.images[name].normalise(each) for name, each in pixels.items()}
        return Fed(self._constants | tensors, pixels, next(iter(fitted.values()))[1])

    def _through_function(self, function: Callable[..., Any], images: Arrays) -> Fed:
        """Boxes map back as if the function had stretched the image."""
        first = next(iter(images.values()))
        try:
            result = function({name: each.copy() for name, each in images.items()} if len(images) > 1 else first.copy())
            feeds = self._bind(_arrays_of(result))
        except BadSample as reason:
            problem = f"what {self._preprocess.function} returns does not fit: {reason}."
            raise UserError(problem + self._four_channel_hint()) from None
        except UserError as error:
            raise type(error)(f"{error}{self._four_channel_hint()}") from None
        height, width = first.shape[:2]
        to_height, to_width = self._first.size if self._first else (height, width)
        return Fed(feeds, {}, Geometry(width, height, (to_width / width, to_height / height)))

    def _bind(self, arrays: Arrays) -> Arrays:
        """A single array needs no name if only one input has no value."""
        if len(arrays) == 1 and len(self._without_value) == 1 and not arrays.keys() & self._inputs.keys():
            arrays = {self._without_value[0]: next(iter(arrays.values()))}
        if missing := [name for name in self._without_value if name not in arrays]:
            raise BadSample(
                f"it has no array for the input {missing[0]!r}.{suggest(missing[0], arrays)} "
                "Give each input by name, or a constant value under `inputs`"
            )
        given = {name: fit_to_input(arrays[name], spec) for name, spec in self._inputs.items() if name in arrays}
        return self._constants | given

    def _check_all_inputs_are_fed(self, images: Arrays) -> None:
        if not (unfed := [name for name in self._without_value if name not in images]):
            return
        shapes = listing(f"{name!r} {self._inputs[name]['shape']}" for name in self._without_value)
        could_be_images = [name for name in self._without_value if len(self._inputs[name]["shape"]) in (3, 4)]
        if len(could_be_images) > len(images):
            folders = ", ".join(f"{name}: FOLDER" for name in could_be_images)
            raise UserError(
                f"no single input takes an image: those without a value are {shapes}. If each takes an image, give "
                f"`images` and `holdout` a folder for each: `{{{folders}}}`. Otherwise give the others a value under "
                "`inputs`, set `preprocess.function`, or use .npy or .npz samples."
            )
        if self._first is None:
            raise UserError(
                f"no single input takes an image: those without a value are {shapes}.{self._four_channel_hint()} "
                "Otherwise set `preprocess.function`, or use .npy or .npz samples."
            )
        spec = self._inputs[unfed[0]]
        raise UserError(
            f"the input {unfed[0]!r} ({spec['dtype']} {spec['shape']}) has no value. "
            f"Give it one in the model's settings: `inputs: {{{unfed[0]}: ...}}`."
        )

    def _four_channel_hint(self) -> str:
        shapes = (self._inputs[name]["shape"] for name in self._without_value)
        if self._preprocess.channels == 4 or not any(len(each) > 2 and 4 in (each[-3], each[-1]) for each in shapes):
            return ""
        return " Images are read with three channels. To read the fourth too, set `preprocess.color: rgba`."


def _arrays_of(result: object) -> Arrays:
    arrays = {key: np.asarray(value) for key, value in (result if isinstance(result, dict) else {"": result}).items()}
    if any(array.dtype.kind not in "biuf" for array in arrays.values()):
        raise BadSample("it is not an array of numbers, nor a dict of them")
    return arrays
