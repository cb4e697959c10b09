"""The `quantize` target: its stages, its metrics, and how its settings must fit the model's."""

from stages.lib.declare.errors import suggest
from stages.lib.declare.metrics import DIFFERENCES, TIMINGS, Metric
from stages.lib.declare.settings import Key, KeyProblem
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
from stages.lib.declare.target import TASK_FUNCTION, FirstEntry, ModelFacts, NamedFile, WrappingTarget, larger_budgets
from stages.targets.quantize.settings import QuantizeSettings

# The parity record. With `input: image` or `nms`, also the float file and the sample that the artifact is timed with.
CHECKS = "build/quantize/{name}"
QUANTIZE = Stage("quantize", [GRAPH, STATISTICS, CALIBRATION, NAMED_FILES], [ARTIFACT, CHECKS])
EVALUATE = scoring_stage("evaluate")
BENCHMARK = Stage("benchmark", [ARTIFACT, CHECKS, GRAPH], metrics=[SPEED], quiet=True)

_STATIC_KEYS = ("method", "format", "activations", "symmetric")
_INTEGER_KEYS = (*_STATIC_KEYS, "weights", "per_channel", "reduce_range")
_RECIPE_KEYS = ("mode", *_INTEGER_KEYS, "op_types", "keep_float")
_UNUSED_KEYS = {"static": (), "dynamic": _STATIC_KEYS, "fp16": _INTEGER_KEYS}


class QuantizeTarget(WrappingTarget[QuantizeSettings]):
    """INT8 and fp16 ONNX artifacts."""

    title = "ONNX"
    settings_class = QuantizeSettings
    stages = (QUANTIZE, EVALUATE, BENCHMARK)
    keeps_open_axes = True

    @classmethod
    def first_entry(cls, facts: ModelFacts) -> FirstEntry:
        if facts.has_images:
            return FirstEntry("int8", by_default=True)
        return FirstEntry("fp16", {"mode": "fp16"}, by_default=True)

    def jobs(self) -> list[Work]:
        task = None
        if self.settings.reach:
            task = self.model.task.to_json()
        elif self.settings.nms:
            task = self.task_with_decoder()
        elif self.settings.is_static and self.settings.automatic:
            task = self.model.task.for_building()
        return [
            Work(
                QUANTIZE, [Step("stages.targets.quantize.build")], self.building_settings(), preprocess=True, task=task
            ),
            self.scoring(EVALUATE, scoring_steps()),
            Work(BENCHMARK, [Step("stages.targets.quantize.benchmark")]),
        ]

    def metrics(self) -> list[Metric]:
        return [*super().metrics(), *TIMINGS]

    def details(self) -> list[str]:
        if self.settings.from_:
            return ["made elsewhere"]
        by_mode = {"static": ["INT8", self.settings.method], "dynamic": ["INT8 dynamic"], "fp16": ["fp16"]}
        return [*by_mode[self.settings.mode], *super().details()]

    def advice(self) -> str:
        settings = self.settings
        if settings.from_:
            return "Remove `from` to see what edgekiln's own recipe keeps."
        if not settings.is_static:
            return "List the nodes that lose most in `keep_float`, or try the default `mode: static`."
        if "auto" not in ([settings.keep_float] if isinstance(settings.keep_float, str) else settings.keep_float):
            return "Try `keep_float: auto`, which finds the layers that must stay in float."
        return "Lower `loss_budget` or set `reach`, check that `images` are like the holdout, or use `mode: fp16`."

    def smaller(self) -> list[str]:
        settings = self.settings
        if not settings.is_static:
            return [] if settings.from_ else [f"mode={settings.mode},static"]
        return larger_budgets(settings.loss_budget) if settings.automatic and not settings.reach else []

    def quicker(self) -> list[str]:
        return ["keep_float=auto"] if self.settings.is_static and not self.settings.automatic else self.smaller()

    def files(self) -> dict[str, NamedFile]:
        if self.settings.from_:
            return {"from": NamedFile(path=self.settings.from_, is_onnx=True)}
        if self.settings.reach and self.model.task.function:
            return {TASK_FUNCTION: NamedFile(path=self.model.task.function.rpartition(":")[0])}
        return {}

    def needs_statistics(self) -> bool:
        return self.settings.is_static

    def check(self) -> None:
        super().check()
        settings, task = self.settings, self.model.task
        if settings.nms and self.model.open_axes:
            raise KeyProblem("nms", f"this decodes for one size, so remove `models.{settings.model}.open_axes`.")
        if settings.is_static and not self.model.images:
            raise KeyProblem("model", f"static INT8 calibrates on real samples. Set `models.{settings.model}.images`.")
        known = [metric.name for metric in (*DIFFERENCES, *task.metrics) if not metric.needs_labels]
        for metric in settings.reach or {}:
            if metric not in known:
                choices = f"For the task `{task.type}` it takes {', '.join(known)}."
                problem = f"`reach` sees no labels, and cannot tune for {metric!r}.{suggest(metric, known)} {choices}"
                raise KeyProblem(("reach", metric), problem)

    def warnings(self) -> list[tuple[Key, str]]:
        settings = self.settings
        cause = "`from`" if settings.from_ else f"`mode: {settings.mode}`"
        unused = _RECIPE_KEYS if settings.from_ else _UNUSED_KEYS[settings.mode]
        found: list[tuple[Key, str]] = [
            ((key,), f"this has no effect with {cause}.") for key in settings.changed(*unused)
        ]
        if settings.is_static and (settings.format, settings.activation_type) == ("qoperator", "int8"):
            message = (
                "QOperator with int8 activations is slow on x86, often several times slower than float. "
                "For x86, use `activations: uint8`."
            )
            found.append((("format",), message))
        return [*super().warnings(), *found]


TARGET = QuantizeTarget
