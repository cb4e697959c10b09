"""Adds a model to a project: its files under data/, and its entries in params.yaml."""

import os
from pathlib import Path

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import write_whole
from edgekiln.project.additions import Additions, copy_place
from edgekiln.project.config import Config, read_config
from edgekiln.project.git_ignored import keep_in_git
from edgekiln.project.holdout_overlap import separate_holdout
from edgekiln.project.new_model import NewModel
from edgekiln.project.tracking import DataTracking, files_that_dvc_writes
from edgekiln.review.lock import content_of


def add_model(project: Path, model: NewModel) -> list[str]:
    """Gives the names of the new targets. If anything fails, the project is left as it was."""
    params, sources = (project / "params.yaml").resolve(), model.sources
    read = content_of(params)
    before = _config_without(model, project)
    if (project / "data.dvc").is_file() and not (project / "data").is_dir():
        raise UserError("data/ is missing. Run `dvc pull` first.")
    tracking = DataTracking.find(project)
    sources.avoid(project, tracking.pieces, model.name)
    separate_holdout(sources, project)
    copies = {place: sources.files_in(place) for place in sources.to_copy(project)}
    if taken := [place for place in copies if os.path.lexists(project / place)]:
        raise UserError(f"the project already has {', '.join(taken)}, and nothing is overwritten. Use another --name.")

    text, after = model.added_to((read or b"").decode("utf-8-sig"), project)
    if after.warnings != before.warnings:
        say(after.warnings)

    # Naming the new places adds them to data.dvc and leaves the rest of it as it is, even after a partial pull.
    is_whole = (project / "data.dvc").is_file()
    tracked = list(copies) if is_whole else tracking.targets(list(sources.files)) if tracking.pieces else []
    of_dvc = ["data.dvc"] if is_whole else files_that_dvc_writes(tracked)
    copied = {path: source for place in copies.values() for path, source in place.items()}
    additions = Additions.of(project, {}, copied, of_dvc)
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
