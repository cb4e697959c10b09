"""A job as its steps see it. The host starts each step through `stages.step`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.task import Task, load_task
from stages.lib.step.files import checked_path, read_json

EXIT_USER_ERROR = 3


@dataclass(frozen=True)
class Job:
    """One run of one stage. Paths to read are relative to the project; every path to write lies in scratch."""

    stage: str
    scratch: Path
    name: str = ""
    model: str = ""
    section: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """As the job file holds them. A step reads them through its settings class: `Settings.of(job)`."""
    preprocess: Preprocess = field(default_factory=lambda: Preprocess.from_json({}))
    task: Task = field(default_factory=lambda: Task.from_json({}))
    code: dict[str, Any] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """For `plan`: what .dvcignore hides under data/."""
    stale: dict[str, str] = field(default_factory=dict)
    """For `report`: why a target's scores are out of date, by its name."""
    bases: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For `report`: each target as it was at the base revision."""
    kept_memo: str = ""
    """The folder of the stage's memo, which is there if an earlier job or step has written it."""
    memo_bytes: int = 0
    """How large a memo the job may write."""

    @classmethod
    def load(cls, job_file: Path, scratch: Path) -> "Job":
        fields = {key: value for key, value in read_json(job_file).items() if key in cls.__dataclass_fields__}
        for key, load in (("preprocess", Preprocess.from_json), ("task", load_task)):
            if key in fields:
                fields[key] = load(fields[key])
        return cls(scratch=scratch, **fields)

    @property
    def has_task(self) -> bool:
        return bool(vars(self.task))

    @property
    def plan_folder(self) -> Path:
        return Path("build/models", self.model, "plan")

    @property
    def graph_folder(self) -> Path:
        return Path("build/models", self.model, "graph")

    @property
    def statistics_folder(self) -> Path:
        return Path("build/models", self.model, "statistics")

    @property
    def artifact_folder(self) -> Path:
        return Path("artifacts", self.name)

    @property
    def results_folder(self) -> Path:
        """What the report shows of this target, beyond its metrics."""
        return Path("build/results", self.name)

    @property
    def work(self) -> Path:
        """Files that pass from one step to the next, and are then dropped."""
        return _made(self.scratch / "work")

    @property
    def logs(self) -> Path:
        """Files that the host keeps if the stage fails."""
        return _made(self.scratch / "logs")

    def out_folder(self, path: Path | str) -> Path:
        """Where to write what the host moves to the folder `path` once every step has succeeded."""
        return _made(self.scratch / "out" / path)

    def out_file(self, path: Path | str) -> Path:
        return self.out_folder(Path(path).parent) / Path(path).name

    def planned(self, key: str) -> dict[str, Any] | None:
        """What `plan` recorded of the file that this target asked for under `key`."""
        return read_json(self.plan_folder / "files" / f"{self.name}.json").get(key)

    def file(self, key: str) -> Path | None:
        """The file that this target's setting `key` names, checked against the plan."""
        entry = self.planned(key)
        if entry is None:
            return None
        for sidecar in entry.get("external", []):
            checked_path(sidecar)
        return checked_path(entry)


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder
