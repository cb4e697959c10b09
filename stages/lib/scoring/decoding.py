"""What a task's modules `results` and `porting` are written with. An export runs this, so it imports nothing heavy.

`results` has `results(outputs, geometry, decoding)`, which decodes the outputs for one image, and may have:
- `distance(expected, given)`, for `run.py --check`: 0 if two results are the same, and about 1 if they have nothing in
  common;
- `confidence(outputs, decoding)`: from 0 to 1, how much the model has found. The known image is drawn to raise it.

`porting` has `steps(outputs, decoding)`, which says the decoding in words, for an export's manifest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.declare.task import Task
from stages.lib.scoring.maps import planes
from stages.lib.step.predictor import Arrays

T = TypeVar("T", bound=Task, covariant=True)

TO_IMAGE = (
    "Map x and y back to the image: subtract the padding (or add the crop's offset), and multiply by the image's side "
    "over its resized side."
)
IF_LOGITS = "If any is under -0.5 or over 1.5, they are logits, so take their sigmoid."
RUN_LENGTHS = "run.py prints a mask as COCO's uncompressed RLE: lengths of runs, column by column, starting with zeros."


def first_row(outputs: Arrays, batch: int) -> Arrays:
    """A fixed batch is filled with repeats of one sample, which must count once."""
    if batch == 1:
        return outputs
    return {name: value[:1] if value.shape[:1] == (batch,) else value for name, value in outputs.items()}


def check_names(task: Task, names: list[str]) -> None:
    for name in task.outputs or []:
        if name not in names:
            raise UserError(
                f"task.outputs: the model has no output {name!r}, only {listing(names)}.{suggest(name, names)}"
            )


def only_output(outputs: Arrays, what: str) -> np.ndarray:
    if len(outputs) != 1:
        raise UserError(f"{what} reads one output, and there are {shapes(outputs)}. Name it in `task.outputs`.")
    return next(iter(outputs.values()))


def shapes(outputs: Arrays) -> str:
    return listing(f"{name} {list(value.shape)}" for name, value in outputs.items())


def numbers(value: Any) -> np.ndarray:
    """What a user's function returned, as an array."""
    try:
        return np.asarray(value, dtype=np.float32)
    except (TypeError, ValueError):
        raise UserError(f"task.function returned a {type(value).__name__} where an array of numbers belongs.") from None


@dataclass(frozen=True, kw_only=True)
class Decoding(Generic[T]):
    task: T
    size: tuple[int, int] | None = None
    """The height and width of the model's image input."""
    function: Callable[..., Any] | None = None
    """The user's `task.function`."""
    class_names: Mapping[int, str] = field(default_factory=dict)
    color: str = "rgb"

    @property
    def input_size(self) -> tuple[int, int]:
        if self.size is None:
            raise UserError(f"The task `{self.task.type}` needs a model with an image input. Set `preprocess.layout`.")
        return self.size[0], self.size[1]

    def chosen(self, outputs: Arrays) -> Arrays:
        return {name: outputs[name] for name in self.task.outputs or outputs}

    def call(self, outputs: Arrays) -> Any:
        """Runs `task.function` on copies, which it is free to change."""
        assert self.function is not None
        return self.function({name: value.copy() for name, value in self.chosen(outputs).items()})

    def one_array(self, outputs: Arrays, reader: str) -> np.ndarray:
        """What `task.function` returns, or else the only output. `reader` names who asks, for the message."""
        return numbers(self.call(outputs)) if self.function else only_output(self.chosen(outputs), reader)

    def class_name(self, index: int) -> str:
        own = self.task.names
        return own[index] if 0 <= index < len(own) else self.class_names.get(index, f"class {index}")


def origin(outputs: Arrays, decoding: Decoding, what: str) -> str:
    """Where `what` comes from."""
    chosen = shapes(decoding.chosen(outputs))
    return (
        f"Call {decoding.task.function} on {chosen}. It gives {what}." if decoding.function else f"{chosen} is {what}."
    )


def axes_of(value: np.ndarray, size: tuple[int, int], channel: str) -> str:
    """The order of a map's last axes."""
    view = planes(value, size)
    if view is None or value.ndim == 2:
        return "[row, column]"
    return f"[{channel}, row, column]" if view.shape == value.shape[-3:] else f"[row, column, {channel}]"


def distance_of_values(expected: Any, given: Any) -> float:
    """For any JSON: that of the part that is furthest off. A list of numbers is one part."""
    if isinstance(expected, Mapping) and isinstance(given, Mapping) and expected.keys() == given.keys():
        return max((distance_of_values(expected[key], given[key]) for key in expected), default=0.0)
    if isinstance(expected, list) and isinstance(given, list) and len(expected) == len(given):
        if all(isinstance(each, int | float) for each in (*expected, *given)):
            return relative_error(np.array(expected, float), np.array(given, float))
        return max(map(distance_of_values, expected, given), default=0.0)
    if isinstance(expected, float) and isinstance(given, float):
        return relative_error(np.array(expected), np.array(given))
    return float(expected != given)


def relative_error(expected: np.ndarray, given: np.ndarray) -> float:
    expected, given = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (expected, given))
    return float(np.abs(expected - given).sum() / (max(np.abs(expected).sum(), np.abs(given).sum()) or 1))


def distance_of_keypoints(expected: Sequence[Sequence[float]], given: Sequence[Sequence[float]]) -> float:
    """A point counts by its score, and is wholly wrong when it is off by a quarter of the object's extent."""
    first, second = np.array(expected), np.array(given)
    if first.shape != second.shape:
        return 1.0
    extent = np.ptp(first[:, :2], axis=0).max() + 1
    moved = (4 * np.hypot(*(first - second)[:, :2].T) / extent).clip(max=1)
    weights = np.abs(first[:, 2]) + 1e-9
    return max(float(np.average(moved, weights=weights)), relative_error(first[:, 2], second[:, 2]))
