"""Builds a target once for each combination, each in a copy of the project under its scratch folder.

A copy has the project's names and shares its DVC cache. So the run cache gives each stage to every copy with the same
inputs, and later to `dvc repro`, and one scheduler runs the stages of all the copies.
"""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.console import say
from edgekiln.dvc_adapter import Ledger, Outcome, Repository, Stage
from edgekiln.environment import core_count
from edgekiln.errors import UserError
from edgekiln.files import content_of, write_whole
from edgekiln.ignore import ignored_paths
from edgekiln.packed import ARCHIVE, is_packed
from edgekiln.parallel.build import Elsewhere, run_stages, select
from edgekiln.parallel.executor import View
from edgekiln.project import dvc_yaml
from edgekiln.records import Hashes, read_yaml
from edgekiln.run.configure import Config, read_config
from edgekiln.run.job import Job
from edgekiln.run.memo import MEMOS
from edgekiln.run.scratch import LOGS, logs_folder, stage_scratch
from edgekiln.run.written import escaped
from edgekiln.sweep.grid import Combination


@dataclass
class Copy:
    combination: Combination
    folder: Path
    config: Config
    is_built: bool = False


def needed_jobs(config: Config, name: str) -> dict[str, Job]:
    """The target's and its model's, but for an export."""
    model = config.targets[name]["model"]
    return {
        label: job
        for label, job in config.jobs.items()
        if job.record["name"] == (name if job.record["section"] else model) and not job.needs.review
    }


@contextmanager
def built_copies(
    project: Path,
    config: Config,
    name: str,
    combinations: Sequence[Combination],
    jobs: int | None,
    elsewhere: Elsewhere | None,
) -> Iterator[list[Copy]]:
    """It holds DVC's lock, so that no build disturbs its timings."""
    if not (project / "data").is_dir():
        raise UserError("data/ is missing. Run `dvc pull` first.")
    label = f"sweep@{name}"
    with Repository.locked(project) as repository, stage_scratch(project, label, {}) as scratch:
        repository.create_beside(root := (scratch / "work").resolve())
        rules = _ignore_rules(project)
        (root / ".dvcignore").write_bytes(rules)
        (root / "data").symlink_to((project / "data").resolve())
        with ThreadPoolExecutor(core_count()) as pool:
            copies = list(
                pool.map(lambda each: _copy(project, config, name, each, root / str(each.number), rules), combinations)
            )
        for warning in dict.fromkeys(line for copy in copies for line in _unlocated(copy.config.warnings).splitlines()):
            say(warning)
        _share_memos(root, copies, name)
        with chdir(root), Repository.locked(root) as beside:
            _build(beside, copies, name, jobs, elsewhere)
        for copy in (copy for copy in copies if any((copy.folder / LOGS).glob("*"))):
            shutil.copytree(copy.folder / LOGS, project / (kept := logs_folder(label) / str(copy.combination.number)))
            say(f"The logs of #{copy.combination.number} have moved to {kept}.")
        yield copies


def _ignore_rules(project: Path) -> bytes:
    """A .dvcignore above the project may hide files of data/ too."""
    hidden = "".join(f"\n/{escaped(path)}" for path in ignored_paths(project, project / "data"))
    return (content_of(project / ".dvcignore") or b"") + hidden.encode(errors="surrogateescape")


def _copy(project: Path, config: Config, name: str, combination: Combination, folder: Path, rules: bytes) -> Copy:
    params = combination.applied_to(read_yaml(content_of(project / "params.yaml")))
    # No device has measured these artifacts, and nothing is exported.
    gates = {key: gate for key, gate in params.get("gates", {}).get(name, {}).items() if "." not in key}
    write_whole(
        folder / "params.yaml", json.dumps(params | {"gates": {name: gates}, "export": {}}, ensure_ascii=False).encode()
    )
    (folder / ".dvcignore").write_bytes(rules)
    wheels = {wheel for toolchain in config.toolchains() if (wheel := (toolchain.sdk or {}).get("wheel"))}
    for path in ("data", "docker", ARCHIVE if is_packed(project) else "stages", *wheels):
        if (project / path).exists() and not (folder / path).exists():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).symlink_to((project / path).resolve())
    try:
        own = read_config(folder, keep=True)
    except UserError as error:
        raise UserError(f"with {combination}: {_unlocated(str(error))}\nNothing was built.") from None
    stages = {job.record["stage"] for job in needed_jobs(own, name).values()}
    (folder / "dvc.yaml").write_bytes(dvc_yaml.only_ours((project / "dvc.yaml").read_bytes(), stages))
    return Copy(combination, folder, own)


def _unlocated(message: str) -> str:
    """The lines of a copy's params.yaml are not the user's."""
    return re.sub(r"params\.yaml:\d+: ", "", message)


def _share_memos(root: Path, copies: Sequence[Copy], name: str) -> None:
    memos = [
        [job.record["memo"] for job in needed_jobs(copy.config, name).values() if "memo" in job.record]
        for copy in copies
    ]
    (root / MEMOS).mkdir(parents=True)
    for copy, own in zip(copies, memos, strict=True):
        if memos.count(own) > 1:
            (copy.folder / MEMOS).parent.mkdir(parents=True, exist_ok=True)
            (copy.folder / MEMOS).symlink_to(root / MEMOS)


def _build(
    repository: Repository, copies: Sequence[Copy], name: str, jobs: int | None, elsewhere: Elsewhere | None
) -> None:
    orders = [repository.build_order(select(repository.project_stages(copy.folder), [name])) for copy in copies]
    job_of: dict[Stage, Job] = {}
    for copy, order in zip(copies, orders, strict=True):
        for stage in order:
            stage.variant, job_of[stage] = f"#{copy.combination.number}", copy.config.jobs[stage.label]
            stage.hash_input_at("data", repository.project / "data")
    ledger = Ledger(repository, Hashes(repository.project), pull=False)

    def run() -> dict[Stage, Outcome]:
        return run_stages([*job_of], job_of, ledger, View(len(job_of), is_brief=True), jobs, elsewhere)

    outcomes = run()
    timed = {stage: job for stage, job in job_of.items() if job.needs.quiet and outcomes[stage].has_outputs}
    if len({cpu for stage, job in timed.items() for cpu in _cpus(stage.folder, job)}) > 1:
        say("Some of these timings were taken on another CPU, so all are taken again.")
        ledger.afresh = set(timed)
        outcomes = run()
    for copy, order in zip(copies, orders, strict=True):
        copy.is_built = all(outcomes[stage].has_outputs for stage in order)


def _cpus(folder: Path, job: Job) -> list[Any]:
    return [json.loads((folder / path).read_bytes()).get("cpu") for path in job.outputs if path.startswith("metrics/")]
