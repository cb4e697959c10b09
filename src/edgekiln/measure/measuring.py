"""One target on one device: from its export to its record."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from edgekiln.export.making import made_export
from edgekiln.measure import agent
from edgekiln.measure.link import Device, exchange
from edgekiln.measure.records import parse_result
from edgekiln.review.gather import Review


@dataclass(frozen=True)
class Request:
    """What the agent is asked to do."""

    threads: int
    runs: int | None
    holdout: bool
    install: bool


def measure(project: Path, name: str, review: Review, device: Device, request: Request) -> dict[str, Any]:
    """The export is forced, since a device's gate cannot pass before it is measured. The device deletes it."""
    artifact_id = review["metrics"][name]["artifact_id"]
    with made_export(project, name, review, forced=True, with_float=True, with_holdout=request.holdout) as export:
        folder, out = export.folder, export.scratch / "out"
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        if request.holdout:
            images = json.loads((out / agent.HOLDOUT).read_bytes())["files"]
            files |= {path: project / path for path in images} | {agent.HOLDOUT: out / agent.HOLDOUT}
        result = exchange(device, asdict(request) | {"python": device.program}, files, export.scratch / "work/device")
        record = parse_result(result, f"what {device.label} sent", name, artifact_id)
        if request.holdout:
            export.run(export.job.steps[-1])
            record |= json.loads((out / "scores.json").read_bytes())
    return record
