"""What `plan` is told: the model's own keys, and what its targets ask for."""

from typing import Literal

from stages.lib.declare.settings import Section
from stages.lib.declare.target import NamedFile, SampleMinimum


class PlanSettings(Section):
    onnx: str
    images: str | dict[str, str] | None
    samples: int | Literal["all"]
    seed: int
    bad_images: Literal["error", "skip"]
    holdout: str | dict[str, str] | None
    holdout_samples: int | Literal["all"]
    labels: str | None
    image_inputs: list[str]
    exif: bool
    white: float | None
    in_order: bool
    """Whether the model has a state, and so takes frames in order."""
    alpha: bool
    """Whether the model reads a fourth channel."""
    functions: dict[str, str]
    """The user's Python files, by the key that names each, such as `preprocess.function`."""
    function_files: list[str]
    exported_functions: list[str]
    """Those that an export calls, as `FILE.py:NAME`."""
    all_samples: dict[str, str]
    """If there are any such functions: every model's `images` and `holdout`, by key. An export holds none of them."""
    all_labels: dict[str, str]
    files: dict[str, dict[str, NamedFile]]
    """By target, then by key."""
    holds_names: dict[str, bool]
    """By target: whether its artifact holds the labels' class names."""
    sample_minimums: dict[str, SampleMinimum]
