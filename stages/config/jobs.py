"""Job files: all that the host and a stage need to know for one run, and nothing that should not rerun it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stages.lib.core.errors import UserError
from stages.lib.core.job import PROTOCOL
from stages.lib.core.model import Model

JobSpec = dict[str, Any]


@dataclass(frozen=True)
class Step:
    module: str
    toolchain: str = "onnx"
    options: Mapping[str, Any] = field(default_factory=dict)
    """For the host: `sdk` and `gpu`."""


@dataclass(frozen=True)
class JobMaker:
    """Makes the jobs of one model or target."""

    toolchain_hashes: Mapping[str, str]
    name: str = ""
    model_name: str = ""
    model: Model | None = None

    def __call__(
        self,
        stage: str,
        steps: Sequence[Step],
        outputs: Sequence[str],
        settings: Mapping[str, Any],
        *,
        preprocess: bool = False,
        task: bool = False,
    ) -> JobSpec:
        """`preprocess` and `task` put the model's settings of that name in the job, so that a change reruns it."""
        job: JobSpec = {
            "protocol": PROTOCOL,
            "stage": stage,
            "name": self.name,
            "model": self.model_name,
            "steps": [{"module": step.module, "toolchain": self._toolchain(step)} for step in steps],
            "outputs": list(outputs),
            "settings": settings,
        }
        if self.model and preprocess:
            job["preprocess"] = self.model.preprocess.model_dump(mode="json")
        if self.model and task:
            job["task"] = self.model.task.model_dump(mode="json")
        return job

    def _toolchain(self, step: Step) -> dict[str, Any]:
        if step.toolchain not in self.toolchain_hashes:
            raise UserError(f"docker/{step.toolchain}/ is missing. Run `edgekiln upgrade` to restore it.")
        return {"name": step.toolchain, "sha256": self.toolchain_hashes[step.toolchain], **step.options}
