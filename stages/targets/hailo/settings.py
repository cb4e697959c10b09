"""The `hailo` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stages.config.jobs import JobMaker, JobSpec, Step
from stages.lib.core.errors import suggest
from stages.lib.core.model import Model
from stages.lib.core.settings import Count, DataPath, Fraction, Key, KeyProblem, Section, expecting, project_path, shown
from stages.lib.core.target import Cut, Target, scored_outputs
from stages.targets.hailo.levels import FEWEST_IMAGES

# Newer chips are let through, with a warning.
KNOWN_CHIPS = ("hailo8", "hailo8l", "hailo8r", "hailo10h", "hailo10p", "hailo12l", "hailo15h", "hailo15l", "hailo15m")
# These change the network or its weights, which is too late once it is optimized.
_OPTIMIZING_COMMANDS = (
    r"normalization|input_conversion|resize|change_output_activation|(nms|logits)_(postprocess|layer)"
    r"|model_optimization_\w+|\w*quantization_\w+"
)

_OPTIMIZE_KEYS = ("optimization_level", "compression_level", "batch_size", "normalize_on_chip", "nms", "script", "gpu")

Anchors = Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=2)]
Effort = Annotated[
    Literal[0, 1, 2, "max"],
    BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value),
    expecting("0, 1, 2 or `max`"),
]


class Sdk(Section):
    wheel: str | None = None
    """The Dataflow Compiler's wheel, under vendor/, which git and DVC ignore."""
    sha256: str | None = None
    """The wheel's SHA-256."""
    image: str | None = None
    """In place of a wheel: the id (`sha256:...`) of Hailo's ready-made suite image, once loaded into Docker."""

    @field_validator("wheel")
    @classmethod
    def _under_vendor(cls, text: str | None) -> str | None:
        path = None if text is None else project_path(text)
        if path is not None and not (path.startswith("vendor/") and path.endswith(".whl")):
            raise ValueError(
                f"{shown(text)} is not a .whl file under vendor/. The wheel is licensed to you alone, "
                "and that folder is kept out of git and DVC. Move it there."
            )
        return path

    @field_validator("sha256")
    @classmethod
    def _a_hash(cls, text: str | None) -> str | None:
        return None if text is None else _digest(text, "`sha256sum WHEEL`")

    @field_validator("image")
    @classmethod
    def _an_id(cls, text: str | None) -> str | None:
        return None if text is None else "sha256:" + _digest(text, "`docker image inspect -f '{{.Id}}' NAME`")

    @model_validator(mode="after")
    def _one_source(self) -> "Sdk":
        if self.image and (extra := self.changed("wheel", "sha256")):
            raise KeyProblem(extra[0], "`image` already holds a compiler. Remove one of the two.")
        return self


def _digest(text: str, command: str) -> str:
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError(f"expected the 64 hexadecimal digits that {command} prints, not {shown(text)}.")
    return digest


class Nms(Section):
    meta_arch: Literal["yolov5", "yolov8", "yolox"]
    """How the body's outputs are decoded. YOLOv7 is `yolov5`; YOLOv9 and YOLO11 are `yolov8`."""
    score_threshold: Fraction = 0.25
    """The lowest score kept. It is fixed in the HEF."""
    iou_threshold: Fraction = 0.7
    """The overlap at which a box is dropped, within a class."""
    max_per_class: Count = 100
    """The most boxes kept for a class."""
    anchors: Annotated[list[Anchors], Field(min_length=1)] | None = None
    """For `yolov5`: widths and heights in pixels, a flat list a scale. Absent: the task's, or read off the graph."""

    @model_validator(mode="after")
    def _anchors_fit(self) -> "Nms":
        if self.anchors and self.meta_arch != "yolov5":
            raise KeyProblem("anchors", f"`{self.meta_arch}` has no anchors. Remove this key.")
        if any(len(scale) % 2 for scale in self.anchors or []):
            raise KeyProblem("anchors", "each list holds pairs of width and height, so its length must be even.")
        return self


class HailoTarget(Target):
    section = "hailo"

    arch: str
    """The chip, such as hailo8, hailo8l, hailo10h or hailo15h. It chooses the toolchain."""
    sdk: Sdk = Sdk()
    """Your copy of Hailo's Dataflow Compiler. Needed to build, but not to `dvc pull`."""
    cut: Cut | None = Cut(outputs="auto")
    """What goes on the chip; `null` for the whole graph. The rest ships beside it, as head.onnx and tail.onnx."""
    optimization_level: Annotated[int, Field(ge=0, le=4)] = 1
    """0 equalizes, 1 also corrects biases, 2 fine-tunes, 3 and 4 use AdaRound. From 2 on, use a GPU."""
    compression_level: Annotated[int, Field(ge=0, le=5)] = 0
    """Above 0, a growing share of the weights gets 4 bits."""
    batch_size: Count = 8
    """Images in a batch while optimizing. Lower it if memory runs out."""
    normalize_on_chip: bool = True
    """The HEF applies `mean` and `std` itself, and so takes raw pixels."""
    nms: Nms | None = None
    """Put box decoding and NMS in the HEF, in place of tail.onnx."""
    script: DataPath | None = None
    """Model script commands, appended to the generated ones."""
    compiler_optimization_level: Effort | None = None
    """How hard the compiler searches for more frames a second: 0, 1, 2 or `max`. Absent: its default."""
    compile_commands: list[str] = Field(default=[])
    """Model script commands for the compiler alone, such as `allocator_param(...)`. A change repeats no optimizing."""
    gpu: bool = False
    """Give the optimizer and the emulator this machine's NVIDIA GPU."""
    hailo_onnx: bool = False
    """Also write model.onnx, the HEF wrapped for Nx AI Cloud. Only for hailo8 and hailo8l."""
    holdout_samples: Count | None = None
    """Score only the first of the model's holdout samples, since the emulator is slow. Absent: all of them."""

    @field_validator("arch")
    @classmethod
    def _a_chip(cls, text: str) -> str:
        arch = re.sub(r"[-_ ]", "", text.lower())
        if arch in ("hailo10", "hailo15") or not re.fullmatch(r"hailo(8|[1-9]\d)[a-z]?", arch):
            near = suggest(arch, KNOWN_CHIPS) or f" Some that exist: {', '.join(KNOWN_CHIPS)}."
            raise ValueError(f"{shown(text)} is not a Hailo chip.{near}")
        return arch

    @field_validator("compile_commands")
    @classmethod
    def _for_the_compiler(cls, commands: list[str]) -> list[str]:
        for command in commands:
            if not re.fullmatch(r"[^()]*\w\s*\(.*\)", command.strip(), re.DOTALL):
                raise ValueError(f"{shown(command)} is not a whole command. Put quotes round one that holds a comma.")
            if found := re.search(rf"\b({_OPTIMIZING_COMMANDS})\s*\(", command):
                raise ValueError(f"`{found[1]}` acts while optimizing, so it belongs in the `script` file.")
        return [command.strip() for command in commands]

    @model_validator(mode="after")
    def _keys_fit_together(self) -> "HailoTarget":
        if self.hailo_onnx and self.arch not in ("hailo8", "hailo8l"):
            raise KeyProblem("hailo_onnx", f"Nx AI Cloud takes only hailo8 and hailo8l, not {self.arch}. Use the HEF.")
        return self

    def files(self) -> dict[str, str]:
        return {"script": self.script} if self.script else {}

    def check(self, model: Model) -> None:
        if model.images is None:
            raise KeyProblem("model", f"the compiler calibrates on real images. Set `models.{self.model}.images`.")
        fewest = FEWEST_IMAGES[self.optimization_level]
        if model.samples != "all" and model.samples < fewest:
            raise KeyProblem(
                "optimization_level",
                f"level {self.optimization_level} needs at least {fewest} images, and `models.{self.model}.samples` "
                f"is {model.samples}. Raise that, or lower the level.",
            )
        if self.nms and model.task.type != "detection":
            raise KeyProblem("nms", f"this gives detections, so `models.{self.model}.task.type` must be `detection`.")

    def warnings(self) -> list[tuple[Key, str]]:
        found: list[tuple[Key, str]] = []
        if self.arch not in KNOWN_CHIPS:
            found.append(
                (("arch",), f"{self.arch} is not a chip that edgekiln knows.{suggest(self.arch, KNOWN_CHIPS)}")
            )
        if self.optimization_level >= 2 and not self.gpu:
            found.append((("optimization_level",), "from level 2 on this can take hours without `gpu: true`."))
        if self.hailo_onnx and self.nms:
            found.append(
                (("hailo_onnx",), "with `nms`, the decoding that model.onnx keeps may not fit the HEF's detections.")
            )
        return found

    def jobs(self, name: str, model: Model, make: JobMaker) -> list[JobSpec]:
        """Each stage gets only its own settings, so that a late setting repeats no earlier stage."""
        folder = f"build/hailo/{name}"
        return [
            make(
                "hailo-parse",
                [Step("stages.targets.hailo.export"), self._beside_sdk("parse")],
                [f"{folder}/parse"],
                self.settings("arch", "cut"),
            ),
            make(
                "hailo-optimize",
                [Step("stages.targets.hailo.feed_calibration"), self._beside_sdk("optimize", gpu=self.gpu)],
                [f"{folder}/optimize"],
                self._optimize_settings(model),
                preprocess=True,
            ),
            make(
                "hailo-compile",
                [self._beside_sdk("compile")],
                [f"artifacts/{name}"],
                self.model_dump(mode="json", exclude={"holdout_samples"}),
                preprocess=True,
            ),
            make(
                "evaluate-hailo",
                [
                    Step("stages.targets.hailo.feed_holdout"),
                    self._beside_sdk("emulate", gpu=self.gpu),
                    Step("stages.targets.hailo.score"),
                ],
                scored_outputs(name),
                self.settings("arch", "gpu", "batch_size", "holdout_samples"),
                preprocess=True,
                task=True,
            ),
        ]

    def _optimize_settings(self, model: Model) -> dict[str, Any]:
        settings = self.settings("arch", *_OPTIMIZE_KEYS)
        if self.nms and self.nms.meta_arch == "yolov5":
            settings["nms"]["anchors"] = self.nms.anchors or model.task.anchors
        return settings

    def _beside_sdk(self, module: str, *, gpu: bool = False) -> Step:
        toolchain = "hailo8" if self.arch.startswith("hailo8") else "hailo10"
        options: dict[str, Any] = {"sdk": self.sdk.model_dump(mode="json")}
        return Step(f"stages.targets.hailo.{module}", toolchain, options | ({"gpu": True} if gpu else {}))
