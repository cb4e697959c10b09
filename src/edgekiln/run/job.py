"""The host's side of a job file: which steps to run, and which outputs to move into place."""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path, PurePosixPath
from typing import Any

from edgekiln.errors import UserError, did_you_mean
from edgekiln.packed import PROTOCOL
from edgekiln.toolchain.spec import Toolchain

JOB_FILE = "job.json"
"""In scratch."""
HELD_JOB_FILE = "job.held"
"""Its name while the step must wait."""
CONFIG = "build/config"
CONFIGURE = "configure"
GUARD = "guard"
# Set for a stage that `edgekiln build` runs, which prints the results itself when all stages have ended.
IN_BUILD = "EDGEKILN_IN_BUILD"
# Set for a stage that a build starts before its inputs are there. Its turn comes with a byte on standard input.
EARLY = "EDGEKILN_EARLY"
OUTPUT_FOLDERS = ("build", "artifacts", "metrics", "plots", "report")


@dataclass(frozen=True)
class Step:
    module: str
    toolchain: Toolchain


@dataclass(frozen=True)
class Needs:
    """What a job needs beyond its toolchain."""

    gpu: bool = False
    sdk: bool = False
    quiet: bool = False
    """It measures time, so nothing else may run on the machine."""
    data: bool = False
    """It looks through data/, so it must be told what DVC ignores there."""
    review: bool = False
    """It shows every target's scores, so it must be told which are out of date by dvc.lock."""


@dataclass(frozen=True)
class Job:
    """`label` is DVC's name for the stage. `record` is the whole file, which only the steps understand."""

    label: str
    steps: list[Step]
    outputs: list[str]
    needs: Needs
    record: dict[str, Any]


def find_job(project: Path, stage: str, name: str | None) -> Job:
    """Stages and names are looked up among the files that `configure` wrote, never joined into a path."""
    config = project / CONFIG
    if not config.is_dir():
        raise UserError(f"{CONFIG} is missing. Run `dvc repro`, or `edgekiln run configure` first.")
    stages = {path.name.removesuffix(".json"): path for path in config.iterdir()}
    if stage not in stages:
        raise UserError(f"params.yaml gives no work to a stage {stage!r}. {did_you_mean(stage, [*stages, CONFIGURE])}")
    if stages[stage].is_file():
        if name is not None:
            raise UserError(f"the stage {stage} takes no name.")
        return read_job(project, stages[stage], stage)
    files = {path.stem: path for path in stages[stage].glob("*.json")}
    if name is None:
        raise UserError(f"the stage {stage} needs a name: edgekiln run {stage} NAME. {did_you_mean('', files)}")
    if name not in files:
        raise UserError(f"params.yaml has no {name!r} for the stage {stage}. {did_you_mean(name, files)}")
    return read_job(project, files[name], f"{stage}@{name}")


def read_job(project: Path, file: Path, label: str) -> Job:
    try:
        record = json.loads(file.read_bytes())
        if record["protocol"] != PROTOCOL:
            raise UserError(f"the job file of {label} is from another pipeline than the project's. Run `dvc repro`.")
        steps = [Step(step["module"], Toolchain.of_step(project, step["toolchain"])) for step in record["steps"]]
        for step in steps:
            _require(r"\w+(\.\w+)*", step.module)
            _require(r"[a-z0-9][a-z0-9._-]*", step.toolchain.name)
            _require(r"[0-9a-f]{16}(-[0-9a-fA-F]{12})?", step.toolchain.version)
            _require(r"\w[\w.:/@-]*", step.toolchain.tag)
        needs = Needs(**{field.name: bool(record["needs"].get(field.name)) for field in fields(Needs)})
        return Job(label, steps, [_output(path) for path in record["outputs"]], needs, record)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"the job file of {label} is damaged ({error}). Run `dvc repro --force configure`.") from None


def name_from_dvc(stage: str, address: str) -> str | None:
    """DVC_STAGE is STAGE@NAME, after `PATH/dvc.yaml:` when DVC was started in another folder."""
    found = re.search(rf"(?:^|dvc\.yaml:){re.escape(stage)}@(.*)\Z", address, re.DOTALL)
    return found[1] if found else None


def _require(pattern: str, text: str) -> None:
    if not re.fullmatch(pattern, text):
        raise ValueError(f"{text!r} is not a valid name")


def _output(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not parts or parts[0] not in OUTPUT_FOLDERS or ".." in parts:
        raise ValueError(f"the output {path!r} is not under one of {', '.join(OUTPUT_FOLDERS)}")
    return path


def job_files(root: Path) -> dict[str, Path]:
    """Those that `configure` has written under `root`, by DVC's name for the stage."""
    paths = (root / CONFIG).rglob("*.json")
    return dict(sorted(("@".join(path.relative_to(root / CONFIG).with_suffix("").parts), path) for path in paths))
