"""What a target declares. Each stages/targets/NAME/declaration.py has a subclass of `Target`, named `TARGET`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from stages.lib.declare.metrics import DIFFERENCES, SIZE, TIMINGS, Metric
from stages.lib.declare.model import Model
from stages.lib.declare.plugins import task_names
from stages.lib.declare.settings import Before, Expecting, Fraction, Key, KeyProblem, Limits, Name, Section
from stages.lib.declare.stage import Stage, Step, Work
from stages.lib.declare.task import task_class

Ends = Annotated[
    Literal["auto"] | Annotated[list[str], Limits(min_length=1)],
    Before(lambda value: [value] if isinstance(value, str) and value != "auto" else value),
    Expecting("`auto`, or a list of tensor or node names (put numbers in quotes)"),
]


class Cut(Section):
    inputs: Ends | None = None
    """Where the body starts: tensor names, node names, or `auto` to peel off in-graph preprocessing."""
    outputs: Ends | None = None
    """Where the body ends: tensor names, node names, or `auto` for where decoding begins."""

    def validate(self) -> None:
        if not self.changed("inputs", "outputs"):
            raise ValueError("a cut needs `inputs` or `outputs`, such as {outputs: auto}.")


class TargetSettings(Section):
    model: Name
    """The entry of `models` to build from."""
    cut: Cut | None = None
    """Build only part of the graph. The rest ships beside it in float, as head.onnx and tail.onnx."""


class NmsSettings(Section):
    score_threshold: Fraction = 0.25
    """The lowest score kept. It is fixed in the artifact."""
    iou_threshold: Fraction = 0.7
    """The overlap at which a box is dropped, within a class."""


class WrappingSettings(TargetSettings):
    input: Literal["tensor", "image"] | None = None
    """With `image`, the artifact takes resized 8-bit RGB pixels, and orders and normalises them itself. Absent:
    `tensor`, or `image` with `nms`."""
    nms: NmsSettings | None = None
    """Put box decoding and NMS inside, so that the artifact gives finished boxes. `{}` takes the defaults."""


@dataclass(frozen=True)
class ModelFacts:
    has_images: bool = False
    """Whether there are images to calibrate on."""
    has_samples: bool = False
    """Whether there are images to score on."""
    scored: int | None = None
    """How many images there are to score on, where that is known."""
    has_labels: bool = False
    task: str | None = None
    cut: dict[str, Any] | None = None
    """A cut that takes the decoding off, if the graph has any."""


@dataclass(frozen=True)
class FirstEntry:
    suffix: str = ""
    """The entry is named MODEL-SUFFIX. Empty: the section's name."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Its keys, besides `model`."""
    note: str = ""
    """What the user must check, if a setting is a guess."""
    by_default: bool = False
    """Whether it is written when no --target is given."""
    needs_images: bool = False
    is_scored: bool = True
    """Whether it gets the task's metrics, so that an accuracy gate applies to it."""


# The key under which a target asks for the file of the model's `task.function`.
TASK_FUNCTION = "task.function"
LABEL_NAMES = "label names"


class NamedFile(Section):
    path: str
    is_onnx: bool = False
    """Whether its external data files must be tracked with it."""


class SampleMinimum(Section):
    count: int
    reason: str
    """What needs that many, such as 'optimization level 2'."""
    remedy: str


S = TypeVar("S", bound=TargetSettings)


@dataclass(frozen=True)
class Target(ABC, Generic[S]):
    """One entry of a target section of params.yaml. The subclass's docstring describes that section."""

    title: ClassVar[str]
    settings_class: ClassVar[type[TargetSettings]]
    stages: ClassVar[Sequence[Stage]]
    reproducible: ClassVar[bool] = True
    """Whether the same inputs give the same bytes. If not, `edgekiln verify` skips it."""
    keeps_open_axes: ClassVar[bool] = False
    """Whether its artifacts keep the model's `open_axes` open. If not, `configure` says so."""
    holds_class_names: ClassVar[bool] = False
    """Whether its artifacts do. A step then gets those of the labels from `job.planned(LABEL_NAMES)`."""
    caveat: ClassVar[str] = ""
    """A sentence for the report on what its scores do not show."""
    caveat_when: ClassVar[Mapping[str, object]] = {}
    """The entries of its metrics file for which the caveat holds. Empty: it always does."""

    section: str
    name: str
    settings: S
    model: Model

    @classmethod
    def first_entry(cls, facts: ModelFacts) -> FirstEntry:
        """What `edgekiln init --target SECTION` writes into params.yaml."""
        return FirstEntry()

    @abstractmethod
    def jobs(self) -> list[Work]:
        """One for each of `stages`."""

    def metrics(self) -> list[Metric]:
        """All that it can be measured by. Those that need labels are left out later, if the model has none."""
        return [*self.model.task.metrics, *DIFFERENCES, SIZE]

    def details(self) -> list[str]:
        """A few words that tell it from its siblings in the report, such as its precision."""
        return ["cut"] if self.settings.cut else []

    def advice(self) -> str:
        """The next thing to try if the artifact has lost accuracy."""
        return "Leave its last layers in float with a `cut`, and check that `images` are like the holdout."

    def smaller(self) -> list[str]:
        """The sweeps, as KEY=A,B, that may find a smaller file."""
        return []

    def quicker(self) -> list[str]:
        """The sweeps that may find a quicker one."""
        return []

    def files(self) -> dict[str, NamedFile]:
        """The files under data/ that it reads, by key. A step gets one from `job.file(key)`."""
        return {}

    def needs_statistics(self) -> bool:
        return False

    def sample_minimum(self) -> SampleMinimum | None:
        """How many calibration samples `plan` must find."""
        return None

    def check(self) -> None:
        """Raises KeyProblem where the settings do not fit the model's."""

    def warnings(self) -> list[tuple[Key, str]]:
        """What to say before any work is done."""
        return []

    def scoring(self, stage: Stage, steps: Sequence[Step], settings: Mapping[str, Any] | None = None) -> Work:
        """The job of a `scoring_stage`."""
        return Work(stage, steps, settings or {}, preprocess=True, task=self.scored_task())

    def scored_task(self) -> dict[str, Any]:
        """Float is decoded with the thresholds that an `nms` fixes in the artifact, or they would pass for a loss."""
        task, nms = self.model.task.to_json(), self.settings.to_json().get("nms")
        if nms and "score_threshold" in task:
            task["score_threshold"] = max(task["score_threshold"], nms["score_threshold"])
            task["iou_threshold"] = nms["iou_threshold"]
        return task


W = TypeVar("W", bound=WrappingSettings)


class WrappingTarget(Target[W]):
    """What the targets share whose artifact can take pixels and give finished boxes."""

    def details(self) -> list[str]:
        return [*(["NMS"] if self.settings.nms else []), *super().details()]

    def check(self) -> None:
        settings, task = self.settings, self.model.task
        if settings.input == "image" and (obstacle := self._obstacle_to_pixels()):
            raise KeyProblem("input", f"{obstacle} Use `input: tensor`.")
        if settings.nms and settings.cut and settings.cut.outputs:
            raise KeyProblem("nms", "the artifact must then hold the model up to its outputs. Remove `cut.outputs`.")
        if settings.nms and not task.decodes_in_artifacts:
            known = " or ".join(f"`{name}`" for name in task_names() if task_class(name).decodes_in_artifacts)
            raise KeyProblem("nms", f"this gives boxes alone, so `models.{settings.model}.task.type` must be {known}.")
        if settings.nms and task.function:
            raise KeyProblem("nms", "`task.function` cannot go into an artifact. Use a `task.format`, or remove `nms`.")

    def warnings(self) -> list[tuple[Key, str]]:
        if self.settings.nms and self.settings.input is None and (obstacle := self._obstacle_to_pixels()):
            return [(("nms",), f"this artifact cannot take an image, so it takes a tensor. {obstacle}")]
        return []

    def _obstacle_to_pixels(self) -> str:
        if self.model.preprocess.function:
            return "`preprocess.function` cannot go into an artifact."
        if self.model.preprocess.channels == 4:
            return "An image has one or three channels, and `preprocess.color` has four."
        if self.settings.cut and self.settings.cut.inputs:
            return "With `cut.inputs` the artifact does not start at the image."
        return ""

    def building_settings(self, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """With `input` settled."""
        by_default = "image" if self.settings.nms and not self._obstacle_to_pixels() else "tensor"
        return self.settings.to_json(without=without) | {"input": self.settings.input or by_default}

    def task_with_decoder(self) -> dict[str, Any]:
        """For a job that builds with `nms`. It lacks the task's thresholds, so that a change to one builds nothing."""
        return (self.model.task.for_building() or {}) | self.model.task.to_json("classes", "max_detections", "nms")


LossBudget = Annotated[float, Limits(ge=0.01, le=100)]
DEFAULT_LOSS_BUDGET = 0.35


def larger_budgets(budget: float) -> list[str]:
    """A sweep that keeps less in float."""
    larger = [f"{each:g}" for each in (1, 3, 10, 30, 100) if each > budget][:3]
    return [f"loss_budget={','.join(larger)}"] if larger else []


class PrecisionSettings(WrappingSettings):
    precision: Literal["int8", "fp16", "fp32"] = "int8"
    """`int8` calibrates on images. `fp16` halves the stored weights, and is scored in float32."""
    keep_float: list[str] | None = None
    """Names or globs of nodes that stay float with `int8`, besides those that edgekiln's recipe chooses."""
    loss_budget: LossBudget = DEFAULT_LOSS_BUDGET
    """The percent of its score that `int8` may be expected to lose. A larger one keeps less in float."""

    @property
    def advice(self) -> str:
        """What to try if the artifact has lost accuracy."""
        return {
            "int8": "Lower `loss_budget`, so that more stays float, or use `precision: fp16`.",
            "fp16": "Use `precision: fp32`.",
            "fp32": "Run `edgekiln verify` on it.",
        }[self.precision]


P = TypeVar("P", bound=PrecisionSettings)


class PrecisionTarget(WrappingTarget[P]):
    """What the targets share that build in one of three precisions, with the default recipe for INT8."""

    def metrics(self) -> list[Metric]:
        return [*super().metrics(), *TIMINGS]

    def details(self) -> list[str]:
        return [self.settings.precision.replace("int", "INT"), *super().details()]

    def advice(self) -> str:
        return self.settings.advice

    def smaller(self) -> list[str]:
        return larger_budgets(self.settings.loss_budget) if self.needs_statistics() else ["precision=int8,fp16"]

    def quicker(self) -> list[str]:
        return self.smaller()

    def needs_statistics(self) -> bool:
        return self.settings.precision == "int8"

    def check(self) -> None:
        super().check()
        if self.needs_statistics() and not self.model.images:
            remedy = f"Set `models.{self.settings.model}.images`, or use `precision: fp16`."
            raise KeyProblem("model", f"INT8 calibrates on real samples. {remedy}")

    def warnings(self) -> list[tuple[Key, str]]:
        idle = self.settings.keep_float and not self.needs_statistics()
        message = f"this has no effect with `precision: {self.settings.precision}`."
        return [*super().warnings(), *([(("keep_float",), message)] if idle else [])]

    def last_steps(self) -> list[Step]:
        """Of the job that builds."""
        return [Step("stages.lib.convert.decoder")] if self.settings.nms else []
