"""The `hailo` target: its stages, and how its settings must fit the model's."""

from typing import Any

from stages.lib.declare.errors import suggest
from stages.lib.declare.settings import Key, KeyProblem
from stages.lib.declare.stage import (
    ARTIFACT,
    CALIBRATION,
    FLOAT_CHECKED,
    GRAPH,
    NAMED_FILES,
    Stage,
    Step,
    Work,
    scoring_stage,
    scoring_steps,
)
from stages.lib.declare.target import FirstEntry, ModelFacts, NamedFile, SampleMinimum, Target
from stages.targets.hailo.settings import FEWEST_IMAGES, KNOWN_CHIPS, HailoSettings, sample_minimum

PARSED, OPTIMIZED = "build/hailo/{name}/parse", "build/hailo/{name}/optimize"
PARSE = Stage("hailo-parse", [GRAPH], [PARSED])
OPTIMIZE = Stage("hailo-optimize", [PARSED, GRAPH, CALIBRATION, NAMED_FILES, FLOAT_CHECKED], [OPTIMIZED])
COMPILE = Stage("hailo-compile", [PARSED, OPTIMIZED, GRAPH, CALIBRATION], [ARTIFACT])
EVALUATE = scoring_stage("evaluate-hailo", OPTIMIZED)

_OPTIMIZE_KEYS = ("optimization_level", "compression_level", "batch_size", "normalize_on_chip", "nms", "script", "gpu")


class HailoTarget(Target[HailoSettings]):
    """Hailo HEFs."""

    title = "Hailo"
    settings_class = HailoSettings
    stages = (PARSE, OPTIMIZE, COMPILE, EVALUATE)
    reproducible = False
    caveat = "Hailo was scored in the SDK's emulator, not on a device."

    @classmethod
    def first_entry(cls, facts: ModelFacts) -> FirstEntry:
        note = "name your chip, and add your `sdk` (`edgekiln doctor` says how)"
        return FirstEntry(settings={"arch": "hailo8l"}, note=note, needs_images=True)

    def jobs(self) -> list[Work]:
        """Each stage gets only its own settings, so that changing one does not repeat the earlier stages."""
        settings = self.settings
        parse = [Step("stages.targets.hailo.export"), self._sdk_step("parse")]
        optimize = [Step("stages.targets.hailo.feed_calibration"), self._sdk_step("optimize", gpu=settings.gpu)]
        evaluate = scoring_steps(self._sdk_step("emulate", gpu=settings.gpu))
        return [
            Work(PARSE, parse, settings.to_json("arch", "cut")),
            Work(OPTIMIZE, optimize, self._optimize_settings(), preprocess=True),
            Work(COMPILE, [self._sdk_step("compile")], settings.to_json(without=("holdout_samples",)), preprocess=True),
            self.scoring(EVALUATE, evaluate, settings.to_json("arch", "gpu", "batch_size", "holdout_samples")),
        ]

    def details(self) -> list[str]:
        return [self.settings.arch, *super().details()]

    def advice(self) -> str:
        return "Raise `optimization_level`, lower `compression_level`, or end the `cut` earlier."

    def files(self) -> dict[str, NamedFile]:
        return {"script": NamedFile(path=self.settings.script)} if self.settings.script else {}

    def sample_minimum(self) -> SampleMinimum | None:
        return sample_minimum(self.settings.optimization_level, self.settings.model, self.name)

    def check(self) -> None:
        settings, model = self.settings, self.model
        if model.images is None:
            raise KeyProblem("model", f"the compiler calibrates on real images. Set `models.{settings.model}.images`.")
        fewest = FEWEST_IMAGES[settings.optimization_level]
        if model.samples != "all" and model.samples < fewest:
            raise KeyProblem(
                "optimization_level",
                f"level {settings.optimization_level} needs at least {fewest} images, and "
                f"`models.{settings.model}.samples` is {model.samples}. Raise that, or lower the level.",
            )
        if settings.hailo_onnx and len(model.image_inputs) > 1 and not (settings.cut and settings.cut.inputs):
            raise KeyProblem("hailo_onnx", "Hailo's ONNX Runtime runs only networks with one input. Use the HEF.")
        if settings.nms and model.task.type != "detection":
            problem = f"this gives detections, so `models.{settings.model}.task.type` must be `detection`."
            raise KeyProblem("nms", problem)

    def warnings(self) -> list[tuple[Key, str]]:
        settings = self.settings
        found: list[tuple[Key, str]] = []
        if settings.arch not in KNOWN_CHIPS:
            near = suggest(settings.arch, KNOWN_CHIPS)
            found.append((("arch",), f"{settings.arch} is not a chip that edgekiln knows.{near}"))
        if settings.optimization_level >= 2 and not settings.gpu:
            found.append((("optimization_level",), "from level 2 on this can take hours without `gpu: true`."))
        if settings.hailo_onnx and settings.nms:
            message = "with `nms`, the decoding that model.onnx keeps may not fit the HEF's detections."
            found.append((("hailo_onnx",), message))
        return found

    def _optimize_settings(self) -> dict[str, Any]:
        values, nms, task = self.settings.to_json("arch", *_OPTIMIZE_KEYS), self.settings.nms, self.model.task
        if nms and nms.meta_arch == "yolov5":
            values["nms"]["anchors"] = nms.anchors or task.to_json().get("anchors")
        return values

    def _sdk_step(self, module: str, *, gpu: bool = False) -> Step:
        toolchain = "hailo8" if self.settings.arch.startswith("hailo8") else "hailo10"
        options: dict[str, Any] = {"sdk": self.settings.sdk.to_json()}
        return Step(f"stages.targets.hailo.{module}", toolchain, options | ({"gpu": True} if gpu else {}))


TARGET = HailoTarget
