"""The stage's side of the protocol with the host: `python -m MODULE JOB_FILE SCRATCH`, run in the project."""

import errno
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import stages
from stages.lib.declare.errors import UserError, listing
from stages.lib.declare.plugins import ROOT
from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.task import Task, load_task
from stages.lib.step.console import say
from stages.lib.step.files import checked_path, read_json

PROTOCOL = 2
EXIT_USER_ERROR = 3
EXIT_INTERRUPTED = 130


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
    advice: str = ""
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


def run(main: Callable[[Job], None]) -> NoReturn:
    """The entry point of every step. Only a bug gets a traceback."""
    job = Job.load(Path(sys.argv[1]), Path(sys.argv[2]))
    try:
        main(job)
        check_code(job)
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


def check_code(job: Job) -> None:
    """Raises UserError if the step used a file of the pipeline that its job's hash leaves out."""
    if not job.code:
        return
    imported = {getattr(module, "__file__", None) for name, module in list(sys.modules.items()) if name[:6] == "stages"}
    root, paths = ROOT.resolve(), {Path(file).resolve() for file in (*imported, *stages.OPENED) if file}
    used = {
        f"stages/{path.relative_to(root).as_posix()}"
        for path in paths
        if path.is_relative_to(root) and path.suffix != ".pyc" and path.is_file()
    }
    if missed := sorted(used - set(job.code["files"])):
        raise UserError(
            f"this stage used {listing(missed)}, which edgekiln could not tell from the source, so an edit there would "
            "not rerun it. Import a module with a plain `import`, or spell out a data file's name where it is read."
        )


def _fail(job: Job, message: str) -> NoReturn:
    where = f"{job.stage}@{job.name}: " if job.name else ""
    say(f"error: {where}{message}")
    sys.exit(EXIT_USER_ERROR)


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder
