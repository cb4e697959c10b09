"""provenance.json: what an artifact was made from and with, and how to feed it."""

import hashlib
import re
import sys
from pathlib import Path
from typing import Any

from stages.lib.step.files import FRAME, files_of, read_json, sha256, write_json
from stages.lib.step.job import Job

FORMAT = 1
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def write_provenance(job: Job, folder: Path, *, calibrated: bool, **more: Any) -> None:
    """Call it last: it hashes every file in `folder`. `calibrated` says whether the samples shaped the artifact."""
    interface = read_json(job.graph_folder / "interface.json")
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / "provenance.json")
    record = {
        "format": FORMAT,
        "name": job.name,
        "stage": job.stage,
        "model": job.model,
        "source": read_json(job.graph_folder / "source.json"),
        "samples": _samples(job) if calibrated else None,
        "settings": job.settings,
        "preprocess": {**job.preprocess.to_json(), **_resolved_input(interface)},
        "inputs": interface["inputs"],
        "toolchains": {step["toolchain"]["name"]: _pins(step["toolchain"]) for step in job.steps},
        **more,
        "files": {path.relative_to(folder).as_posix(): sha256(path) for path in files},
    }
    write_json(folder / "provenance.json", record)


def source_id(job: Job) -> str:
    """A short hash of the float model's content."""
    source = read_json(job.graph_folder / "source.json")
    hashes = [file["sha256"] for file in (source, *source["external"])]
    return (hashlib.sha256("".join(hashes).encode()).hexdigest() if source["external"] else source["sha256"])[:12]


def artifact_id(folder: Path) -> str:
    """A short hash of an artifact's files as they are now. New pins that give the same files leave it the same."""
    names = [name for name in read_json(folder / "provenance.json")["files"] if (folder / name).is_file()]
    return hashlib.sha256("".join(f"{sha256(folder / name)}  {name}\n" for name in names).encode()).hexdigest()[:12]


def _samples(job: Job) -> dict[str, Any]:
    plan = read_json(job.plan_folder / "calibration.json")
    files = (file for sample in plan["samples"] for file in files_of(sample))
    lines = "".join(f"{each['sha256']}  {each['path']}{f'#{each[FRAME]}' if FRAME in each else ''}\n" for each in files)
    return {
        "count": len(plan["samples"]),
        "skipped": len(plan["skipped"]),
        "sha256": hashlib.sha256(lines.encode(errors="surrogateescape")).hexdigest(),
    }


def _resolved_input(interface: dict[str, Any]) -> dict[str, Any]:
    if interface["image"] is None:
        return {}
    first, *paired = (
        {"input": each["name"], "layout": each["layout"], "size": each["size"], "dtype": each["dtype"]}
        for each in interface["images"]
    )
    return first | ({"paired_inputs": paired} if paired else {})


def _pins(toolchain: dict[str, Any]) -> dict[str, Any]:
    """Where a toolchain has a lock for each Python version, the one for this step's Python was installed."""
    folder = Path("docker", toolchain["name"])
    own = folder / f"requirements-{PYTHON}.txt"
    lock = (own if own.is_file() else folder / "requirements.txt").read_text(encoding="utf-8")
    packages = dict(re.findall(r"^([\w.-]+)==([^\s;\\]+)", lock, flags=re.MULTILINE))
    if (conda := Path("docker", toolchain["name"], "conda.lock")).is_file():
        packages.update(re.findall(r"^([\w.-]+) (\S+ \S+)", conda.read_text(encoding="utf-8"), flags=re.MULTILINE))
    return {"sha256": toolchain["sha256"], "packages": packages}
