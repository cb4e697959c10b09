"""What one job computed for other jobs that would compute the same, such as a model's float outputs.

A memo only saves time. It is no input of any stage, DVC does not see it, and it never leaves the machine.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from edgekiln import environment
from edgekiln.files import SCRATCH_ROOT, locked, remove, sha256
from edgekiln.run.job import Job, job_files
from edgekiln.toolchain.engine import wanted_runtime

MEMOS = SCRATCH_ROOT / "memos"


class Memo:
    """While one job's first step computes the memo, other jobs that need it wait."""

    def __init__(self, project: Path, job: Job) -> None:
        self._project, self._job = project, job
        self._store, self._shown_at = project / MEMOS, SCRATCH_ROOT / job.label / "memo"
        self.is_wanted = self._is_shared() and _limit() > 0

    def fields(self) -> dict[str, Any]:
        """For the job file: where a step finds the memo if there is one, and how large a one it may write if not."""
        if not self.is_wanted:
            return {}
        room = min(_limit() // 2, shutil.disk_usage(self._project / "build").free // 4)
        return {"kept_memo": self._shown_at.as_posix(), "memo_bytes": room}

    @contextmanager
    def around_first_step(self, scratch: Path) -> Iterator[Callable[[], None]]:
        """Gives a function that waits until the step may read the memo or compute it. It reads the job's inputs."""
        folder: Path | None = None

        def wait() -> None:
            nonlocal folder
            if self.is_wanted:
                folder = self._store / self._key()
                turn.enter_context(locked(folder.with_suffix(".lock"), None))
                if self._show(folder):
                    turn.close()

        with ExitStack() as turn:
            yield wait
            if folder and (written := scratch / "memo").is_dir() and not written.is_symlink():
                self._keep(written, folder)
                self._show(folder)

    def _is_shared(self) -> bool:
        """Whether another job could read it. A sweep's folders and a worker's are linked to memos that others use."""
        if (memo := self._job.record.get("memo")) is None:
            return False
        texts = (file.read_bytes() for label, file in job_files(self._project).items() if label != self._job.label)
        others = (json.loads(text).get("memo") for text in texts if memo["recipe"].encode() in text)
        return self._store.is_symlink() or memo in others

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
        shown = self._project / self._shown_at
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


def _files(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]
