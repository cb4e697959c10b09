"""edgekiln prune: removes what removed models and targets left behind, but only files that are as dvc.lock has them."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgekiln.commands.options import add_dry_run
from edgekiln.dvc_adapter import Repository
from edgekiln.files import SCRATCH_ROOT, is_locked, overlap, remove, remove_empty_folders
from edgekiln.project import dvc_yaml
from edgekiln.project.root import find_project
from edgekiln.records import is_our_command
from edgekiln.run.claims import release_claims
from edgekiln.run.configure import read_config
from edgekiln.run.job import OUTPUT_FOLDERS
from edgekiln.run.memo import MEMOS
from edgekiln.run.scratch import LOGS, logs_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dry_run(parser)


def run(args: argparse.Namespace) -> int:
    project = find_project()
    # A mistake in params.yaml must not be taken for a removed target.
    read_config(project)
    with Repository.locked(project) as repository:
        labels, locked = {stage.label for stage in repository.project_stages()}, repository.lock_entries()
        gone = [label for label in locked if label not in labels]
        outputs = _unused_outputs(repository, [locked[label] for label in gone])
        files = {file for output in outputs for file in repository.files_as_recorded(output)}
        leftovers, removed, kept = sorted(_scratch_and_logs(project, labels)), [], []
        for path in sorted({project / output["path"] for output in outputs}):
            present = {file for file in (path, *path.rglob("*")) if file.is_file()}
            kept += sorted(present - files)
            removed += [path] if present and present <= files else sorted(present & files)
        removed += filter(Path.is_dir, leftovers)

        if not args.dry_run:
            for path in (*files, *leftovers):
                remove(path)
                remove_empty_folders(path.parent, below=project / path.relative_to(project).parts[0])
            remove(project / MEMOS)
            release_claims(project, [output["path"] for output in outputs])
            if gone:
                repository.drop_lock_entries(gone)

    for item in (*(path.relative_to(project) for path in removed), *(f"{label} from dvc.lock" for label in gone)):
        print(f"{'Would remove' if args.dry_run else 'Removed'} {item}")
    for path in kept:
        print(f"{'Would keep' if args.dry_run else 'Kept'} {path.relative_to(project)}: dvc.lock does not record it.")
    if not (removed or gone):
        print("Nothing to prune.")
    elif not args.dry_run:
        print("DVC's cache still holds the outputs; `dvc gc --workspace` frees that space.")
    return 0


def _unused_outputs(repository: Repository, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The outputs of edgekiln's stages among these entries of dvc.lock, unless another stage now has the path."""
    in_use = repository.tracked_paths()

    def is_unused(path: Path) -> bool:
        is_ours = path.parts[0] in OUTPUT_FOLDERS and ".." not in path.parts
        return is_ours and not any(overlap(repository.project / path, used) for used in in_use)

    ours = (entry for entry in entries if is_our_command(entry.get("cmd")))
    return [output for entry in ours for output in entry.get("outs", []) if is_unused(Path(output["path"]))]


def _scratch_and_logs(project: Path, labels: set[str]) -> Iterator[Path]:
    """The scratch folders that killed stages left, and the locks and logs of stages that are gone."""
    definitions = dvc_yaml.parse((project / "dvc.yaml").read_bytes())["stages"]
    stages = {name for name, stage in definitions.items() if dvc_yaml.is_ours(stage)}
    for path in (project / SCRATCH_ROOT).glob("*"):
        label = path.name.removesuffix(".lock")
        # `export`, `measure` and `edgekiln run` work here without DVC's lock.
        is_idle = not is_locked(path.with_name(f"{label}.lock"))
        if label.partition("@")[0] in stages and is_idle and (path.is_dir() or label not in labels):
            yield path
    current = {project / logs_folder(label) for label in labels}
    for path in (project / LOGS).glob("*@*"):
        if path.is_dir() and path.name.partition("@")[0] in stages and path not in current:
            yield path
