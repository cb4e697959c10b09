"""What the four target sections share, and the `cut` section, which needs nothing more."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from stages.config.jobs import JobMaker, JobSpec, Step
from stages.lib.core.model import Model
from stages.lib.core.settings import Key, Name, Section, expecting

Ends = Annotated[
    Literal["auto"] | Annotated[list[str], Field(min_length=1)],
    BeforeValidator(lambda value: [value] if isinstance(value, str) and value != "auto" else value),
    expecting("`auto`, or a list of tensor or node names (put numbers in quotes)"),
]


class Cut(Section):
    inputs: Ends | None = None
    """Where the body starts: tensor names, node names, or `auto` to peel off in-graph preprocessing."""
    outputs: Ends | None = None
    """Where the body ends: tensor names, node names, or `auto` for where decoding begins."""

    @model_validator(mode="after")
    def _has_an_end(self) -> "Cut":
        if not self.changed("inputs", "outputs"):
            raise ValueError("a cut needs `inputs` or `outputs`, such as {outputs: auto}.")
        return self


class Target(Section):
    section: ClassVar[str]

    model: Name
    """The entry of `models` to build from."""
    cut: Cut | None = None
    """Build only part of the graph. The rest ships beside it in float, as head.onnx and tail.onnx."""

    def files(self) -> dict[str, str]:
        """The files under data/ that this target reads, by key. The stage gets them from `job.file(key)`."""
        return {}

    def needs_statistics(self) -> bool:
        return False

    def check(self, model: Model) -> None:
        """Raises KeyProblem where the settings do not fit the model's."""

    def warnings(self) -> list[tuple[Key, str]]:
        """What to say before any work is done."""
        return []

    def jobs(self, name: str, model: Model, make: JobMaker) -> list[JobSpec]:
        raise NotImplementedError

    def settings(self, *only: str) -> dict[str, Any]:
        """The resolved settings: all of them, or those named."""
        return self.model_dump(mode="json", include=set(only) or None)


def scored_outputs(name: str) -> list[str]:
    """What each of the evaluating stages writes."""
    return [f"metrics/{name}.json", f"build/results/{name}", f"plots/{name}/outputs.json", f"plots/{name}/classes.json"]


class CutTarget(Target):
    section = "cut"

    def jobs(self, name: str, model: Model, make: JobMaker) -> list[JobSpec]:
        outputs = [f"artifacts/{name}", f"build/results/{name}", f"metrics/{name}.json"]
        return [make("cut", [Step("stages.targets.cut.build")], outputs, self.settings(), preprocess=True)]
