"""What a target declares. Each stages/targets/NAME/declaration.py has a subclass of `Target`, named `TARGET`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from stages.lib.core.first_entry import FirstEntry, ModelFacts
from stages.lib.core.metrics import DIFFERENCES, SIZE, Metric
from stages.lib.core.model import Model
from stages.lib.core.plugins import target_module
from stages.lib.core.requests import NamedFile, SampleMinimum
from stages.lib.core.settings import Key
from stages.lib.core.stage import Stage, Step, Work
from stages.lib.core.target_settings import TargetSettings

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
        return Work(stage, steps, settings or {}, preprocess=True, task=self.scored_task(), advice=self.advice())

    def scored_task(self) -> dict[str, Any]:
        """Float is decoded with the thresholds that an `nms` fixes in the artifact, or they would pass for a loss."""
        task, nms = self.model.task.to_json(), self.settings.to_json().get("nms")
        if nms and "score_threshold" in task:
            task["score_threshold"] = max(task["score_threshold"], nms["score_threshold"])
            task["iou_threshold"] = nms["iou_threshold"]
        return task


def target_class(section: str) -> type[Target[Any]]:
    return target_module(section, "declaration").TARGET
