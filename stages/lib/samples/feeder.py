"""Turns a planned sample, a file or a frame into the inputs of one run. An export runs this too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.declare.preprocess import Preprocess
from stages.lib.graph.interface import constant_feeds
from stages.lib.samples.clips import read_frame
from stages.lib.samples.decode import BadSample, decode_arrays, decode_image, fit_to_input, is_array_file
from stages.lib.samples.preprocessing import Geometry, ImageInput, chained, crop_region, image_inputs, in_8_bits
from stages.lib.step.files import FRAME, PAIRED, checked_bytes
from stages.lib.step.predictor import Arrays

# In an entry: the values of the inputs that have a `range`.
INPUTS = "inputs"


@dataclass(frozen=True)
class Sample:
    feeds: Arrays
    """Every input of the prepared graph. A fixed batch is filled with repeats, so only row 0 counts."""
    geometry: Geometry
    """Of the first image input."""
    pixels_by_input: Arrays = field(default_factory=dict)
    """Each image input as height x width x channels, before `mean` and `std`, if edgekiln did the preprocessing."""
    index: int = 0
    entry: Mapping[str, Any] = field(default_factory=dict)
    """As the plan lists it, with its labels."""
    before_gray: Arrays = field(default_factory=dict)
    """The RGB pixels of each input that is gray."""

    @property
    def name(self) -> str:
        return str(self.entry.get("path", "the frame")) + (f"#{self.entry[FRAME]}" if FRAME in self.entry else "")


class Feeder:
    """A graph with a fixed batch gets one sample repeated, so padding can neither skew a histogram nor be scored."""

    synthetic = False
    """The model has no images, so its samples are seeded noise. That can check a conversion, but not calibrate one."""

    def __init__(
        self, interface: Mapping[str, Any], preprocess: Preprocess, function: Callable[..., Any] | None = None
    ) -> None:
        self.interface, self.preprocess, self._function = interface, preprocess, function
        self.images = image_inputs(interface, preprocess)
        self._first: ImageInput | None = next(iter(self.images.values()), None)
        self._inputs = {spec["name"]: spec for spec in interface["inputs"]}
        self._constants = constant_feeds(interface)
        self._without_value = [name for name in self._inputs if name not in self._constants]

    def from_entry(self, entry: Mapping[str, Any]) -> Sample:
        """`entry` is a sample as a plan lists it."""
        try:
            if is_array_file(entry["path"]):
                sample = self.from_arrays(checked_bytes(entry), entry.get(INPUTS, {}))
            else:
                files = {self._first.name if self._first else "": entry, **entry.get(PAIRED, {})}
                images = {name: self._decoded(file) for name, file in files.items()}
                sample = self.with_inputs(self.from_pixels(images, entry.get("region")), entry.get(INPUTS, {}))
        except BadSample as reason:
            raise UserError(f"{entry['path']} cannot be fed to the model: {reason}.") from None
        return replace(sample, entry=entry)

    def _decoded(self, file: Mapping[str, Any]) -> np.ndarray:
        exif, has_alpha = self.preprocess.exif, self.preprocess.channels == 4
        if FRAME in file:
            return read_frame(file, exif, has_alpha)
        return decode_image(checked_bytes(file), exif, has_alpha, self.preprocess.white)

    def with_inputs(self, sample: Sample, values: Mapping[str, Any]) -> Sample:
        """With these values for inputs that have a `range`."""
        return replace(sample, feeds=sample.feeds | self._in_range(values))

    def _in_range(self, values: Mapping[str, Any]) -> Arrays:
        ranged, found = {name: spec for name, spec in self._inputs.items() if "range" in spec}, {}
        for name, value in values.items():
            if name not in ranged:
                raise UserError(f"the model has no input {name!r} with a `range`.{suggest(name, ranged)}")
            low, high = ranged[name]["range"]
            try:
                found[name] = np.array(np.broadcast_to(value, ranged[name]["shape"]), ranged[name]["dtype"])
                is_inside = np.all((np.float32(low) <= np.float32(value)) & (np.float32(value) <= np.float32(high)))
            except (ValueError, TypeError, OverflowError):
                is_inside = np.False_
            if not is_inside:
                raise UserError(
                    f"{name!r} was calibrated and scored from {low} to {high}, and not for {str(value)[:60]}."
                )
        return found

    def from_arrays(self, content: bytes, values: Mapping[str, Any] | None = None) -> Sample:
        """What the file holds takes the place of `values`."""
        arrays = decode_arrays(content)
        ranged = self._in_range({name: each for name, each in (values or {}).items() if name not in arrays})
        return self._from_feeds(self._bind(arrays) | ranged)

    def _from_feeds(self, feeds: Arrays) -> Sample:
        height, width = self._first.size if self._first else (1, 1)
        return Sample(feeds, Geometry(width, height))

    def from_pixels(self, images: Arrays, region: Sequence[float] | None = None) -> Sample:
        """From decoded images, by the name of the input that takes each. With `region`, from that box on them alone."""
        if region is not None:
            size = self._first.size if self._first else None
            crops = {name: crop_region(image, region, size) for name, image in images.items()}
            fed = self.from_pixels({name: part for name, (part, _) in crops.items()})
            return replace(fed, geometry=chained(next(iter(crops.values()))[1], fed.geometry))
        if self._function:
            return self._through_function(self._function, images)
        self._check_all_inputs_are_fed(images)
        fitted = {name: self.images[name].fit(image) for name, image in images.items()}
        pixels = {name: self.images[name].in_color(each) for name, (each, _) in fitted.items()}
        rgb = {name: each for name, (each, _) in fitted.items() if self.images[name].color == "gray"}
        tensors = {name: self.images[name].normalise(each) for name, each in pixels.items()}
        return Sample(self._constants | tensors, next(iter(fitted.values()))[1], pixels, before_gray=rgb)

    def pixels_for(self, sample: Sample, provenance: Mapping[str, Any]) -> Arrays:
        """The inputs that an artifact takes as pixels, as its `Predictor` is given them."""
        found = {name: self.pixels_of(sample, name) for name in provenance.get("pixel_inputs", ())}
        for name in provenance.get("rgb_inputs", ()):
            rgb = sample.before_gray.get(name)
            found[name] = self.images[name].as_rgb(self.pixels_of(sample, name) if rgb is None else in_8_bits(rgb))
        return found

    def pixels_of(self, sample: Sample, name: str) -> np.ndarray:
        """The image input `name` as 8-bit pixels, for an artifact that applies `mean` and `std` itself."""
        if (pixels := sample.pixels_by_input.get(name)) is not None:
            return in_8_bits(pixels)
        # An array file, or noise, holds the input as it is after normalisation.
        pixels = self.images[name].denormalise(sample.feeds[name])
        if not self.synthetic and not -1 < pixels.min() <= pixels.max() < 256:
            raise UserError(
                f"the artifact takes pixels, and by `preprocess.mean` and `std`, {sample.name} holds pixels from "
                f"{pixels.min():.4g} to {pixels.max():.4g}, not 0 to 255. Set those two as they were when the file "
                "was made."
            )
        return in_8_bits(pixels)

    def _through_function(self, function: Callable[..., Any], images: Arrays) -> Sample:
        """Boxes map back as if the function had stretched the image."""
        first = next(iter(images.values()))
        try:
            result = function({name: each.copy() for name, each in images.items()} if len(images) > 1 else first.copy())
            feeds = self._bind(_arrays_of(result))
        except BadSample as reason:
            problem = f"what {self.preprocess.function} returns does not fit: {reason}."
            raise UserError(problem + self._four_channel_hint()) from None
        except UserError as error:
            raise type(error)(f"{error}{self._four_channel_hint()}") from None
        height, width = first.shape[:2]
        to_height, to_width = self._first.size if self._first else (height, width)
        return Sample(feeds, Geometry(width, height, (to_width / width, to_height / height)))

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
        if self.preprocess.channels == 4 or not any(len(each) > 2 and 4 in (each[-3], each[-1]) for each in shapes):
            return ""
        return " Images are read with three channels. To read the fourth too, set `preprocess.color: rgba`."


def _arrays_of(result: object) -> Arrays:
    arrays = {key: np.asarray(value) for key, value in (result if isinstance(result, dict) else {"": result}).items()}
    if any(array.dtype.kind not in "biuf" for array in arrays.values()):
        raise BadSample("it is not an array of numbers, nor a dict of them")
    return arrays
