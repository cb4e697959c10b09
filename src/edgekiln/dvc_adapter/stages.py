"""DVC's stages, and the files that it has recorded for each, as the rest of the host sees them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

import networkx
from dvc.output import Output
from dvc.repo import Repo
from dvc.stage import Stage as DvcStage
from dvc_data.hashfile.hash_info import HashInfo
from dvc_data.hashfile.tree import Tree
from dvc_objects.errors import ObjectFormatError

from edgekiln.records import is_our_command


class Outcome(Enum):
    UNCHANGED = "up to date"
    RESTORED = "restored"
    BUILT = "built"
    FAILED = "failed"
    SKIPPED = "skipped"


class StageError(Exception):
    """DVC could not check, restore or record a stage. The message is for the user."""


@dataclass(eq=False)
class Stage:
    """A stage of a dvc.yaml, or a .dvc file."""

    in_dvc: DvcStage
    needs: list["Stage"] = field(default_factory=list, repr=False)
    """The stages whose outputs it reads."""
    dependents: set["Stage"] = field(default_factory=set, repr=False)
    """The stages that wait for it, directly or through others."""

    @property
    def label(self) -> str:
        """STAGE@NAME, STAGE, or the .dvc file's path."""
        return str(getattr(self.in_dvc, "name", None) or self.in_dvc.addressing)

    @property
    def folder(self) -> Path:
        """Where its command runs."""
        return Path(self.in_dvc.wdir)

    @property
    def inputs(self) -> list[str]:
        """Its `deps`, from the folder where its command runs."""
        return [dependency.def_path for dependency in self.in_dvc.deps]

    @property
    def arguments(self) -> list[str] | None:
        """The arguments for edgekiln, unless this is a data source, a frozen stage or a stage of the user's own."""
        command = self.in_dvc.cmd
        return command.split()[1:] if is_our_command(command) and not self.in_dvc.frozen else None


def stages_of(graph: networkx.DiGraph) -> dict[DvcStage, Stage]:
    """In DVC's graph, an edge points from a stage to one that it needs."""
    stages = {node: Stage(node) for node in graph}
    for node, stage in stages.items():
        stage.needs = [stages[need] for need in graph[node]]
        stage.dependents = {stages[dependent] for dependent in networkx.ancestors(graph, node)}
    return stages


@dataclass(frozen=True)
class Recorded:
    """A file, or the listing of a folder, with the name of its object in the cache and in the remote."""

    path: Path
    oid: str

    @property
    def md5(self) -> str:
        return self.oid.removesuffix(".dir")

    @property
    def is_listing(self) -> bool:
        return self.oid.endswith(".dir")


def recorded_by(stage: Stage) -> Iterator[Recorded]:
    """A listing comes before its files, which are left out if the cache has no whole listing by then."""
    for out in filter(_is_stored, stage.in_dvc.outs):
        yield (whole := Recorded(Path(out.fs_path), out.hash_info.value))
        if whole.is_listing:
            yield from files_of(stage.in_dvc.repo, whole) or ()


def files_of(repo: Repo, output: Recorded) -> list[Recorded] | None:
    """None for a folder whose listing is not in the cache."""
    if not output.is_listing:
        return [output]
    try:
        tree = Tree.load(repo.cache.local, HashInfo("md5", output.oid))
    except (FileNotFoundError, ObjectFormatError, KeyError, TypeError):
        return None
    return [Recorded(output.path.joinpath(*key), str(info.value)) for key, _, info in tree if info]


def _is_stored(out: Output) -> bool:
    """DVC 2's hashes are not those of a file's bytes."""
    return bool(out.hash_info and out.hash_name == "md5" and out.is_in_repo)
