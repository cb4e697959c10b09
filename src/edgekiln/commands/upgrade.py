"""edgekiln upgrade: brings a project's pipeline up to the one that comes with this edgekiln."""

import argparse
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from edgekiln import bundled
from edgekiln.commands.options import add_dry_run
from edgekiln.console import print_table, say
from edgekiln.errors import UserError
from edgekiln.files import write_files
from edgekiln.packed import ARCHIVE, ORIGINALS, code_root, is_packed
from edgekiln.project import dvc_yaml, pipeline
from edgekiln.project.merge import Merge, merge_pipeline
from edgekiln.project.pipeline import Files
from edgekiln.project.root import changing, find_project
from edgekiln.project.settings import keep_in_git, pipeline_files, set_safe_defaults, with_missing_lines
from edgekiln.project.workflow import upgraded_workflow
from edgekiln.run.configure import read_config
from edgekiln.run.step import ask_pipeline


@dataclass(frozen=True)
class Upgrade:
    """`mine` is the project's pipeline now, and `originals` is what edgekiln last gave it."""

    project: Path
    originals: Files
    mine: Files
    new: Files
    merge: Merge
    packed: bool
    """Whether the project is packed afterwards."""

    @classmethod
    def plan(cls, project: Path, prefer: str | None = None, pack: bool = False) -> "Upgrade":
        pipeline.refuse_downgrade(project)
        code_root(project)
        originals, mine = pipeline.read_originals(project), pipeline.read_pipeline(project)
        new = pipeline.read_pipeline(bundled.pipeline_root())
        merge = merge_pipeline(originals, mine, new, prefer)
        if originals != new:
            _regenerate_stages(merge, originals, mine, new)
        upgrade = cls(project, originals, mine, new, merge, pack or is_packed(project))
        if pack and not upgrade.can_pack:
            edited = ", ".join(path for path in merge.notes if path.startswith("stages/"))
            reason = f"you have edited {edited}" if edited else f"{ORIGINALS} is not there to compare it with"
            raise UserError(f"only an unedited stages/ can be packed, and {reason}. Run `upgrade` without --pack.")
        if upgrade.packed and "dvc.yaml" in merge.conflicts and prefer == "mark":
            raise UserError(
                f"your edits to dvc.yaml conflict with the upgrade:\n{merge.conflicts['dvc.yaml']}\n"
                "In a packed project, take one side with `--conflicts mine` or `--conflicts new`, then edit the file."
            )
        return upgrade

    @property
    def can_pack(self) -> bool:
        """Whether packing would lose nothing of the user's."""
        is_unedited = pipeline.code_of(self.merge.files) == pipeline.code_of(self.new) and not self.merge.patches
        return bool(self.originals) and is_unedited

    @cached_property
    def changes(self) -> dict[str, list[str]]:
        """The pipeline's files that are added, updated and removed."""
        after = self.merge.files
        return {
            "added": [path for path in after if path not in self.mine],
            "updated": [path for path in after if self.mine.get(path, after[path]) != after[path]],
            "removed": [path for path in self.mine if path not in after],
        }

    @cached_property
    def workflow(self) -> Files:
        return upgraded_workflow(self.project)

    def reruns(self) -> list[str]:
        """The stages whose job, command or dependencies change. UserError if the new pipeline refuses params.yaml."""
        with _as_project(self.merge.files | pipeline.users_settings(self.project)) as upgraded:
            after = {label: job.record for label, job in read_config(upgraded).jobs.items()}
        try:
            before = {label: job.record for label, job in read_config(self.project).jobs.items()}
        except UserError:
            before = {}
        old, new = (dvc_yaml.parse(files["dvc.yaml"])["stages"] for files in (self._before, self._after))
        changed = [path for path in {*self._before, *self._after} if self._before.get(path) != self._after.get(path)]
        rerun = []
        for stage, definition in new.items():
            deps = definition.get("do", definition).get("deps", [])
            touched = not _tracked(definition) <= _tracked(old.get(stage, {})) or any(
                Path(path).is_relative_to(dep) for path in changed for dep in deps
            )
            has_many = dvc_yaml.is_ours(definition) and "foreach" in definition
            labels = [label for label in after if label.startswith(f"{stage}@")] if has_many else [stage]
            rerun += [label for label in labels if touched or before.get(label) != after.get(label)]
        return rerun

    def broken_functions(self) -> dict[str, list[str]]:
        """The user's Python files under data/ that import what the new pipeline lacks. They are DVC's, so stay."""
        files = (file for file in (self.project / "data").rglob("*.py") if file.is_file())
        found = {file: self.merge.moves.broken_imports(file.read_bytes(), self.merge.files) for file in sorted(files)}
        return {file.relative_to(self.project).as_posix(): names for file, names in found.items() if names}

    def apply(self) -> None:
        """The archive is written after the other files, so an upgrade that is interrupted can be run again."""
        if pipeline.read_pipeline(self.project) != self.mine:
            raise UserError("the pipeline's files were edited meanwhile, so nothing was changed. Run `upgrade` again.")
        written = {path: content for path, content in self._after.items() if self._before.get(path) != content}
        archive = {path: written.pop(path) for path in list(written) if path.startswith(".edgekiln/")}
        others = self.merge.patches | with_missing_lines(self.project) | pipeline.schema_file()
        others |= self.workflow
        gone = [path for path in self._before if path not in self._after]
        write_files(self.project, others | written | (archive if self.packed else {}))
        pipeline.remove_files(self.project, gone)
        write_files(self.project, archive)
        keep_in_git(self.project, pipeline_files(self.project))

    @cached_property
    def _before(self) -> Files:
        paths = pipeline.project_files(self.mine, self.originals, packed=is_packed(self.project))
        return {path: (self.project / path).read_bytes() for path in paths if (self.project / path).is_file()}

    @cached_property
    def _after(self) -> Files:
        return pipeline.project_files(self.merge.files, self.new, packed=self.packed)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dry_run(parser)
    parser.add_argument(
        "--conflicts",
        choices=["mine", "new", "mark"],
        help="where you and the upgrade changed the same lines: take one side, or write git's markers (default: stop)",
    )
    parser.add_argument("--pack", action="store_true", help=f"replace an unedited stages/ with one file, {ARCHIVE}")


def run(args: argparse.Namespace) -> int:
    project = find_project()
    with changing(project):
        return _upgrade(project, args)


def _upgrade(project: Path, args: argparse.Namespace) -> int:
    upgrade = Upgrade.plan(project, args.conflicts, args.pack)
    conflicts = upgrade.merge.conflicts
    for path, hunks in conflicts.items():
        print(f"Conflict in {path}:\n{hunks}\n")
    if conflicts and args.conflicts is None:
        raise UserError(
            f"your edits conflict with the upgrade in {', '.join(conflicts)}, so nothing was changed. "
            "Run it again with `--conflicts mark` to settle them by hand, or with `mine` or `new`."
        )
    set_safe_defaults(project, args.dry_run)
    _describe(upgrade, is_packing=upgrade.packed and not is_packed(project))
    if args.dry_run:
        print("This was a dry run: nothing was changed.")
        return 0
    upgrade.apply()
    if conflicts:
        raise UserError(
            f"settle the markers and other conflicts in {', '.join(conflicts)}. "
            "`dvc status` then says which stages rerun."
        )
    return 0


def _describe(upgrade: Upgrade, is_packing: bool) -> None:
    print_table(upgrade.merge.notes.items())
    counts = ", ".join(f"{len(paths)} {change}" for change, paths in upgrade.changes.items() if paths)
    print(f"The pipeline's files: {counts}." if counts else "The pipeline is up to date.")
    for path in upgrade.workflow:
        print(f"{path} is brought up to date, and keeps your edits.")
    if is_packing:
        print(f"{ARCHIVE} replaces stages/. `edgekiln eject` unpacks it again.")
    elif upgrade.can_pack and not upgrade.packed:
        print("You have not edited stages/. `edgekiln upgrade --pack` replaces it with one file, and rebuilds nothing.")
    for file, names in upgrade.broken_functions().items() if counts else ():
        say(f"warning: edit {file}, which imports what the new pipeline does not have: {', '.join(names)}.")
    if (counts or is_packing) and not upgrade.merge.conflicts:
        _print_reruns(upgrade)


def _print_reruns(upgrade: Upgrade) -> None:
    try:
        reruns = upgrade.reruns()
    except UserError as error:
        say(f"warning: after the upgrade, fix this before you run `dvc repro`:\n{error}")
        return
    if reruns:
        print(f"\nThese stages will rerun, and so will any that reads an output that changes:\n  {' '.join(reruns)}")
    else:
        print("\nNo stage will rerun.")


def _regenerate_stages(merge: Merge, originals: Files, mine: Files, new: Files) -> None:
    """dvc.yaml is generated from the targets' declarations, so a target of the user's own needs that done again."""
    if not any(re.fullmatch(r"stages/targets/\w+/declaration\.py", path) for path in merge.files.keys() - new.keys()):
        return
    # If the target cannot be loaded, `reruns` says why.
    with suppress(UserError), _as_project(merge.files) as upgraded:
        generated = ask_pipeline(upgraded, "stages.tools.schema.dvc_yaml").encode()
        original = dvc_yaml.with_generated_stages(originals.get("dvc.yaml", new["dvc.yaml"]), mine["dvc.yaml"])
        if merged := dvc_yaml.merged_by_key(original, mine["dvc.yaml"], generated):
            merge.files["dvc.yaml"], merge.notes["dvc.yaml"] = merged, "generated again, with your targets and stages"
            merge.conflicts.pop("dvc.yaml", None)


@contextmanager
def _as_project(files: Files) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="edgekiln-") as folder:
        write_files(Path(folder), files)
        yield Path(folder)


def _tracked(definition: dict[str, Any]) -> set[str]:
    """What dvc.lock records of a stage. DVC reruns it for a new entry here, but not for one that is taken away."""
    stage = definition.get("do", definition)
    entries = {f"cmd {stage.get('cmd')}", *(f"params {json.dumps(entry)}" for entry in stage.get("params", []))}
    entries |= {f"dep {path}" for path in stage.get("deps", [])}
    outputs = [entry for key in ("outs", "metrics", "plots") for entry in stage.get(key, [])]
    return entries | {f"out {entry if isinstance(entry, str) else next(iter(entry))}" for entry in outputs}
