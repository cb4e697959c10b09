"""The `openvino` target: its stages, and how its settings must fit the model's."""

from stages.lib.declare.stage import (
    ARTIFACT,
    CALIBRATION,
    GRAPH,
    SPEED,
    STATISTICS,
    Stage,
    Step,
    Work,
    scoring_stage,
    scoring_steps,
)
from stages.lib.declare.target import FirstEntry, ModelFacts, PrecisionTarget
from stages.targets.openvino.settings import OpenvinoSettings

# The parity record, and the float model and the sample that the artifact is timed with.
CHECKS = "build/openvino/{name}"
CONVERT = Stage("openvino", [GRAPH, STATISTICS, CALIBRATION], [ARTIFACT, CHECKS])
EVALUATE = scoring_stage("evaluate-openvino")
BENCHMARK = Stage("benchmark-openvino", [ARTIFACT, CHECKS], metrics=[SPEED], quiet=True)


class OpenvinoTarget(PrecisionTarget[OpenvinoSettings]):
    """OpenVINO IR, for Intel's CPUs, GPUs and NPUs."""

    title = "OpenVINO"
    settings_class = OpenvinoSettings
    stages = (CONVERT, EVALUATE, BENCHMARK)
    caveat = "OpenVINO ran on the CPU with its float precision pinned to f32. No GPU or NPU was run."

    @classmethod
    def first_entry(cls, facts: ModelFacts) -> FirstEntry:
        return FirstEntry("intel", {} if facts.has_images else {"precision": "fp16"})

    def jobs(self) -> list[Work]:
        convert = [Step("stages.targets.openvino.convert"), Step("stages.targets.openvino.save", "openvino")]
        benchmark = [Step("stages.targets.openvino.benchmark", "openvino")]
        task = self.model.task.for_building() if self.needs_statistics() else None
        task = self.task_with_decoder() if self.settings.nms else task
        return [
            Work(CONVERT, [*convert, *self.last_steps()], self.building_settings(), preprocess=True, task=task),
            self.scoring(EVALUATE, scoring_steps(Step("stages.lib.scoring.predict", "openvino"))),
            Work(BENCHMARK, benchmark, self.settings.to_json("precision")),
        ]


TARGET = OpenvinoTarget
