"""What a score was measured on, so that two scores can be told to be comparable or not."""

import hashlib
import json
from typing import Any

from stages.lib.samples.picking import CALIBRATED_ON
from stages.lib.samples.samples import Samples
from stages.lib.step.files import PAIRED, read_json
from stages.lib.step.job import Job
from stages.lib.step.provenance import artifact_id, source_id


def identity(job: Job, samples: Samples) -> dict[str, Any]:
    found = {"samples": len(samples), "holdout_id": holdout_id(samples.entries), "source_id": source_id(job)}
    found |= {"artifact_id": artifact_id(job.artifact_folder), "scoring_id": _scoring_id(job, samples)}
    provenance = job.artifact_folder / "provenance.json"
    calibrated = read_json(provenance).get("samples")
    if calibrated and (shared := sum(CALIBRATED_ON in entry for entry in samples.entries)):
        found[CALIBRATED_ON] = shared
    return found


def holdout_id(entries: list[dict[str, Any]]) -> str:
    """Of the samples' content and labels, whatever their names and order."""

    def content(entry: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in entry.items() if key not in ("path", CALIBRATED_ON)}
        return kept | (
            {PAIRED: {name: content(file) for name, file in entry[PAIRED].items()}} if PAIRED in entry else {}
        )

    lines = sorted(json.dumps(content(entry), sort_keys=True) for entry in entries)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


def _scoring_id(job: Job, samples: Samples) -> str:
    """Of all that decides a score but the artifact and the machine."""
    facts = holdout_id(samples.entries), job.preprocess.to_json(), job.task.to_json(), samples.plan["functions"]
    return hashlib.sha256(json.dumps([source_id(job), *facts], sort_keys=True).encode()).hexdigest()[:12]
