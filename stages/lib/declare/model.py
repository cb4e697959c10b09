"""The `models` section."""

from dataclasses import field
from typing import Annotated, Any, Literal

from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.settings import (
    After,
    Count,
    DataPath,
    Expecting,
    Key,
    KeyProblem,
    Limits,
    Section,
    data_path,
    shown,
)
from stages.lib.declare.task import Task

HowMany = Annotated[Count | Literal["all"], Expecting("a whole number above 0, or `all`")]


def _data_paths(value: str | dict[str, str]) -> str | dict[str, str]:
    return data_path(value) if isinstance(value, str) else {name: data_path(path) for name, path in value.items()}


SampleFiles = Annotated[
    str | Annotated[dict[str, str], Limits(min_length=1)],
    Expecting(
        "a folder, a video or a .txt list under data/, or one for each image input, as in {left: data/l, right: data/r}"
    ),
    After(_data_paths),
]


def _numbers(value: Any) -> Any:
    if isinstance(value, list) and value:
        return [_numbers(item) for item in value]
    if isinstance(value, int | float) and abs(value) < 1e300:
        return value
    raise ValueError(f"expected a number or nested lists of numbers, not {shown(value)}.")


def _input(value: Any) -> Any:
    if not isinstance(value, dict):
        return _numbers(value)
    match list(value.items()):
        case [("fixed", fixed)]:
            return {"fixed": _numbers(fixed)}
        case [("from", str())]:
            return value
        case [("range", [low, high])]:
            return {"range": [_numbers(low), _numbers(high)]}
    raise ValueError(
        f"expected {{range: [LOW, HIGH]}}, {{from: OUTPUT}}, {{fixed: VALUE}} or a constant, not {shown(value)}."
    )


class Model(Section):
    onnx: DataPath
    """The float model. Its external data files are found and tracked."""
    unconfirmed: list[Literal["preprocess", "task", "inputs", "images"]] = field(default_factory=list)
    """The keys whose values are only a guess. The model's targets fail until you check them and delete this."""
    images: SampleFiles | None = None
    """Calibration samples: a folder, of any depth, of images, videos or .npy/.npz files; a .txt list; or a video.
    A model with several image inputs takes a folder for each, by input name, and their files are paired by name."""
    samples: HowMany = 256
    """How many to calibrate on, ranked by a hash of `seed` and the file's name. With fewer files, all are used."""
    seed: int = 0
    """Chooses the calibration samples. The holdout does not depend on it."""
    bad_images: Literal["error", "skip"] = "error"
    """`skip` lists and counts the unreadable files, and takes the next in rank."""
    holdout: SampleFiles | None = None
    """Evaluation samples, in the forms of `images`. Absent: a fifth of `images`, kept out of calibration."""
    holdout_samples: HowMany = 1000
    """How many to evaluate on."""
    labels: Annotated[str, After(lambda text: text if text == "folders" else data_path(text))] | None = None
    """The holdout's labels: COCO JSON, CSV, a data.yaml, a folder with a file for each image, or `folders`."""
    preprocess: Preprocess = field(default_factory=Preprocess)
    """From an image to the input. Layout, type and batch size are read off the graph."""
    inputs: dict[str, Annotated[Any, After(_input)]] = field(default_factory=dict)
    """For each input that is no image: `{range: [LOW, HIGH]}`, `{from: OUTPUT}` for a state that is fed back,
    `{fixed: VALUE}` to build it in, or a constant."""
    open_axes: list[Literal["batch", "height", "width"]] = field(default_factory=list)
    """The dynamic axes that stay open in ONNX artifacts. Any other is fixed, and so is every axis for other targets."""
    function_files: list[DataPath] = field(default_factory=list)
    """Files and folders that your functions read by a computed name. Imports and names that are spelt out are found."""
    task: Task
    """What the outputs mean, which decides the metrics."""

    @property
    def image_inputs(self) -> list[str]:
        """The inputs that `images` or `holdout` names. Labels describe the first one's images."""
        return next((list(each) for each in (self.images, self.holdout) if isinstance(each, dict)), [])

    def validate(self) -> None:
        if isinstance(self.holdout, dict) and set(self.holdout) != set(self.image_inputs):
            raise KeyProblem("holdout", f"name the same inputs as `images` does: {', '.join(self.image_inputs)}.")
        if both := [name for name in self.image_inputs if name in self.inputs]:
            raise KeyProblem(("inputs", both[0]), "this input also has a folder of images. Remove one of the two.")
        if self.labels and not (self.images or self.holdout):
            raise KeyProblem("labels", "there are no images for these labels. Set `holdout`.")
        if self.labels and not self.task.takes_labels():
            raise KeyProblem("labels", f"the task `{self.task.type}` uses no labels. Set `task.type` to one that does.")

    def functions(self) -> dict[Key, str]:
        """The user's Python files, by the key that names each."""
        named: dict[Key, str | None] = {
            ("preprocess", "function"): self.preprocess.function,
            ("task", "function"): self.task.function,
            ("task", "metric"): self.task.metric,
        }
        return {key: spec.rpartition(":")[0] for key, spec in named.items() if spec}

    def files(self) -> dict[Key, str]:
        labels = None if self.labels == "folders" else self.labels
        named = {"onnx": self.onnx, "images": self.images, "holdout": self.holdout, "labels": labels}
        found: dict[Key, str] = {}
        for key, paths in named.items():
            if isinstance(paths, dict):
                found |= {(key, name): path for name, path in paths.items()}
            elif paths:
                found[(key,)] = paths
        return found | self.functions() | {("function_files", i): path for i, path in enumerate(self.function_files)}
