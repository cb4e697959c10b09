"""The `litert` target: its stages, its metrics, and how its settings must fit the model's."""

from stages.lib.declare.metrics import Metric
from stages.lib.declare.stage import (
    ARTIFACT,
    CALIBRATION,
    GRAPH,
    NAMED_FILES,
    SPEED,
    STATISTICS,
    Stage,
    Step,
    Work,
    scoring_stage,
    scoring_steps,
)
from stages.lib.declare.target import FirstEntry, ModelFacts, NamedFile, PrecisionTarget
from stages.targets.litert.settings import LitertSettings

# The parity record, and the float file and the sample that the artifact is timed with.
CHECKS = "build/litert/{name}"
CONVERT = Stage("litert", [GRAPH, STATISTICS, CALIBRATION, NAMED_FILES], [ARTIFACT, CHECKS])
EVALUATE = scoring_stage("evaluate-litert")
BENCHMARK = Stage("benchmark-litert", [ARTIFACT, CHECKS], metrics=[SPEED], quiet=True)

XNNPACK_SHARE = Metric(
    name="xnnpack_share",
    title="XNNPACK",
    unit="%",
    digits=1,
    is_cost=True,
    meaning="XNNPACK is the share of a .tflite's operators that LiteRT's fast CPU delegate takes.",
)
NPU_METRICS = (
    Metric(name="npu_share", title="On the NPU", unit="%", digits=1, is_cost=True, in_summary=True),
    Metric(name="npu_cycles", title="NPU cycles", digits=0, is_cost=True, lower_is_better=True, in_report=False),
    Metric(name="npu_ms", title="NPU estimate", unit="ms", is_cost=True, lower_is_better=True, in_summary=True),
    Metric(name="sram_bytes", title="SRAM", unit="bytes", is_cost=True, lower_is_better=True),
    Metric(name="dram_bytes", title="DRAM", unit="bytes", is_cost=True, lower_is_better=True),
    Metric(name="flash_bytes", title="Flash", unit="bytes", is_cost=True, lower_is_better=True),
)
GPU_SHARE = Metric(
    name="gpu_share",
    title="On the GPU",
    unit="%",
    digits=1,
    is_cost=True,
    in_summary=True,
    meaning="On the GPU is the share of a .tflite's operators that LiteRT's GPU accelerator takes over a software "
    "Vulkan driver, which is no phone's driver and shows nothing of speed.",
)
ARENA = Metric(
    name="arena_bytes",
    title="Arena",
    unit="bytes",
    is_cost=True,
    lower_is_better=True,
    in_summary=True,
    meaning="Arena is the memory that TFLite Micro needs with its reference kernels on x86-64.",
)


class LitertTarget(PrecisionTarget[LitertSettings]):
    """LiteRT (TensorFlow Lite) files, for Android, microcontrollers and Arm Ethos-U."""

    title = "LiteRT"
    settings_class = LitertSettings
    stages = (CONVERT, EVALUATE, BENCHMARK)
    holds_class_names = True
    caveat = (
        "No NPU was run: the NPU figures are Vela's estimates, and the score and the latency are those of Vela's "
        "input, model.tflite, on the CPU."
    )
    caveat_when = {"scored": "Vela's input"}  # noqa: RUF012 (declared as a ClassVar in Target)

    @classmethod
    def first_entry(cls, facts: ModelFacts) -> FirstEntry:
        return FirstEntry("android", {} if facts.has_images else {"precision": "fp16"})

    def jobs(self) -> list[Work]:
        settings, task = self.settings, self.model.task.for_building()
        convert = [
            Step("stages.targets.litert.convert"),
            Step("stages.targets.litert.save", "litert"),
            *([Step("stages.targets.litert.on_gpu", "litert-gpu")] if "gpu" in settings.runs_on else []),
            *([Step("stages.targets.litert.on_micro", "litert-micro")] if settings.is_for_micro else []),
            *self.last_steps(),
        ]
        task = self.task_with_decoder() if settings.nms else task and task | self.model.task.to_json("classes")
        return [
            Work(CONVERT, convert, self.building_settings(), preprocess=True, task=task),
            self.scoring(EVALUATE, scoring_steps(Step("stages.lib.scoring.predict", "litert"))),
            Work(BENCHMARK, [Step("stages.targets.litert.benchmark", "litert")], self.settings.to_json("precision")),
        ]

    def metrics(self) -> list[Metric]:
        runs_on = self.settings.runs_on
        on_chip = NPU_METRICS if self.settings.npu else [ARENA] * ("micro" in runs_on)
        return [*super().metrics(), XNNPACK_SHARE, *[GPU_SHARE] * ("gpu" in runs_on), *on_chip]

    def details(self) -> list[str]:
        precision, *rest = super().details()
        return [self.settings.npu or ("integer only" if self.settings.is_integer_only else precision), *rest]

    def files(self) -> dict[str, NamedFile]:
        return {"vela_config": NamedFile(path=self.settings.vela_config)} if self.settings.vela_config else {}


TARGET = LitertTarget
