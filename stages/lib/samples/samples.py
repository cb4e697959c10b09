"""The samples that `plan` picked, each turned into the inputs of one run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.target import TASK_FUNCTION
from stages.lib.graph.interface import constant_feeds, probe_feeds
from stages.lib.samples.decode import BadSample, decode_arrays, decode_image, fit_to_input, is_array_file
from stages.lib.samples.functions import load_function
from stages.lib.samples.preprocessing import Geometry, ImageInput, chained, crop_region, image_inputs
from stages.lib.step.files import PAIRED, checked_bytes, read_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from stages.lib.step.predictor import Arrays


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

    @property
    def name(self) -> str:
        return str(self.entry.get("path", "the frame"))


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
                return replace(self.from_arrays(checked_bytes(entry)), entry=entry)
            paired = {name: checked_bytes(file) for name, file in entry.get(PAIRED, {}).items()}
            return replace(self.from_image(checked_bytes(entry), entry.get("region"), paired), entry=entry)
        except BadSample as reason:
            raise UserError(f"{entry['path']} cannot be fed to the model: {reason}.") from None

    def from_arrays(self, content: bytes) -> Sample:
        return self._from_feeds(self._bind(decode_arrays(content)))

    def _from_feeds(self, feeds: Arrays) -> Sample:
        height, width = self._first.size if self._first else (1, 1)
        return Sample(feeds, Geometry(width, height))

    def from_image(
        self, content: bytes, region: Sequence[float] | None = None, paired: Mapping[str, bytes] | None = None
    ) -> Sample:
        """`content` is for the first image input, and `paired` holds the other inputs' files, by input name.

        With `region`, a box on the image, the model is given only that part.
        """
        files = {self._first.name if self._first else "": content, **(paired or {})}
        has_alpha = self.preprocess.channels == 4
        images = {name: decode_image(file, self.preprocess.exif, has_alpha) for name, file in files.items()}
        if region is None:
            return self.from_pixels(images)
        size = self._first.size if self._first else None
        crops = {name: crop_region(image, region, size) for name, image in images.items()}
        fed = self.from_pixels({name: part for name, (part, _) in crops.items()})
        return replace(fed, geometry=chained(next(iter(crops.values()))[1], fed.geometry))

    def from_pixels(self, images: Arrays) -> Sample:
        """From decoded images, by the name of the input that takes each."""
        if self._function:
            return self._through_function(self._function, images)
        self._check_all_inputs_are_fed(images)
        fitted = {name: self.images[name].fit(image) for name, image in images.items()}
        pixels = {name: each for name, (each, _) in fitted.items()}
        tensors = {name: self.images[name].normalise(each) for name, each in pixels.items()}
        return Sample(self._constants | tensors, next(iter(fitted.values()))[1], pixels)

    def pixels_of(self, sample: Sample, name: str) -> np.ndarray:
        """The image input `name` as 8-bit pixels, for an artifact that applies `mean` and `std` itself."""
        if name in sample.pixels_by_input:
            return sample.pixels_by_input[name]
        # An array file, or noise, holds the input as it is after normalisation.
        pixels = self.images[name].denormalise(sample.feeds[name])
        if not self.synthetic and not -1 < pixels.min() <= pixels.max() < 256:
            raise UserError(
                f"the artifact takes pixels, and by `preprocess.mean` and `std`, {sample.name} holds pixels from "
                f"{pixels.min():.4g} to {pixels.max():.4g}, not 0 to 255. Set those two as they were when the file "
                "was made."
            )
        return np.rint(pixels).clip(0, 255).astype(np.uint8)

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


class Samples(Feeder):
    def __init__(
        self, plan: dict[str, Any], interface: Mapping[str, Any], preprocess: Preprocess, limit: int | None = None
    ) -> None:
        function = load_function(preprocess.function, plan["functions"]) if preprocess.function else None
        super().__init__(interface, preprocess, function)
        self.plan, self.synthetic = plan, plan["synthetic"]
        self.entries: list[dict[str, Any]] = plan["samples"][:limit]

    @classmethod
    def of(cls, job: Job, which: Literal["calibration", "holdout"], limit: int | None = None) -> "Samples":
        plan = read_json(job.plan_folder / f"{which}.json")
        if which == "calibration" and job.has_task and job.task.function and (entry := job.planned(TASK_FUNCTION)):
            plan["functions"][entry["path"]] = entry
        return cls(plan, read_json(job.graph_folder / "interface.json"), job.preprocess, limit)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Sample]:
        """In order, decoding ahead in threads."""
        return ordered_map(self.load, range(len(self)))

    def load(self, index: int) -> Sample:
        entry = self.entries[index]
        sample = self._from_feeds(probe_feeds(self.interface, index)) if self.synthetic else self.from_entry(entry)
        return replace(sample, index=index, entry=entry)
