"""DVC's stages, as the rest of the host sees them."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

import networkx
from dvc.stage import Stage as DvcStage

from edgekiln.project.dvc_yaml import is_our_command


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
