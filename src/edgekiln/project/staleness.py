"""Which scores are out of date. `dvc status` would call everything stale in a clone that has not pulled."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from edgekiln import released
from edgekiln.run.job import CONFIG

MODEL_STAGES = ("plan", "prepare", "calibrate")
# A model's plan also lists its targets, and a change to one of them concerns no other.
OF_TARGETS = ("files", "sample_minimums", *released.PLAN_KEYS_OF_TARGETS)

Locked = dict[str, dict[str, str]]


def stale_targets(project: Path, fresh: Path) -> dict[str, str]:
    """Target -> what has changed since it was scored. `fresh` holds the job files for params.yaml as it is now."""
    locked, data = _locked_inputs(project), _data_hash(project)
    stale = {}
    for name, target in json.loads((fresh / CONFIG / "report.json").read_bytes())["settings"]["targets"].items():
        model = target["model"]
        own = [path for path in (fresh / CONFIG).glob(f"*/{name}.json") if path.parent.name not in MODEL_STAGES]
        if any(_differs(locked, fresh, path.parent.name, name) for path in own):
            stale[name] = "its settings have"
        elif _differs(locked, fresh, "prepare", model) or _plan_differs(locked, project, fresh, model):
            stale[name] = "its model's settings have"
        elif (planned := locked.get(f"plan@{model}", {}).get("data")) and data not in (planned, None):
            stale[name] = "data.dvc has"
    return stale


def _differs(locked: Locked, root: Path, stage: str, name: str) -> bool:
    """Whether the stage last ran with another job file than the one under `root`."""
    job = f"{CONFIG}/{stage}/{name}.json"
    digest = hashlib.md5((root / job).read_bytes(), usedforsecurity=False).hexdigest()
    return locked.get(f"{stage}@{name}", {}).get(job, digest) != digest


def _plan_differs(locked: Locked, project: Path, fresh: Path, model: str) -> bool:
    """This needs the job file that `plan` ran with, which a clone has once it has pulled."""
    job = f"{CONFIG}/plan/{model}.json"
    if not _differs(locked, fresh, "plan", model) or not (project / job).is_file():
        return False
    if _differs(locked, project, "plan", model):
        return False
    before, after = (json.loads((root / job).read_bytes())["settings"] for root in (project, fresh))
    return any(before.get(key) != value for key, value in after.items() if key not in OF_TARGETS)


def _locked_inputs(project: Path) -> Locked:
    try:
        stages = _read(project / "dvc.lock")["stages"]
        return {name: {dep["path"]: dep.get("md5") for dep in stage.get("deps", [])} for name, stage in stages.items()}
    except (KeyError, TypeError, AttributeError):
        return {}


def _data_hash(project: Path) -> str | None:
    try:
        return str(_read(project / "data.dvc")["outs"][0]["md5"])
    except (LookupError, TypeError):
        return None


def _read(file: Path) -> Mapping[str, Any]:
    try:
        return dict(YAML(typ="safe").load(file))
    except (OSError, YAMLError, TypeError, ValueError):
        return {}
