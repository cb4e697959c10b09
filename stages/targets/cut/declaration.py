"""The `cut` target: its stage and its metrics."""

from stages.lib.core.metrics import DIFFERENCES, SIZE, Metric
from stages.lib.core.stage import (
    ARTIFACT,
    GRAPH,
    METRICS,
    RESULTS,
    Stage,
    Step,
    Work,
)
from stages.lib.core.target import Target
from stages.lib.core.target_settings import TargetSettings

CUT = Stage("cut", [GRAPH], [ARTIFACT, RESULTS], [METRICS])


class CutTarget(Target[TargetSettings]):
    """Float ONNX artifacts."""

    title = "float cut"
    settings_class = TargetSettings
    stages = (CUT,)

    def jobs(self) -> list[Work]:
        return [Work(CUT, [Step("stages.targets.cut.build")], self.settings.to_json(), preprocess=True)]

    def metrics(self) -> list[Metric]:
        return [*DIFFERENCES, SIZE]

    def details(self) -> list[str]:
        return []


TARGET = CutTarget
