"""Where a stage writes. Nothing reaches the project until every step has succeeded."""

import errno
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import SCRATCH_ROOT, locked, remove
from edgekiln.run.job import JOB_FILE

LOGS = Path("build/logs")


def logs_folder(label: str) -> Path:
    """Its name always has an @, which keeps it apart from logs of the user's own, such as build/logs/report."""
    return LOGS / (label if "@" in label else f"{label}@project")


@contextmanager
def stage_scratch(project: Path, label: str, record: dict[str, Any]) -> Iterator[Path]:
    """A fresh folder for one run of a stage. Whatever a killed run left is cleared first."""
    home = project / SCRATCH_ROOT / label
    with locked(home.with_name(f"{label}.lock"), f"running {label}"):
        remove(home)
        remove(project / logs_folder(label))
        home.mkdir()
        # A new name each time, since a killed run's container may take a moment to die.
        scratch = Path(tempfile.mkdtemp(dir=home, prefix=""))
        try:
            yield _with_folders_and_job(scratch, record)
        except BaseException:
            _keep_logs(project, label, scratch / "logs")
            raise
        finally:
            remove(home)


@contextmanager
def temporary_scratch(record: dict[str, Any]) -> Iterator[Path]:
    """A scratch folder outside the project, for a step whose outputs are read and then dropped."""
    with tempfile.TemporaryDirectory(prefix="edgekiln-") as folder:
        yield _with_folders_and_job(Path(folder), record)


def publish(project: Path, label: str, scratch: Path, outputs: list[str]) -> None:
    """Replaces each output whole. An old one may be a link into DVC's cache, so it is never written to."""
    if missing := [path for path in outputs if not (scratch / "out" / path).exists()]:
        raise UserError(f"{label} ended without writing {', '.join(missing)}, so none of its outputs was kept.")
    for index, path in enumerate(outputs):
        (project / path).parent.mkdir(parents=True, exist_ok=True)
        try:
            _swap(scratch / "out" / path, project / path, scratch / f"old-{index}")
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _swap_across_filesystems(scratch / "out" / path, project / path)


def _with_folders_and_job(scratch: Path, record: dict[str, Any]) -> Path:
    for name in ("out", "work", "logs", "home", "tmp"):
        (scratch / name).mkdir()
    (scratch / JOB_FILE).write_text(json.dumps(record), encoding="utf-8")
    return scratch


def _swap(new: Path, target: Path, old: Path) -> None:
    if target.is_dir() or (new.is_dir() and (target.exists() or target.is_symlink())):
        target.rename(old)
    new.replace(target)


def _swap_across_filesystems(new: Path, target: Path) -> None:
    """Copies first, since artifacts/ may be a link to another disk."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as near:
        _swap(Path(shutil.move(new, Path(near, "new"))), target, Path(near, "old"))


def _keep_logs(project: Path, label: str, logs: Path) -> None:
    if logs.is_dir() and any(logs.iterdir()):
        (project / LOGS).mkdir(exist_ok=True)
        logs.rename(project / logs_folder(label))
        say(f"The logs of {label} are in {logs_folder(label)}.")
