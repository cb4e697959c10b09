"""The stage's side of the protocol with the host: `python -m MODULE JOB_FILE SCRATCH`, run in the project."""

import errno
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from stages.lib.core.console import say
from stages.lib.core.errors import UserError
from stages.lib.core.files import checked_path, read_json

PROTOCOL = 1
EXIT_USER_ERROR = 3
EXIT_INTERRUPTED = 130


@dataclass(frozen=True)
class Job:
    """One run of one stage. Paths to read are relative to the project; every path to write lies in scratch."""

    stage: str
    scratch: Path
    name: str = ""
    model: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    preprocess: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """For `plan`: what .dvcignore hides under data/."""

    @classmethod
    def load(cls, job_file: Path, scratch: Path) -> "Job":
        fields = {key: value for key, value in read_json(job_file).items() if key in cls.__dataclass_fields__}
        return cls(scratch=scratch, **fields)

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

    def file(self, key: str) -> Path | None:
        """The file that this target's setting `key` names, checked against the plan."""
        entry = read_json(self.plan_folder / "files" / f"{self.name}.json").get(key)
        if entry is None:
            return None
        for sidecar in entry.get("external", []):
            checked_path(sidecar)
        return checked_path(entry)


def run(main: Callable[[Job], None]) -> NoReturn:
    """The entry point of every step. Only a bug gets a traceback."""
    job = Job.load(Path(sys.argv[1]), Path(sys.argv[2]))
    try:
        main(job)
    except UserError as error:
        _fail(job, str(error))
    except MemoryError:
        _fail(job, "out of memory. Give the machine or the container engine more, or use a smaller input size.")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _fail(job, "the disk is full. Free some space (`edgekiln prune`, `dvc gc`), then run `dvc repro` again.")
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    sys.exit(0)


def _fail(job: Job, message: str) -> NoReturn:
    where = f"{job.stage}@{job.name}: " if job.name else ""
    say(f"error: {where}{message}")
    sys.exit(EXIT_USER_ERROR)


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder
