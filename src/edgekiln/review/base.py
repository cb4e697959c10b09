"""A project as it was committed at a git revision, for `edgekiln check --against`."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.errors import UserError
from edgekiln.packed import ARCHIVE
from edgekiln.programs import capture
from edgekiln.review import devices
from edgekiln.review.lock import Entry, content_of, read_lock, read_yaml


@dataclass(frozen=True)
class Revision:
    project: Path
    name: str
    commit: str

    @classmethod
    def find(cls, project: Path, name: str) -> "Revision":
        found = capture(["git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"], project)
        if found.returncode:
            raise UserError(
                f"--against: git knows no revision {name!r} here. Name a branch, a tag or a commit. "
                "In a shallow clone, fetch it first."
            )
        return cls(project, name, found.stdout.strip())

    def read(self, path: str) -> bytes | None:
        shown = subprocess.run(
            ["git", "cat-file", "blob", f"{self.commit}:./{path}"], cwd=self.project, capture_output=True
        )
        return None if shown.returncode else shown.stdout

    def differs(self, *paths: str) -> bool:
        return capture(["git", "diff", "--quiet", self.commit, "--", *paths], self.project).returncode != 0


@dataclass(frozen=True)
class _Side:
    """One target, then or now."""

    metrics: dict[str, Any]
    lock: dict[str, Entry]
    params: dict[str, Any]

    def planned(self, model: str, file: str) -> str | None:
        """The hash of a file of the model's plan, as a stage read it."""
        path = f"build/models/{model}/plan/{file}"
        return next((entry.inputs[path] for entry in self.lock.values() if path in entry.inputs), None)

    def settings(self, section: str, name: str) -> Any:
        entries = self.params.get(section)
        return entries.get(name) if isinstance(entries, dict) else None


def compare(revision: Revision, jobs: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each target: its `metrics` at the revision, whether they are of the `same_images`, and what has `changed`."""
    project = revision.project
    locks = read_lock(revision.read("dvc.lock")), read_lock(content_of(project / "dvc.lock"))
    params = read_yaml(revision.read("params.yaml")), read_yaml(content_of(project / "params.yaml"))
    code_differs, found = revision.differs("stages", ARCHIVE), {}
    for name, target in jobs["report"]["settings"]["targets"].items():
        files, model = target["metric_files"], target["model"]
        then = _Side(
            _metrics({path: revision.read(path) for path in files}, f" at {revision.name}"), locks[0], params[0]
        )
        now = _Side(_metrics({path: content_of(project / path) for path in files}, ""), locks[1], params[1])
        same_images = _same(then, now, "holdout_id", model, "holdout.json")
        own_steps = (
            step for job in jobs.values() if job.get("section") and job["name"] == name for step in job["steps"]
        )
        changes = {
            "weights": _same(then, now, "source_id", model, "source.json") is False,
            "holdout images or labels": same_images is False,
            "calibration images": then.planned(model, "calibration.json") != now.planned(model, "calibration.json"),
            "settings": any(
                then.settings(*key) != now.settings(*key) for key in ((target["section"], name), ("models", model))
            ),
            "toolchain": revision.differs(*{f"docker/{step['toolchain']['name']}" for step in own_steps}),
            "the pipeline's code": code_differs,
        }
        changed = [what for what, has_changed in changes.items() if has_changed and then.metrics]
        found[name] = {"metrics": then.metrics, "same_images": same_images, "changed": changed}
        found[name]["devices"] = _device_metrics(revision, name, then.metrics.get("artifact_id", ""))
    return found


def _device_metrics(revision: Revision, name: str, artifact_id: str) -> dict[str, dict[str, Any]]:
    """By label, for the devices that the target has now. A record that was stale then is left out."""
    paths = (path.relative_to(revision.project) for path in (revision.project / devices.FOLDER).glob(f"*/{name}.json"))
    records = {
        path.parent.name: _metrics({str(path): revision.read(str(path))}, f" at {revision.name}") for path in paths
    }
    return {label: record for label, record in records.items() if record.get("artifact_id") == artifact_id}


def _same(then: _Side, now: _Side, key: str, model: str, planned: str) -> bool | None:
    """Metrics of format 1 have no ids, but the lock has the hash of the plan that they came from."""
    if key in then.metrics and key in now.metrics:
        return bool(then.metrics[key] == now.metrics[key])
    before, after = then.planned(model, planned), now.planned(model, planned)
    return before == after if before and after else None


def _metrics(files: dict[str, bytes | None], where: str) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for path, content in files.items():
        try:
            metrics |= json.loads(content or b"{}")
        except (ValueError, TypeError):
            raise UserError(f"{path}{where} is not a JSON object; is a merge unfinished?") from None
    return metrics
