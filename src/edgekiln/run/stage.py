"""Runs one stage from its job file, and keeps its memo.

A memo is what one job computed for other jobs that would compute the same, such as a model's float outputs. It only
saves time. It is no input of any stage, DVC does not see it, and it never leaves the machine.
"""

import hashlib
import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from edgekiln import environment
from edgekiln.files import SCRATCH_ROOT, locked, remove, sha256
from edgekiln.run.job import EARLY, JOB_FILE, Job, job_files
from edgekiln.run.process import wait_for_turn
from edgekiln.run.scratch import publish, stage_scratch
from edgekiln.run.step import is_ready, run_step
from edgekiln.run.written import note_outputs
from edgekiln.toolchain.engine import wanted_runtime

MEMOS = SCRATCH_ROOT / "memos"


def run_job(project: Path, job: Job, told: dict[str, Any]) -> None:
    """`told` is what the steps cannot find out themselves."""
    is_early = bool(os.environ.pop(EARLY, None))
    if is_early and not _can_load_early(project, job):
        if not wait_for_turn():
            raise KeyboardInterrupt
        is_early = False
    if licensed := [step.toolchain for step in job.steps if step.toolchain.sdk is not None]:
        from edgekiln.toolchain import sdk

        for toolchain in licensed:
            sdk.check(toolchain)
    with stage_scratch(project, job.label, job.record | told | _memo_fields(project, job)) as scratch:
        if is_early:
            _hold_until_turn(scratch / JOB_FILE)
        for index, step in enumerate(job.steps):
            with nullcontext() if index else Memo(project, job).around_first_step(scratch):
                run_step(job.label, step.module, step.toolchain, scratch)
        if not job.steps:
            _write_placeholders(scratch, job.outputs)
        note_outputs(project, job.outputs, scratch / "out")
        publish(project, job.label, scratch, job.outputs)


def _can_load_early(project: Path, job: Job) -> bool:
    """Not if that would build a toolchain, hash the inputs for a memo, or mount the project before it has a folder."""
    has_folders = all((project / Path(path).parts[0]).is_dir() for path in job.record["inputs"])
    return has_folders and not _shares_memo(project, job) and bool(job.steps) and is_ready(job.steps[0].toolchain)


def _hold_until_turn(job_file: Path) -> None:
    """The step imports its libraries, and then waits for its job file to get its name back."""
    held = job_file.rename(job_file.with_suffix(".held"))

    def release() -> None:
        if wait_for_turn():
            with suppress(FileNotFoundError):
                held.rename(job_file)

    threading.Thread(target=release, daemon=True).start()


def _write_placeholders(scratch: Path, outputs: list[str]) -> None:
    """DVC expects outputs even from a stage that has nothing to do."""
    for path in outputs:
        (scratch / "out" / path).mkdir(parents=True)
        (scratch / "out" / path / "none").touch()


def _shares_memo(project: Path, job: Job) -> bool:
    """Whether another job could read it. A sweep's folders and a worker's are linked to memos that others use too."""
    if (memo := job.record.get("memo")) is None:
        return False
    texts = (file.read_bytes() for label, file in job_files(project).items() if label != job.label)
    others = (json.loads(text).get("memo") for text in texts if memo["recipe"].encode() in text)
    return (project / MEMOS).is_symlink() or memo in others


def _memo_fields(project: Path, job: Job) -> dict[str, Any]:
    """For the job file: where a step finds the memo if there is one, and how large a one it may write if not."""
    if not _shares_memo(project, job):
        return {}
    room = min(_limit() // 2, shutil.disk_usage(project / "build").free // 4)
    return {"kept_memo": _shown_at(job).as_posix(), "memo_bytes": room}


class Memo:
    """While one job's first step computes the memo, other jobs that need it wait."""

    def __init__(self, project: Path, job: Job) -> None:
        self._project, self._job = project, job
        self._store = project / MEMOS

    @contextmanager
    def around_first_step(self, scratch: Path) -> Iterator[None]:
        if not _shares_memo(self._project, self._job) or not _limit():
            yield
            return
        folder = self._store / self._key()
        with ExitStack() as turn:
            turn.enter_context(locked(folder.with_suffix(".lock"), None))
            if self._show(folder):
                turn.close()
            yield
            if (written := scratch / "memo").is_dir() and not written.is_symlink():
                self._keep(written, folder)
                self._show(folder)

    def _key(self) -> str:
        """The last bits of a result depend on the CPU, which a restart can change, so a memo lasts for one boot."""
        import psutil

        memo = self._job.record["memo"]
        files = sorted(file for path in memo["inputs"] for file in _files(self._project / path))
        hashes = [(file.relative_to(self._project).as_posix(), sha256(file)) for file in files]
        parts = [memo["recipe"], hashes, os.uname().nodename, round(psutil.boot_time()), wanted_runtime()]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def _show(self, folder: Path) -> bool:
        """The job gets links of its own, read-only like all of build/, which outlast the memo's removal."""
        shown = self._project / _shown_at(self._job)
        with locked(self._store / "lock", None):
            try:
                shutil.copytree(folder, shown, copy_function=os.link, symlinks=True)
            except OSError:
                remove(shown)
                return False
            folder.touch()
        return True

    def _keep(self, written: Path, folder: Path) -> None:
        """The memos that were used longest ago make room."""
        with locked(self._store / "lock", None):
            remove(folder)
            written.rename(folder)
            folder.touch()
            total = 0
            for each in sorted(filter(Path.is_dir, self._store.iterdir()), key=lambda path: -path.stat().st_mtime_ns):
                total += sum(file.lstat().st_size for file in each.iterdir())
                if total > _limit():
                    remove(each)
                    remove(each.with_suffix(".lock"))


def _limit() -> int:
    return environment.size("EDGEKILN_MEMO_LIMIT", "8g")


def _shown_at(job: Job) -> Path:
    return SCRATCH_ROOT / job.label / "memo"


def _files(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]
