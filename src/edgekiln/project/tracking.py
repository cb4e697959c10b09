"""Has DVC track the files under data/: as one folder, or piece by piece where the user already does that."""

import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.programs import capture

DVC = (sys.executable, "-P", "-m", "dvc")


@dataclass(frozen=True)
class DataTracking:
    project: Path
    pieces: list[Path]
    """The parts of data/ that a .dvc file or a stage tracks by themselves."""

    @classmethod
    def find(cls, project: Path) -> "DataTracking":
        return cls(project, _tracked_pieces(project) if project.is_dir() else [])

    def check_can_track_whole(self) -> None:
        """UserError if tracking data/ as one folder would lose something that is tracked now."""
        project = self.project
        if self.pieces or not project.is_dir():
            return
        if capture(["git", "ls-files", "data"], cwd=project).stdout:
            raise UserError(
                f"git tracks files in {project / 'data'}, which DVC must track as a whole. Run "
                f"`git rm -r --cached data` first, or use a subfolder, such as `edgekiln init {project / 'edge'}`."
            )
        status = [*DVC, "status", "-q", "data.dvc"]
        if (project / "data.dvc").is_file() and capture(status, cwd=project, env=_without_statistics()).returncode:
            raise UserError("data/ is not what data.dvc records. Run `dvc pull data.dvc` or `dvc add data` first.")

    def targets(self, places: Collection[str]) -> list[str]:
        """What to `dvc add`, so that these places are tracked."""
        if not self.pieces:
            return ["data"]
        outermost = [place for place in places if not any(Path(other) in Path(place).parents for other in places)]
        return [path for place in outermost for path in self._untracked(self.project / place)]

    def _untracked(self, path: Path) -> list[str]:
        if any(path.is_relative_to(piece) for piece in self.pieces):
            return []
        if any(piece.is_relative_to(path) for piece in self.pieces):
            inside = (entry for entry in sorted(path.iterdir()) if entry.name[0] != "." and entry.suffix != ".dvc")
            return [found for entry in inside for found in self._untracked(entry)]
        is_in_git = bool(capture(["git", "ls-files", "--", path], cwd=self.project).stdout)
        return [] if is_in_git else [path.relative_to(self.project).as_posix()]

    def add(self, targets: list[str]) -> None:
        """With no relinking, the files stay as they are. So an interrupt cannot leave the only copy in the cache."""
        if targets:
            run([*DVC, "add", "--no-relink", "--", *targets], self.project)


def files_that_dvc_writes(targets: list[str]) -> list[str]:
    return [path for target in targets for path in (f"{target}.dvc", str(Path(target).with_name(".gitignore")))]


def run(command: list[str], project: Path) -> None:
    answer = capture(command, cwd=project, env=_without_statistics())
    if answer.returncode:
        raise UserError(answer.stderr.strip().removeprefix("ERROR: "))


def _without_statistics() -> dict[str, str]:
    """`dvc init` runs before there is a .dvc/config that could turn them off."""
    return os.environ | {"DVC_NO_ANALYTICS": "1"}


def _tracked_pieces(project: Path) -> list[Path]:
    data = project / "data"
    if (project / "data.dvc").is_file() or not any(
        (folder / ".dvc").is_dir() for folder in (project, *project.parents)
    ):
        return []
    from edgekiln.dvc_adapter import Repository

    with Repository.opened(project) as repository:
        return [path for path in repository.tracked_paths() if path.is_relative_to(data)]
