"""Starts a project: git, DVC, the pipeline, the data and a first params.yaml."""

import os
from pathlib import Path

from edgekiln import bundled
from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.programs import capture
from edgekiln.project import ignore_files, pipeline
from edgekiln.project.additions import Additions, copy_place
from edgekiln.project.dvc_config import set_safe_defaults
from edgekiln.project.git_ignored import keep_in_git
from edgekiln.project.holdout_overlap import separate_holdout
from edgekiln.project.new_model import NewModel, empty_params, resolve
from edgekiln.project.root import is_project
from edgekiln.project.tracking import DVC, DataTracking, files_that_dvc_writes, run
from edgekiln.project.workflow import git_top, workflow_files
from edgekiln.run.claims import claim_outputs, occupied
from edgekiln.run.guard import hash_data
from edgekiln.run.scratch import SCRATCH_ROOT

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
    sources.avoid(project, tracking.pieces, model.name)
    separate_holdout(sources, project)
    copies = {place: sources.files_in(place) for place in sources.to_copy(project)}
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
    copied = {path: source for place in copies.values() for path, source in place.items()}
    additions = Additions.of(project, files, copied, of_dvc)
    with additions.undone_on_failure(project, [*ignore_files.NAMES, *of_dvc], [".git", ".dvc", str(SCRATCH_ROOT)]):
        (project / "data").mkdir(exist_ok=True)
        for place, content in copies.items():
            copy_place(project, place, content)
        is_new = _start_repositories(project) or (is_resumed and _is_empty_repository(project))
        pipeline.write_files(project, ignore_files.with_missing_lines(project))
        keep_in_git(project, [*files, *of_dvc])
        tracking.add(tracked)
        claim_outputs(project, outputs)
        hash_data(project)
        set_safe_defaults(project)
        # A folder is a project once it has dvc.yaml, so that comes last.
        pipeline.write_files(project, dict(sorted(files.items(), key=lambda item: item[0] == "dvc.yaml")))
    return is_new and _commit(project, [*files, *ignore_files.NAMES, *of_dvc, ".dvc"])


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
    if found is None:
        run(["git", "init"], project)
    if not any((folder / ".dvc").is_dir() for folder in (project, *project.parents) if folder.is_relative_to(top)):
        run([*DVC, "init", *([] if top == project else ["--subdir"])], project)
    return found is None


def _is_empty_repository(project: Path) -> bool:
    return (
        git_top(project) == project and capture(["git", "rev-parse", "--verify", "HEAD"], cwd=project).returncode != 0
    )


def _commit(project: Path, paths: list[str]) -> bool:
    """`dvc exp run` and `dvc metrics diff` need a commit to start from. With no git identity, the user makes it."""
    capture(["git", "add", "--", *paths], cwd=project)
    return capture(["git", "commit", "--quiet", "--message", "Start an edgekiln project"], cwd=project).returncode == 0
