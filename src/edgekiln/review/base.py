"""The base: the project as it was committed at a git revision, which each target's verdict compares it with."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.errors import UserError
from edgekiln.files import content_of
from edgekiln.packed import ARCHIVE
from edgekiln.programs import capture, git, git_file
from edgekiln.records import Entry, read_lock, read_yaml
from edgekiln.review.pairing import pair_with_bases

DEVICES = "metrics/devices"
USUAL_DEFAULTS = ("main", "master", "trunk", "develop")
SHALLOW = (
    "this clone is too shallow to hold the merge base with the default branch. Fetch that branch with its history "
    "(on GitHub, set `fetch-depth: 0`), or name a base with `--against`."
)
# The keys of a model that decide what its float pipeline answers, besides the weights.
MODEL_KEYS = ("preprocess", "inputs", "task")


class NoBase(Exception):
    """There is a base, but it cannot be read here."""


def _commit(project: Path, name: str) -> str:
    return git(project, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")


def _default_branch(project: Path) -> tuple[str, list[str]]:
    """Its name, and its refs here and on the remotes. A remote's HEAD names it, or else it has a usual name."""
    listed = git(project, "for-each-ref", "--format=%(refname) %(symref)", "refs/heads", "refs/remotes")
    refs = {ref: target for ref, _, target in (line.partition(" ") for line in listed.splitlines())}

    def branch(ref: str) -> str:
        return ref.split("/", 2 if ref.startswith("refs/heads/") else 3)[-1]

    heads = sorted((ref for ref in refs if refs[ref]), key=lambda ref: ref != "refs/remotes/origin/HEAD")
    for name in (*(branch(refs[ref]) for ref in heads), *USUAL_DEFAULTS, git(project, "config", "init.defaultBranch")):
        if own := [ref for ref in refs if branch(ref) == name]:
            return name, own
    return "", []


@dataclass(frozen=True)
class Revision:
    project: Path
    name: str
    commit: str

    @classmethod
    def find(cls, project: Path, name: str) -> "Revision":
        if not (commit := _commit(project, name)):
            raise UserError(
                f"--against: git knows no revision {name!r} here. Name a branch, a tag or a commit. "
                "In a shallow clone, fetch it first."
            )
        return cls(project, name, commit)

    @classmethod
    def usual(cls, project: Path) -> "Revision | None":
        """The merge base with the default branch, which on that branch is HEAD. None before the first commit."""
        if not (head := _commit(project, "HEAD")):
            return None
        name, refs = _default_branch(project)
        if git(project, "symbolic-ref", "--quiet", "HEAD") in refs:
            return cls(project, "HEAD", head)
        if refs and (commit := git(project, "merge-base", head, *refs)):
            return cls(project, name if commit == _commit(project, name) else commit[:7], commit)
        if git(project, "rev-parse", "--is-shallow-repository") == "true":
            raise NoBase(SHALLOW)
        return cls(project, "HEAD", head)

    def read(self, path: str) -> bytes | None:
        return git_file(self.project, self.commit, path)

    def differs(self, *paths: str) -> bool:
        return capture(["git", "diff", "--quiet", self.commit, "--", *paths], self.project).returncode != 0


@dataclass(frozen=True)
class _Side:
    """One model's project, then or now."""

    model: str
    lock: dict[str, Entry]
    params: dict[str, Any]

    def planned(self, file: str) -> str | None:
        """The hash of a file of the model's plan, as a stage read it."""
        path = f"build/models/{self.model}/plan/{file}"
        return next((entry.inputs[path] for entry in self.lock.values() if path in entry.inputs), None)

    def settings(self, section: str, name: str) -> dict[str, Any]:
        entries = self.params.get(section)
        found = entries.get(name) if isinstance(entries, dict) else None
        return {key: value for key, value in found.items() if key != "unconfirmed"} if isinstance(found, dict) else {}

    @property
    def sources(self) -> tuple[str | None, dict[str, Any]]:
        """What the model's plan was made from: the hash of data/, and the model's settings."""
        plan = self.lock.get(f"plan@{self.model}")
        return plan.inputs.get("data") if plan else None, self.settings("models", self.model)

    def targets(self) -> dict[str, Any]:
        """The model of each."""
        sections = (entries for entries in self.params.values() if isinstance(entries, dict))
        entries = (item for entries in sections for item in entries.items())
        return {str(name): entry["model"] for name, entry in entries if isinstance(entry, dict) and "model" in entry}


def compare(revision: Revision, jobs: dict[str, Any], project: Path) -> dict[str, dict[str, Any]]:
    """For each target, the fields of the pipeline's `Base`. `project` may be a sweep's copy of the revision's."""
    locks = read_lock(revision.read("dvc.lock")), read_lock(content_of(project / "dvc.lock"))
    params = read_yaml(revision.read("params.yaml")), read_yaml(content_of(project / "params.yaml"))
    code_differs, found, built = revision.differs("stages", ARCHIVE), {}, {}

    for name, target in jobs["report"]["settings"]["targets"].items():
        files, model = target["metric_files"], target["model"]
        then, now = (_Side(model, *side) for side in zip(locks, params, strict=True))
        own, current = _committed(revision, *files), _metrics({path: content_of(project / path) for path in files}, "")
        built[name] = current
        sibling = {} if own else _sibling(revision, then, now, current.get("holdout_id"))
        same_weights, same_images, same_calibration = (
            _same(then, now, (own or sibling).get(key), current.get(key), file, code_differs)
            for key, file in (("source_id", "source.json"), ("holdout_id", "holdout.json"), ("", "calibration.json"))
        )
        steps = (step for job in jobs.values() if job.get("section") and job["name"] == name for step in job["steps"])
        changes = {
            "weights": same_weights is False,
            "holdout images or labels": same_images is False,
            "calibration images": not same_calibration and bool(then.planned("calibration.json")) and not code_differs,
            "settings": any(
                then.settings(*key) != now.settings(*key) for key in ((target["section"], name), ("models", model))
            ),
            "toolchain": revision.differs(*{f"docker/{step['toolchain']['name']}" for step in steps}),
            "the pipeline's code": code_differs,
        }
        # On the same images, a new `scoring_id` is also what shows an edit to one of the user's functions.
        rescored = bool(same_images) and not code_differs and own.get("scoring_id") != current.get("scoring_id")
        fed_otherwise = any(then.sources[1].get(key) != now.sources[1].get(key) for key in MODEL_KEYS)
        found[name] = {
            "revision": revision.name,
            "metrics": own,
            "sibling": sibling,
            "same_images": same_images,
            "model_changed": same_weights is False or fed_otherwise or (rescored and "scoring_id" in own),
            "changed": [what for what, has_changed in changes.items() if has_changed and own],
            "devices": _device_metrics(revision, name, own.get("artifact_id", "")),
        }
    pair_with_bases(revision.project, project, found, built, jobs["report"]["settings"]["gates"])
    return found


def _sibling(revision: Revision, then: _Side, now: _Side, holdout_id: str | None) -> dict[str, Any]:
    """The metrics of another target of this model, or of a model on the same images that has since lost its name."""
    found = []
    for name, model in then.targets().items():
        if model == now.model or not now.settings("models", str(model)):
            metrics = _committed(revision, f"metrics/{name}.json")
            same_images = holdout_id is not None and metrics.get("holdout_id") == holdout_id
            found += [(same_images, "samples" in metrics, metrics)] if model == now.model or same_images else []
    return max(found, key=lambda each: each[:2])[2] if found else {}


def _committed(revision: Revision, *paths: str) -> dict[str, Any]:
    try:
        return _metrics({path: revision.read(path) for path in paths}, f" at {revision.name}")
    except UserError as error:
        raise NoBase(f"{error} Commit a new build there, or name another base with `--against`.") from None


def _device_metrics(revision: Revision, name: str, artifact_id: str) -> dict[str, dict[str, Any]]:
    """By label, for the devices that the target has now. A record that was stale then is left out."""
    paths = (path.relative_to(revision.project) for path in (revision.project / DEVICES).glob(f"*/{name}.json"))
    records = {path.parent.name: _committed(revision, str(path)) for path in paths}
    return {label: record for label, record in records.items() if record.get("artifact_id") == artifact_id}


def _same(
    then: _Side, now: _Side, old_id: str | None, new_id: str | None, planned: str, code_differs: bool
) -> bool | None:
    """Whether a part of the model's plan is the same. Another pipeline may describe the same files in other bytes."""
    same_sources = bool(then.sources[0]) and then.sources == now.sources
    if old_id and new_id:
        return old_id == new_id or (code_differs and same_sources)
    return True if same_sources or (then.planned(planned) and then.planned(planned) == now.planned(planned)) else None


def _metrics(files: dict[str, bytes | None], where: str) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for path, content in files.items():
        try:
            metrics |= json.loads(content or b"{}")
        except (ValueError, TypeError):
            raise UserError(f"{path}{where} is not a JSON object; is a merge unfinished?") from None
    return metrics
