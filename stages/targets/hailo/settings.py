"""The `hailo` section, and how many calibration images each optimization level needs."""

import re
from dataclasses import field
from typing import Annotated, Literal

from stages.lib.declare.errors import suggest
from stages.lib.declare.settings import (
    After,
    Before,
    Count,
    DataPath,
    Expecting,
    Fraction,
    KeyProblem,
    Limits,
    Section,
    project_path,
    shown,
)
from stages.lib.declare.target import Cut, SampleMinimum, TargetSettings

# Newer chips are let through, with a warning.
KNOWN_CHIPS = ("hailo8", "hailo8l", "hailo8r", "hailo10h", "hailo10p", "hailo12l", "hailo15h", "hailo15l", "hailo15m")
# These change the network or its weights, which is too late once it is optimized.
_OPTIMIZING_COMMANDS = (
    r"normalization|input_conversion|resize|change_output_activation|(nms|logits)_(postprocess|layer)"
    r"|set_seed|model_optimization_\w+|\w*quantization_\w+"
)


Anchors = Annotated[list[Annotated[float, Limits(gt=0)]], Limits(min_length=2)]
Effort = Annotated[
    Literal[0, 1, 2, "max"],
    Before(lambda value: str(value) if isinstance(value, bool) else value),
    Expecting("0, 1, 2 or `max`"),
]
# By level: the fewest images accepted, and the fewest accepted without a warning. With too few the compiler still
# succeeds, and the HEF is merely wrong.
FEWEST_IMAGES = {0: 1, 1: 1, 2: 256, 3: 256, 4: 1024}
ADVISED_IMAGES = {0: 64, 1: 64, 2: 1024, 3: 256, 4: 1024}


def _under_vendor(text: str) -> str:
    path = project_path(text)
    if not (path.startswith("vendor/") and path.endswith(".whl")):
        raise ValueError(
            f"{shown(text)} is not a .whl file under vendor/. The wheel is licensed to you alone, "
            "and that folder is kept out of git and DVC. Move it there."
        )
    return path


def _digest(text: str, command: str) -> str:
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError(f"expected the 64 hexadecimal digits that {command} prints, not {shown(text)}.")
    return digest


def _image_id(text: str) -> str:
    return "sha256:" + _digest(text, "`docker image inspect -f '{{.Id}}' NAME`")


def _a_chip(text: str) -> str:
    arch = re.sub(r"[-_ ]", "", text.lower())
    if arch in ("hailo10", "hailo15") or not re.fullmatch(r"hailo(8|[1-9]\d)[a-z]?", arch):
        near = suggest(arch, KNOWN_CHIPS) or f" Some that exist: {', '.join(KNOWN_CHIPS)}."
        raise ValueError(f"{shown(text)} is not a Hailo chip.{near}")
    return arch


def _for_the_compiler(commands: list[str]) -> list[str]:
    for command in commands:
        if not re.fullmatch(r"[^()]*\w\s*\(.*\)", command.strip(), re.DOTALL):
            raise ValueError(f"{shown(command)} is not a whole command. Put quotes around one that holds a comma.")
        if found := re.search(rf"\b({_OPTIMIZING_COMMANDS})\s*\(", command):
            raise ValueError(f"`{found[1]}` acts while optimizing, so it belongs in the `script` file.")
    return [command.strip() for command in commands]


class Sdk(Section):
    wheel: Annotated[str, After(_under_vendor)] | None = None
    """The Dataflow Compiler's wheel, under vendor/, which git and DVC ignore."""
    sha256: Annotated[str, After(lambda text: _digest(text, "`sha256sum WHEEL`"))] | None = None
    """The wheel's SHA-256."""
    image: Annotated[str, After(_image_id)] | None = None
    """In place of a wheel: the id (`sha256:...`) of Hailo's ready-made suite image, once loaded into Docker."""

    def validate(self) -> None:
        if self.image and (extra := self.changed("wheel", "sha256")):
            raise KeyProblem(extra[0], "`image` already holds a compiler. Remove one of the two.")


class NmsSettings(Section):
    meta_arch: Literal["yolov5", "yolov8", "yolox"]
    """How the body's outputs are decoded. YOLOv7 is `yolov5`; YOLOv9 and YOLO11 are `yolov8`."""
    score_threshold: Fraction = 0.25
    """The lowest score kept. It is fixed in the HEF."""
    iou_threshold: Fraction = 0.7
    """The overlap at which a box is dropped, within a class."""
    max_per_class: Count = 100
    """The most boxes kept for a class."""
    anchors: Annotated[list[Anchors], Limits(min_length=1)] | None = None
    """For `yolov5`: widths and heights in pixels, as one flat list for each scale. Absent: the task's, or read off
    the graph."""

    def validate(self) -> None:
        if self.anchors and self.meta_arch != "yolov5":
            raise KeyProblem("anchors", f"`{self.meta_arch}` has no anchors. Remove this key.")
        if any(len(scale) % 2 for scale in self.anchors or []):
            raise KeyProblem("anchors", "each list holds pairs of width and height, so its length must be even.")


class HailoSettings(TargetSettings):
    arch: Annotated[str, After(_a_chip)]
    """The chip, such as hailo8, hailo8l, hailo10h or hailo15h. It chooses the toolchain."""
    sdk: Sdk = field(default_factory=Sdk)
    """Your copy of Hailo's Dataflow Compiler. Needed to build, but not to `dvc pull`."""
    cut: Cut | None = field(default_factory=lambda: Cut(outputs="auto"))
    """What goes on the chip; `null` for the whole graph. The rest ships beside it, as head.onnx and tail.onnx."""
    optimization_level: Annotated[int, Limits(ge=0, le=4)] = 1
    """0 equalizes, 1 also corrects biases, 2 fine-tunes, 3 and 4 use AdaRound. From 2 on, use a GPU."""
    compression_level: Annotated[int, Limits(ge=0, le=5)] = 0
    """Above 0, a growing share of the weights gets 4 bits."""
    batch_size: Count = 8
    """Images in a batch while optimizing. Lower it if memory runs out."""
    normalize_on_chip: bool = True
    """The HEF applies `mean` and `std` itself, and so takes raw pixels."""
    nms: NmsSettings | None = None
    """Put box decoding and NMS in the HEF, in place of tail.onnx."""
    script: DataPath | None = None
    """Model script commands, appended to the generated ones."""
    compiler_optimization_level: Effort | None = None
    """How hard the compiler searches for more frames a second: 0, 1, 2 or `max`. Absent: its default."""
    compile_commands: Annotated[list[str], After(_for_the_compiler)] = field(default_factory=list)
    """Model script commands for the compiler alone, such as `allocator_param(...)`. A change only compiles again."""
    gpu: bool = False
    """Give the optimizer and the emulator this machine's NVIDIA GPU."""
    hailo_onnx: bool = False
    """Also write model.onnx, the HEF wrapped for Nx AI Cloud. Only for hailo8 and hailo8l."""
    holdout_samples: Count | None = None
    """Score only the first of the model's holdout samples, since the emulator is slow. Absent: all of them."""

    def validate(self) -> None:
        if self.hailo_onnx and self.arch not in ("hailo8", "hailo8l"):
            raise KeyProblem("hailo_onnx", f"Nx AI Cloud takes only hailo8 and hailo8l, not {self.arch}. Use the HEF.")


def sample_minimum(level: int, model: str, target: str) -> SampleMinimum | None:
    if FEWEST_IMAGES[level] == 1:
        return None
    remedy = f"{_get_more(model)}, or lower `hailo.{target}.optimization_level`."
    return SampleMinimum(count=FEWEST_IMAGES[level], reason=f"optimization level {level}", remedy=remedy)


def too_few_images(count: int, level: int, model: str) -> str | None:
    """A warning, if the level takes this many but expects more."""
    if count >= (advised := ADVISED_IMAGES[level]):
        return None
    return f"{count} images are few for optimization level {level}, which expects {advised}. {_get_more(model)}."


def levels_short_of_images(count: int) -> list[str]:
    """Warnings for a folder of images that has no target yet."""
    found = []
    if count < ADVISED_IMAGES[0]:
        found.append(f"{count} images are few for any optimization level. Use at least {ADVISED_IMAGES[0]}.")
    if refused := [level for level, fewest in FEWEST_IMAGES.items() if count < fewest]:
        first = refused[0]
        found.append(
            f"{count} images allow optimization levels up to {first - 1}; {first} needs {FEWEST_IMAGES[first]}."
        )
    return found


def _get_more(model: str) -> str:
    return f"Add images to `models.{model}.images`, or raise its `samples`"
