"""Which scores are out of date. `dvc status` would call everything stale in a clone that has not pulled.

A score is current if dvc.lock holds an unbroken chain of hashes from today's inputs to today's metrics file. A link
that cannot be checked counts as broken.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgekiln.files import content_of, digests
from edgekiln.records import Listing, folder_md5, md5, read_lock, read_yaml
from edgekiln.review.replanning import plans_the_same
from edgekiln.run.job import CONFIG, job_files, read_job

WorkspaceHash = Callable[[str], str | None]
"""DVC's hash of a path as it is now, or None if it is not there."""

# A model's plan lists these settings by target, and a change to one target's concerns no other.
BY_TARGET = ("files", "holds_names", "sample_minimums")
NO_NAMED_FILES = md5(b"{}\n")
REBUILD = "Run `dvc repro`."


def stale_targets(project: Path, jobs: Path, workspace_hash: WorkspaceHash = lambda path: None) -> dict[str, str]:
    """Why each such target is out of date. `jobs` holds build/config for params.yaml as it is now."""
    chain = _Chain(project, jobs, workspace_hash)
    found = {}
    for name in filter(chain.was_built, chain.records["report"]["settings"]["targets"]):
        if chain.is_damaged(name):
            found[name] = (
                f"the files in artifacts/{name} are not those that were built and scored. "
                f"`edgekiln build {name}` restores them; add `--push` if they came like this from the remote."
            )
        elif reason := chain.fault_of(name):
            found[name] = f"its scores are out of date: {reason}"
    return found


def _files_in(folder: Path) -> dict[str, Path]:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path for path in files}


class _Chain:
    def __init__(self, project: Path, jobs: Path, workspace_hash: WorkspaceHash) -> None:
        self._project, self._jobs, self._workspace_hash = project, jobs, workspace_hash
        self._replanned: dict[str, bool] = {}
        self._lock = read_lock(content_of(project / "dvc.lock"))
        self._job_files = {label: file.read_bytes() for label, file in job_files(jobs).items()}
        self.records: dict[str, Any] = {label: json.loads(content) for label, content in self._job_files.items()}
        self._producers = {path: label for label, record in self.records.items() for path in record["outputs"]}
        self._listings: dict[str, Listing | None] = {}

    def was_built(self, target: str) -> bool:
        """Also where a failed stage has taken its scores away."""
        own = (label for label, record in self.records.items() if record.get("section") and record["name"] == target)
        return any(label in self._lock for label in own) or (self._project / f"metrics/{target}.json").exists()

    def is_damaged(self, target: str) -> bool:
        """The lock is not enough: `dvc commit` records whatever is there."""
        path = f"artifacts/{target}"
        entry = self._lock.get(self._producers.get(path, ""))
        # Of the bytes themselves. DVC remembers a pulled file by the hash that it should have had.
        present = {name: digests(file, "md5", "sha256") for name, file in _files_in(self._project / path).items()}
        if entry is None or not present:
            return False
        if folder_md5({name: each[0] for name, each in present.items()}) != entry.outputs.get(path):
            return True
        try:
            built = json.loads((self._project / path / "provenance.json").read_bytes())["files"]
        except (OSError, ValueError, KeyError):
            return True
        return not built.items() <= {(name, each[1]) for name, each in present.items()}

    def fault_of(self, target: str) -> str | None:
        """The first broken link, in the order of the stages."""
        visited: set[str] = set()

        def visit(label: str) -> str | None:
            if label in visited:
                return None
            visited.add(label)
            if label not in self._lock:
                return f"dvc.lock has no record of {label}. {REBUILD}"
            inputs = self._lock[label].inputs
            upstream = (self._producers[output] for path in inputs if (output := self._output_holding(path)))
            return next(filter(None, map(visit, upstream)), None) or self._fault_in(label, target)

        scores = (f"metrics/{target}.json", f"metrics/{target}.speed.json", f"artifacts/{target}")
        return next(filter(None, (visit(self._producers[path]) for path in scores if path in self._producers)), None)

    def _fault_in(self, label: str, target: str) -> str | None:
        entry, job = self._lock[label], f"{CONFIG}/{label.replace('@', '/')}.json"
        is_same = entry.inputs.get(job) == md5(self._job_files[label]) or self._differs_for_others(label, job, target)
        if not (is_same or self._plans_alike(label, "data")):
            return f"the settings, code or toolchain of {label} have changed since it ran. {REBUILD}"
        for path in dict.fromkeys([*entry.inputs, *self.records[label]["inputs"]]):
            hashes = [] if path == job else self._hashes_of(path)
            if hashes is None:
                return f"it cannot be told whether {path} is what {label} read. Run `dvc pull`, or `dvc repro`."
            if any(digest != entry.inputs.get(path) for digest in hashes) and not self._plans_alike(label, path):
                return f"{path} has changed since {label} ran. {REBUILD}"
        for path in self.records[label]["outputs"]:
            if path.startswith("metrics/") and md5(content_of(self._project / path) or b"") != entry.outputs.get(path):
                return f"{path} is not what {label} wrote. {REBUILD}"
        return None

    def _plans_alike(self, label: str, path: str) -> bool:
        """Whether a plan comes out the same, for all that has changed. A data.dvc must not record a third state."""
        now = self._workspace_hash(path) if self.records[label]["needs"].get("data") else None
        if now is None or not {*(self._hashes_of(path) or ())} <= {now, self._lock[label].inputs.get(path)}:
            return False
        if label not in self._replanned:
            job = read_job(self._project, job_files(self._jobs)[label], label)
            self._replanned[label] = plans_the_same(self._project, job, self._lock[label].outputs)
        return self._replanned[label]

    def _differs_for_others(self, label: str, job: str, target: str) -> bool:
        """Whether a plan's job has changed only in what other targets ask of it. That takes the old job file."""
        old = content_of(self._project / job)
        if old is None or md5(old) != self._lock[label].inputs.get(job):
            return False
        before, after = (_as_seen_by(json.loads(content), target) for content in (old, self._job_files[label]))
        return before == after

    def _output_holding(self, path: str) -> str | None:
        return next(
            (each.as_posix() for each in (Path(path), *Path(path).parents) if each.as_posix() in self._producers), None
        )

    def _hashes_of(self, path: str) -> list[str | None] | None:
        """What each record of an input says that it is now, or None if there is none."""
        output = self._output_holding(path)
        if output is None:
            tracked = read_yaml(content_of(self._project / f"{path}.dvc")).get("outs") or [{}]
            found: list[str | None] = list(filter(None, [self._workspace_hash(path), tracked[0].get("md5")]))
            return found or self._without_record(path)
        if (producer := self._lock.get(self._producers[output])) is None:
            return None
        if output == path:
            return [producer.outputs.get(path)]
        if output not in self._listings:
            self._listings[output] = self._listing(output, producer.outputs.get(output))
        listing = self._listings[output]
        return None if listing is None else [listing.get(path.removeprefix(f"{output}/"))]

    def _without_record(self, path: str) -> list[str | None] | None:
        """A source that is there was not hashed only because the caller left that to DVC."""
        return [] if (self._project / path).exists() else None

    def _listing(self, folder: str, digest: str | None) -> Listing | None:
        """The files of an output. The lock has only the folder's hash, so a listing is proved against that."""
        in_workspace = {name: digests(file, "md5")[0] for name, file in _files_in(self._project / folder).items()}
        named = self.records[self._producers[folder]]["settings"].get("files", {})
        from_readers = {f"files/{name}.json": NO_NAMED_FILES for name in named} | {
            path.removeprefix(f"{folder}/"): read
            for label, entry in self._lock.items()
            for path, read in entry.inputs.items()
            if label in self.records and path.startswith(f"{folder}/")
        }
        return next((listing for listing in (in_workspace, from_readers) if folder_md5(listing) == digest), None)


def _as_seen_by(record: dict[str, Any], target: str) -> dict[str, Any]:
    own = {key: record["settings"][key].get(target) for key in BY_TARGET if key in record["settings"]}
    return record | {"settings": record["settings"] | own}
