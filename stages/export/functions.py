"""The user's functions as an export has them: with the files that they read, but for samples and labels."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from stages.lib.declare.stage import PRIVATE
from stages.lib.samples.functions import load_function
from stages.lib.step.files import read_json
from stages.lib.step.job import Job


def exported_functions(job: Job) -> dict[str, Any]:
    """The manifest's `functions`."""
    used = {spec.rpartition(":")[0] for spec in (job.preprocess.function, job.task.function) if spec}
    planned, private = read_json(job.plan_folder / "holdout.json")["functions"], _private(job)
    return {
        file: entry | {"external": [each for each in entry["external"] if each["path"] not in private]}
        for file, entry in planned.items()
        if file in used
    }


def load_exported(job: Job, spec: str) -> Callable[..., Any]:
    """It is stopped if it reads a file that the export leaves out, since it would then fail on a device."""
    refusals = {
        path: f"which is {nature}. Samples and labels are never exported, so put what the function needs in a file "
        "of its own."
        for path, nature in _private(job).items()
    }
    return load_function(spec, exported_functions(job), refusals=refusals)


def _private(job: Job) -> dict[str, str]:
    return read_json(Path(PRIVATE.format(model=job.model)))
