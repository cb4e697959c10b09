"""The `cut` target: its stage and its metrics."""

from stages.lib.declare.metrics import DIFFERENCES, SIZE, Metric
from stages.lib.declare.stage import (
    ARTIFACT,
    GRAPH,
    METRICS,
    RESULTS,
    Stage,
    Step,
    Work,
)
from stages.lib.declare.target import FirstEntry, ModelFacts, Target, TargetSettings

CUT = Stage("cut", [GRAPH], [ARTIFACT, RESULTS], [METRICS])


class CutTarget(Target[TargetSettings]):
    """Float ONNX artifacts."""

    title = "float cut"
    settings_class = TargetSettings
    stages = (CUT,)
    keeps_open_axes = True

    @classmethod
    def first_entry(cls, facts: ModelFacts) -> FirstEntry:
        return FirstEntry("body", {"cut": facts.cut} if facts.cut else {}, by_default=bool(facts.cut), is_scored=False)

    def jobs(self) -> list[Work]:
        return [Work(CUT, [Step("stages.targets.cut.build")], self.settings.to_json(), preprocess=True)]

    def metrics(self) -> list[Metric]:
        return [*DIFFERENCES, SIZE]

    def details(self) -> list[str]:
        return []


TARGET = CutTarget
