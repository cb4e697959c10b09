"""The `models` section."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from stages.lib.core.settings import Count, DataPath, Function, Key, KeyProblem, Section, data_path, expecting, shown
from stages.tasks.detection.settings import Task

MAX_SIDE = 16384

Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]
Size = Annotated[
    list[Side], Field(min_length=2, max_length=2), expecting(f"[height, width], each from 1 to {MAX_SIDE}")
]
PerChannel = Annotated[
    float | Annotated[list[float], Field(min_length=1)], expecting("a number, or a list with one a channel")
]
HowMany = Annotated[Count | Literal["all"], expecting("a whole number above 0, or `all`")]


def _numbers(value: Any) -> Any:
    if isinstance(value, list) and value:
        return [_numbers(item) for item in value]
    if isinstance(value, int | float) and abs(value) < 1e300:
        return value
    raise ValueError(f"expected a number or nested lists of numbers, not {shown(value)}.")


class Preprocess(Section):
    resize: Literal["stretch", "letterbox", "crop"] = "stretch"
    """Fit the image to the input: stretch it, scale and pad it, or scale it and take the middle."""
    size: Size | None = None
    """Height and width. Needed only where the graph leaves them open."""
    short_side: Side | None = None
    """For `crop`: the length that the short side is scaled to first. Absent: just enough to cover the input."""
    align: Literal["center", "top-left"] = "center"
    """For `letterbox`: where the image lies."""
    pad: Annotated[int, Field(ge=0, le=255)] = 114
    """For `letterbox`: the grey level of the padding."""
    interpolation: Literal[
        "nearest", "linear", "area", "cubic", "lanczos", "pil-bilinear", "pil-bicubic", "pil-lanczos"
    ] = "linear"
    """OpenCV's filters, or with `pil-` Pillow's, which torchvision and timm use."""
    color: Literal["rgb", "bgr", "gray"] = "rgb"
    """The channels that the model expects."""
    mean: PerChannel = 0.0
    """The input is (pixel - mean) / std, with pixels in 0-255, in the order of `color`."""
    std: PerChannel = 255.0
    """See `mean`. An input of integers takes the pixels as they are."""
    exif: bool = True
    """Turn a photo upright by its EXIF orientation."""
    layout: Literal["nchw", "nhwc", "chw", "hwc"] | None = None
    """The order of the input's axes, where the graph leaves a doubt."""
    function: Function | None = None
    """`FILE.py:NAME`, in place of the keys above: from an RGB uint8 array to the input, or to a dict of inputs."""

    @field_validator("layout", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _keys_fit_together(self) -> "Preprocess":
        for resize, keys in (("crop", ["short_side"]), ("letterbox", ["align", "pad"])):
            if self.resize != resize and (idle := self.changed(*keys)):
                raise KeyProblem(idle[0], f"this applies only to `resize: {resize}`. Set that, or remove this key.")
        if self.function and (idle := self.changed("resize", "interpolation", "mean", "std")):
            raise KeyProblem(idle[0], "`function` does all the preprocessing, so this would be ignored. Remove one.")
        channels = 1 if self.color == "gray" else 3
        for key, value in (("mean", self.mean), ("std", self.std)):
            if isinstance(value, list) and len(value) not in (1, channels):
                raise KeyProblem(key, f"`color: {self.color}` has {channels} channel(s), and this has {len(value)}.")
        if 0 in (self.std if isinstance(self.std, list) else [self.std]):
            raise KeyProblem("std", "pixels are divided by this, so it cannot be 0. Use 1 to leave them as they are.")
        return self

    def warnings(self) -> list[tuple[Key, str]]:
        std = self.std if isinstance(self.std, list) else [self.std]
        if max(std) < 1:
            return [
                (("std",), "`mean` and `std` apply to pixels in 0-255. If these are for 0-1, multiply both by 255.")
            ]
        return []


class Model(Section):
    onnx: DataPath
    """The float model. Its external data files are found and tracked."""
    images: DataPath | None = None
    """Calibration samples: a folder, of any depth, of images or .npy/.npz files, or a .txt list of files."""
    samples: HowMany = 256
    """How many to calibrate on, ranked by a hash of `seed` and the file's name. With fewer files, all are used."""
    seed: int = 0
    """Chooses the calibration samples. The holdout does not depend on it."""
    bad_images: Literal["error", "skip"] = "error"
    """`skip` lists and counts the unreadable files, and takes the next in rank."""
    holdout: DataPath | None = None
    """Evaluation samples, in the forms of `images`. Absent: a fifth of `images`, kept out of calibration."""
    holdout_samples: HowMany = 1000
    """How many to evaluate on."""
    labels: Annotated[str, AfterValidator(lambda text: text if text == "folders" else data_path(text))] | None = None
    """The holdout's labels: COCO JSON, CSV (file, class index), a folder of YOLO .txt files, or `folders`."""
    preprocess: Preprocess = Preprocess()
    """From an image to the input. Layout, type and batch size are read off the graph."""
    inputs: dict[str, Annotated[Any, AfterValidator(_numbers)]] = Field(default_factory=dict)
    """Constant values for the inputs that are not the image."""
    task: Task = Field(default_factory=Task)
    """What the outputs mean, which decides the metrics."""

    @model_validator(mode="after")
    def _labels_have_a_use(self) -> "Model":
        if self.labels and not (self.images or self.holdout):
            raise KeyProblem("labels", "there are no images for these labels. Set `holdout`.")
        if self.labels and self.task.type not in ("classification", "detection"):
            raise KeyProblem(
                "labels", f"the task `{self.task.type}` uses no labels. Set `task.type` to classification or detection."
            )
        return self

    def functions(self) -> dict[Key, str]:
        """The user's Python files, by the key that names each."""
        named = {"preprocess": self.preprocess.function, "task": self.task.function}
        return {(key, "function"): spec.rpartition(":")[0] for key, spec in named.items() if spec}

    def files(self) -> dict[Key, str]:
        labels = None if self.labels == "folders" else self.labels
        named = {"onnx": self.onnx, "images": self.images, "holdout": self.holdout, "labels": labels}
        return {(key,): path for key, path in named.items() if path} | self.functions()
