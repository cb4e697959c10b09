"""edgekiln doctor. Every warning and problem says what to do about it."""

import argparse
import json
import platform
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ruamel.yaml import YAML, YAMLError

from edgekiln import bundled
from edgekiln.console import human_size
from edgekiln.dvc_adapter import Integrity, Repository
from edgekiln.errors import UserError
from edgekiln.files import cache_root
from edgekiln.project.pipeline import read_originals, read_pipeline, refuse_downgrade
from edgekiln.project.root import enclosing_project
from edgekiln.project.settings import describe, ignored_files
from edgekiln.records import Hashes
from edgekiln.run.configure import Config, read_config
from edgekiln.toolchain import conda, local, sdk
from edgekiln.toolchain.engine import Engine, current_engine, find_sdk_image, required_engine, wanted_runtime
from edgekiln.toolchain.spec import Toolchain

LOW_DISK_BYTES = 5_000_000_000
NO_DISK_BYTES = 200_000_000
REMOTE_SECONDS = 30
RWLOCK = ".dvc/tmp/rwlock"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    status = 0
    for finding in examine(enclosing_project()):
        heading = f"{finding.verdict:<9}{finding.topic:<11}"
        print(heading + f"\n{' ' * len(heading)}".join(line.strip() for line in finding.text.splitlines()), flush=True)
        if finding.verdict == "problem":
            status = 1
    return status


@dataclass(frozen=True)
class Finding:
    topic: str
    verdict: Literal["ok", "warning", "problem"]
    text: str


def examine(project: Path | None) -> Iterator[Finding]:
    yield _programs()
    try:
        engine = current_engine()
        yield _runtime(engine)
    except UserError as error:
        engine = None
        yield Finding("runtime", "problem", str(error))
    yield from _disks(project)
    if project is None:
        yield Finding("project", "warning", "this folder is not in a project. `edgekiln init` starts one.")
        return
    try:
        config = read_config(project)
    except UserError as error:
        yield Finding("config", "problem", str(error))
    else:
        yield _config(config)
        yield from (_toolchain(toolchain, engine) for toolchain in config.toolchains())
    if not (project / "data").is_dir():
        yield Finding("data", "warning", "data/ is missing, so nothing can be built. Run `dvc pull`.")
    yield from _pipeline(project)
    yield from _git(project)
    yield from _dvc_records(project)
    remote = _remote(project)
    files = _files(project, with_remote=remote.verdict == "ok")
    if not any(finding.topic == "remote" for finding in files):
        files.append(remote)
    yield from files


def _programs() -> Finding:
    if not shutil.which("git"):
        return Finding("programs", "problem", "git is not on PATH. Install it.")
    if missing := [name for name in ("dvc", "edgekiln") if not shutil.which(name)]:
        where = Path(sys.executable).parent
        return Finding("programs", "problem", f"not on PATH: {', '.join(missing)}. Add {where} to it.")
    return Finding("programs", "ok", "git, dvc and edgekiln are on PATH")


def _runtime(engine: Engine | None) -> Finding:
    if engine is None and wanted_runtime() == "local":
        return Finding("runtime", "ok", "local, as EDGEKILN_RUNTIME asks")
    if engine is None:
        return Finding(
            "runtime", "warning", "no engine answers, so stages run with no sandbox. Start Docker or Podman."
        )
    if platform.machine().lower() not in ("x86_64", "amd64"):
        advice = "EDGEKILN_RUNTIME=local is faster, but its bytes may differ from linux/amd64's."
        return Finding("runtime", "warning", f"{engine.program} emulates linux/amd64 here, slowly. {advice}")
    return Finding("runtime", "ok", f"{engine.program} answers")


def _disks(project: Path | None) -> Iterator[Finding]:
    cache = next(folder for folder in (cache_root(), *cache_root().parents) if folder.exists())
    for folder in {folder.stat().st_dev: folder for folder in (cache, project or cache)}.values():
        free = shutil.disk_usage(folder).free
        text = f"{human_size(free)} free at {folder}"
        if free >= LOW_DISK_BYTES:
            yield Finding("disk", "ok", text)
        else:
            remedy = "Free some with `edgekiln prune`, `dvc gc --workspace` or `docker image prune`."
            yield Finding("disk", "problem" if free < NO_DISK_BYTES else "warning", f"only {text}. {remedy}")


def _config(config: Config) -> Finding:
    if config.warnings:
        return Finding("config", "warning", config.warnings.replace("warning: ", ""))
    return Finding(
        "config", "ok", f"params.yaml is valid: {len(config.models)} model(s), {len(config.targets)} target(s)"
    )


def _toolchain(toolchain: Toolchain, engine: Engine | None) -> Finding:
    try:
        sdk.check(toolchain)
        if toolchain.sdk_image:
            find_sdk_image(engine or required_engine("`sdk.image`"), toolchain)
    except UserError as error:
        return Finding("toolchain", "problem", f"{toolchain.name}: {error}")
    if toolchain.sdk_image or (engine.has(toolchain.tag) if engine else local.is_ready(toolchain)):
        return Finding("toolchain", "ok", f"{toolchain.name} is built")
    if toolchain.uses_conda and (trouble := conda.diagnose(toolchain)):
        return Finding("toolchain", "problem", trouble)
    return Finding("toolchain", "ok", f"{toolchain.name} builds on first use, or now with `edgekiln toolchain build`")


def _pipeline(project: Path) -> Iterator[Finding]:
    try:
        refuse_downgrade(project)
        originals = read_originals(project)
    except UserError as error:
        yield Finding("pipeline", "warning", str(error))
        return
    if originals and originals != read_pipeline(bundled.pipeline_root()):
        text = "this edgekiln comes with a different pipeline. `edgekiln upgrade --dry-run` shows what would change."
        yield Finding("pipeline", "warning", text)


def _git(project: Path) -> Iterator[Finding]:
    # `_pipeline` has reported a pipeline that cannot be read.
    with suppress(UserError):
        if hidden := ignored_files(project):
            remedy = "Change that rule, or run `edgekiln upgrade`, which makes an exception. Then commit the files."
            yield Finding("git", "problem", f"{describe(project, hidden)} {remedy}")


def _files(project: Path, with_remote: bool) -> list[Finding]:
    """Compares the bytes in the workspace, the cache and the remote with DVC's records."""
    found = []
    try:
        with Repository.opened(project) as repository, Hashes.remembered(project) as hashes:
            integrity, stages = Integrity(repository, hashes), repository.needed_stages()
            faults = [fault for stage in stages for fault in integrity.faults(stage)]
            places = {
                "the workspace": [fault.name for fault in faults if fault.in_workspace],
                "DVC's cache": [fault.name for fault in faults if fault.in_cache],
            }
            remedy = f"`edgekiln build{' --pull' * with_remote}` repairs that."
            texts = [f"{_damaged(names, place)} {remedy}" for place, names in places.items() if names]
            texts += filter(None, map(integrity.why_source_is_partial, stages))
            found += [Finding("files", "problem", text) for text in texts]
            if not found:
                found.append(Finding("files", "ok", "none is damaged, in the workspace or in DVC's cache"))
            if with_remote and (names := integrity.damaged_in_remote(stages, "Its files were not checked.")):
                remedy = (
                    "`edgekiln build --pull --push` repairs that; for data/, on a machine that has the files whole."
                )
                found.append(Finding("remote", "problem", f"{_damaged(names, 'the remote')} {remedy}"))
    except UserError as error:
        found.append(Finding("files", "warning", f"they could not all be checked: {error}"))
    return found


def _damaged(names: list[str], place: str) -> str:
    return f"{names[0]}{f' and {len(names) - 1} more are' if names[1:] else ' is'} damaged in {place}."


def _dvc_records(project: Path) -> Iterator[Finding]:
    """DVC rewrites these in place, so a full disk or a crash can leave half of one. A merge can break dvc.lock."""
    rwlock = next((file for folder in (project, *project.parents) if (file := folder / RWLOCK).is_file()), None)
    try:
        if rwlock:
            json.loads(rwlock.read_bytes())
    except ValueError:
        yield Finding("dvc", "problem", f"its list of running stages is damaged. Delete {RWLOCK}.")
    try:
        if (project / "dvc.lock").is_file():
            YAML(typ="safe").load(project / "dvc.lock")
    except YAMLError:
        remedy = "Delete it, or restore it with git; `dvc repro` then takes what was built from the run cache."
        yield Finding("dvc", "problem", f"dvc.lock is damaged, or holds a merge's markers. {remedy}")


def _remote(project: Path) -> Finding:
    """In a thread that can be abandoned, since clients retry an unreachable remote for minutes."""
    found: list[Finding] = []
    thread = threading.Thread(target=lambda: found.append(_reach_remote(project)), daemon=True)
    thread.start()
    thread.join(REMOTE_SECONDS)
    silent = f"no answer in {REMOTE_SECONDS} s. Check the network, and the address in `dvc remote list`."
    return found[0] if found else Finding("remote", "problem", silent)


def _reach_remote(project: Path) -> Finding:
    try:
        with Repository.opened(project) as repository:
            name = repository.default_remote()
            if not name:
                return Finding("remote", "warning", "none, so nothing is shared. Add one: dvc remote add -d NAME URL")
            repository.check_remote("Check `dvc remote list` and your credentials. For S3, install edgekiln[s3].")
            return Finding("remote", "ok", f"{name} answers")
    except UserError as error:
        return Finding("remote", "problem", str(error))
