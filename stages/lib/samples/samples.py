"""The samples that `plan` picked, ready to feed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.target import TASK_FUNCTION
from stages.lib.graph.probes import probe_feeds
from stages.lib.samples.arrays import is_array_file
from stages.lib.samples.decode import BadSample
from stages.lib.samples.feeder import Fed, Feeder
from stages.lib.samples.functions import load_function
from stages.lib.samples.resize import Geometry
from stages.lib.step.files import PAIRED, checked_bytes, read_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from stages.lib.step.predictor import Arrays


@dataclass(frozen=True)
class Sample:
    index: int
    entry: Mapping[str, Any]
    """As the plan lists it, with its labels."""
    feeds: Arrays
    """Every input of the prepared graph. A fixed batch is filled with repeats, so only row 0 counts."""
    pixels: np.ndarray | None
    """Height x width x channels in 0-255, before `mean` and `std`. None unless edgekiln did the preprocessing."""
    geometry: Geometry
    pixels_by_input: Arrays = field(default_factory=dict)
    """The same for every image input. `pixels` and `geometry` are the first one's."""

    @property
    def name(self) -> str:
        return str(self.entry["path"])


class Samples:
    def __init__(
        self,
        plan: dict[str, Any],
        interface: Mapping[str, Any],
        preprocess: Preprocess,
        limit: int | None = None,
        function: Callable[..., Any] | None = None,
    ) -> None:
        """`function` is `preprocess.function`, if that is not to be loaded from the plan."""
        self.plan, self.interface, self.preprocess = plan, interface, preprocess
        self.entries: list[dict[str, Any]] = plan["samples"][:limit]
        if preprocess.function and function is None:
            function = load_function(preprocess.function, plan["functions"])
        self._feeder = Feeder(interface, preprocess, function)
        self.images = self._feeder.images

    @classmethod
    def of(cls, job: Job, which: Literal["calibration", "holdout"], limit: int | None = None) -> "Samples":
        plan = read_json(job.plan_folder / f"{which}.json")
        if which == "calibration" and job.has_task and job.task.function and (entry := job.planned(TASK_FUNCTION)):
            plan["functions"][entry["path"]] = entry
        return cls(plan, read_json(job.graph_folder / "interface.json"), job.preprocess, limit)

    @property
    def synthetic(self) -> bool:
        """The model has no images, so these are seeded noise. It can check a conversion, but not calibrate one."""
        return bool(self.plan["synthetic"])

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Sample]:
        """In order, decoding ahead in threads."""
        return ordered_map(self.load, range(len(self)))

    def load(self, index: int) -> Sample:
        fed = self._feed(index)
        return Sample(index, self.entries[index], fed.feeds, fed.pixels, fed.geometry, fed.pixels_by_input)

    def of_frames(self, frames: Arrays) -> Sample:
        """From decoded images, by the name of the input that takes each."""
        fed = self._feeder.from_pixels(frames)
        return Sample(0, {"path": "the frame"}, fed.feeds, fed.pixels, fed.geometry, fed.pixels_by_input)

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

    def normalise(self, pixels: np.ndarray, name: str) -> np.ndarray:
        return self.images[name].normalise(pixels)

    def _feed(self, index: int) -> Fed:
        if self.synthetic:
            return self._feeder.from_feeds(probe_feeds(self.interface, index))
        entry = self.entries[index]
        try:
            if is_array_file(entry["path"]):
                return self._feeder.from_arrays(checked_bytes(entry))
            paired = {name: checked_bytes(file) for name, file in entry.get(PAIRED, {}).items()}
            return self._feeder.from_image(checked_bytes(entry), entry.get("region"), paired)
        except BadSample as reason:
            raise UserError(f"{entry['path']} cannot be fed to the model: {reason}.") from None
