"""Whether a change to data/ leaves a model's plan as it is, as when the files of another model are added.

Only `plan` knows what it reads, so it is run in scratch, and what it writes is compared with dvc.lock.
"""

import os
from pathlib import Path

from edgekiln.errors import AlreadyReported, UserError
from edgekiln.files import digests
from edgekiln.ignore import ignored_paths
from edgekiln.records import Listing, folder_md5
from edgekiln.run.job import Job
from edgekiln.run.scratch import temporary_scratch
from edgekiln.run.step import is_ready, run_step


def plans_the_same(project: Path, job: Job, locked: Listing) -> bool:
    """False if that cannot be told without data that is not here, or without building a toolchain."""
    if not (project / "data").is_dir() or not all(is_ready(step.toolchain) for step in job.steps):
        return False
    record = job.record | {"ignored": ignored_paths(project, project / "data")}
    with temporary_scratch(record) as scratch, Path(os.devnull).open("wb") as nowhere:
        try:
            for step in job.steps:
                run_step(job.label, step.module, step.toolchain, scratch, nowhere.fileno())
        except (AlreadyReported, UserError):
            return False
        return all(_hash_of(scratch / "out" / path) == locked.get(path) for path in job.outputs)


def _hash_of(path: Path) -> str:
    if not path.is_dir():
        return digests(path, "md5")[0]
    return folder_md5({file.relative_to(path).as_posix(): _hash_of(file) for file in path.rglob("*") if file.is_file()})
