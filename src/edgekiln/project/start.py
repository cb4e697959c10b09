"""Starts a project, with git, DVC, the pipeline, the data and a first params.yaml, and adds models to one."""

import os
from collections import ChainMap
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from edgekiln import bundled
from edgekiln.console import say
from edgekiln.dvc_adapter import Repository
from edgekiln.errors import UserError
from edgekiln.files import SCRATCH_ROOT, content_of, write_files, write_whole
from edgekiln.programs import capture, git
from edgekiln.project import pipeline
from edgekiln.project.additions import Additions, copy_place
from edgekiln.project.guard import hash_data
from edgekiln.project.new_model import NewModel, empty_params, resolve
from edgekiln.project.root import is_project
from edgekiln.project.settings import IGNORE_FILES, keep_in_git, set_safe_defaults, with_missing_lines
from edgekiln.project.sources import separate_holdout
from edgekiln.project.workflow import git_top, workflow_files
from edgekiln.records import dvc_folder
from edgekiln.run.claims import claim_outputs, occupied
from edgekiln.run.configure import Config, read_config

# `configure` writes these. The other stages' outputs depend on params.yaml.
CONFIGURE_OUTPUTS = ("build/config", "build/results/_index.json")


def start_project(project: Path, model: NewModel, *, github: bool, is_resumed: bool) -> bool:
    """Whether the project was committed. If anything fails, the folder is left as it was.

    `is_resumed` says that an earlier run was killed here, so an empty git repository may be edgekiln's own.
    """
    root, sources = bundled.pipeline_root(), model.sources
    bundled_files = pipeline.read_pipeline(root)
    files = pipeline.project_files(bundled_files, bundled_files, packed=True) | pipeline.schema_file()
    _refuse_to_overwrite(project, [*files, "params.yaml", "dvc.lock", "stages/__init__.py", "stages.py"])
    _refuse_outputs(project, ["artifacts", *CONFIGURE_OUTPUTS])
    tracking = DataTracking.find(project)
    tracking.check_can_track_whole()
    if github:
        files |= workflow_files(project)
    copies = _planned_copies(project, model, tracking)
    _refuse_to_overwrite(project, list(copies))

    text = empty_params(model.name)
    text, config = model.added_to(text, root) if sources.files else (text, resolve(text, root))
    outputs = [path for job in config.jobs.values() for path in job.outputs]
    _refuse_outputs(project, outputs)
    if config.warnings:
        say(config.warnings)

    files["params.yaml"] = text.encode()
    tracked = tracking.targets(list(sources.files))
    of_dvc = files_that_dvc_writes(tracked)
    additions = Additions.of(project, files, ChainMap(*copies.values()), of_dvc)
    with additions.undone_on_failure(project, [*IGNORE_FILES, *of_dvc], [".git", ".dvc", str(SCRATCH_ROOT)]):
        (project / "data").mkdir(exist_ok=True)
        for place, content in copies.items():
            copy_place(project, place, content)
        is_new = _start_repositories(project) or (is_resumed and _is_empty_repository(project))
        write_files(project, with_missing_lines(project))
        keep_in_git(project, [*files, *of_dvc])
        tracking.add(tracked)
        claim_outputs(project, outputs)
        hash_data(project)
        set_safe_defaults(project)
        # A folder is a project once it has dvc.yaml, so that comes last.
        write_files(project, dict(sorted(files.items(), key=lambda item: item[0] == "dvc.yaml")))
    return is_new and _commit(project, [*files, *IGNORE_FILES, *of_dvc, ".dvc"])


def _planned_copies(project: Path, model: NewModel, tracking: "DataTracking") -> dict[str, dict[str, Path]]:
    """For each new place under data/, its files with their sources."""
    model.sources.avoid(project, tracking.pieces, model.name)
    separate_holdout(model.sources, project)
    return {place: model.sources.files_in(place) for place in model.sources.to_copy(project)}


def _refuse_to_overwrite(project: Path, paths: list[str]) -> None:
    if project.exists() and not project.is_dir():
        raise UserError(f"{project} is a file. Name a folder for the project.")
    if is_project(project):
        raise UserError(f"{project} is a project already. `edgekiln add` adds a model to it.")
    taken = [path for path in paths if os.path.lexists(project / path)]
    taken += [name for name in ("docker", "data", "build", "metrics", "plots") if (project / name).is_file()]
    if taken:
        shown = ", ".join(taken[:5])
        raise UserError(f"{project} already has {shown}, and nothing is overwritten. {_elsewhere(project)}")


def _refuse_outputs(project: Path, outputs: list[str]) -> None:
    if taken := occupied(project, outputs):
        raise UserError(f"{project} already has {', '.join(taken)}, which a build would replace. {_elsewhere(project)}")


def _elsewhere(project: Path) -> str:
    return f"Start the project in a subfolder, such as `edgekiln init {project / 'edge'}`."


def _start_repositories(project: Path) -> bool:
    """Joins the git and DVC repositories that the folder lies in, if any. Whether git's is new."""
    found = git_top(project)
    top = found or project
    if found is None and (answer := capture(["git", "init"], project)).returncode:
        raise UserError(answer.stderr.strip())
    if not any((folder / ".dvc").is_dir() for folder in (project, *project.parents) if folder.is_relative_to(top)):
        Repository.create(project, subdir=top != project)
    return found is None


def _is_empty_repository(project: Path) -> bool:
    return git_top(project) == project and not git(project, "rev-parse", "--verify", "HEAD")


def _commit(project: Path, paths: list[str]) -> bool:
    """`dvc exp run` and `dvc metrics diff` need a commit to start from. With no git identity, the user makes it."""
    capture(["git", "add", "--", *paths], cwd=project)
    return capture(["git", "commit", "--quiet", "--message", "Start an edgekiln project"], cwd=project).returncode == 0


def add_model(project: Path, model: NewModel) -> list[str]:
    """Gives the names of the new targets. If anything fails, the project is left as it was."""
    params, sources = (project / "params.yaml").resolve(), model.sources
    read = content_of(params)
    before = _config_without(model, project)
    if (project / "data.dvc").is_file() and not (project / "data").is_dir():
        raise UserError("data/ is missing. Run `dvc pull` first.")
    tracking = DataTracking.find(project)
    copies = _planned_copies(project, model, tracking)
    if taken := [place for place in copies if os.path.lexists(project / place)]:
        raise UserError(f"the project already has {', '.join(taken)}, and nothing is overwritten. Use another --name.")

    text, after = model.added_to((read or b"").decode("utf-8-sig"), project)
    if after.warnings != before.warnings:
        say(after.warnings)

    # Naming the new places adds them to data.dvc and leaves the rest of it as it is, even after a partial pull.
    is_whole = (project / "data.dvc").is_file()
    tracked = list(copies) if is_whole else tracking.targets(list(sources.files)) if tracking.pieces else []
    of_dvc = ["data.dvc"] if is_whole else files_that_dvc_writes(tracked)
    additions = Additions.of(project, {}, ChainMap(*copies.values()), of_dvc)
    with additions.undone_on_failure(project, [*of_dvc, ".gitignore"]):
        for place, content in copies.items():
            copy_place(project, place, content)
        keep_in_git(project, of_dvc)
        tracking.add(tracked)
        # All of that can take minutes, in which the user may have saved params.yaml.
        while (saved := content_of(params)) != read:
            say("params.yaml has changed meanwhile, so the model is added to it as it is now.")
            read, before = saved, _config_without(model, project)
            text, after = model.added_to((read or b"").decode("utf-8-sig"), project)
        write_whole(params, text.encode())
    return [name for name in after.targets if name not in before.targets]


def _config_without(model: NewModel, project: Path) -> Config:
    config = read_config(project)
    if model.name in config.models:
        raise UserError(f"params.yaml already has a model {model.name!r}. Give the new one another name with --name.")
    return config


@dataclass(frozen=True)
class DataTracking:
    """Has DVC track the files under data/: as one folder, or piece by piece where the user already does that."""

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
        if not (project / "data.dvc").is_file():
            return
        with Repository.opened(project) as repository:
            if repository.has_changed("data.dvc"):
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
        if targets:
            with Repository.opened(self.project) as repository:
                repository.add(targets)


def files_that_dvc_writes(targets: list[str]) -> list[str]:
    return [path for target in targets for path in (f"{target}.dvc", str(Path(target).with_name(".gitignore")))]


def _tracked_pieces(project: Path) -> list[Path]:
    data = project / "data"
    if (project / "data.dvc").is_file() or not dvc_folder(project):
        return []
    with Repository.opened(project) as repository:
        return [path for path in repository.tracked_paths() if path.is_relative_to(data)]
