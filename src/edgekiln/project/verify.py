"""Rebuilds artifacts from the sources, in another folder and with no cache, and compares the bytes."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

from edgekiln.console import say
from edgekiln.dvc_adapter import make_throwaway_repository
from edgekiln.errors import UserError, did_you_mean
from edgekiln.files import cache_folder, remove
from edgekiln.parallel.build import build
from edgekiln.project import dvc_yaml, pipeline
from edgekiln.project.config import Config, read_config
from edgekiln.project.differences import folder_differences


@dataclass(frozen=True)
class Verdict:
    """`origin` lists the model's intermediate files that differ too, in the order of the stages."""

    name: str
    differences: dict[str, list[str]]
    origin: dict[str, list[str]]


def verify(project: Path, names: Sequence[str], jobs: int | None, keep: bool) -> Iterator[Verdict]:
    config = read_config(project)
    names = _targets(project, config, names)
    outputs = {f"artifacts/{name}" for name in names}
    stages = [label for label, job in config.jobs.items() if outputs.intersection(job.outputs)]
    with _other_folder(project, config, keep) as other:
        with chdir(other):
            if not build(other, config, stages, jobs):
                raise UserError("the rebuild failed, so nothing was compared.")
        for name in names:
            differences = folder_differences(project, other, f"artifacts/{name}")
            yield Verdict(
                name, differences, _origin(project, other, config.targets[name]["model"]) if differences else {}
            )


def _targets(project: Path, config: Config, names: Sequence[str]) -> list[str]:
    for name in names:
        if name not in config.targets:
            raise UserError(f"params.yaml has no target {name!r}. {did_you_mean(name, config.targets)}")
    exempt = [] if names else [name for name, target in config.targets.items() if not target["reproducible"]]
    if exempt:
        say(f"Skipped {', '.join(exempt)}: the toolchain does not promise the same bytes. Name a target to try it.")
    chosen = list(dict.fromkeys(names or (name for name in config.targets if name not in exempt)))
    if not chosen:
        raise UserError("there is no target to verify.")
    if missing := [
        path for path in ("data", *(f"artifacts/{name}" for name in chosen)) if not (project / path).is_dir()
    ]:
        raise UserError(f"the project has no {', '.join(missing)}. Run `dvc pull` or `dvc repro` first.")
    return chosen


@contextmanager
def _other_folder(project: Path, config: Config, keep: bool) -> Iterator[Path]:
    other = Path(tempfile.mkdtemp(dir=cache_folder("verify"))).resolve()
    try:
        pipeline.write_files(other, pipeline.read_pipeline(project))
        _drop_users_stages(other / "dvc.yaml")
        for name in ("params.yaml", ".dvcignore"):
            if (project / name).is_file():
                shutil.copyfile(project / name, other / name)
        wheels = {wheel for toolchain in config.toolchains() if (wheel := (toolchain.sdk or {}).get("wheel"))}
        for name in ("data", *wheels):
            if not (other / name).exists() and (project / name).exists():
                (other / name).parent.mkdir(parents=True, exist_ok=True)
                (other / name).symlink_to((project / name).resolve())
        make_throwaway_repository(other)
        yield other
    finally:
        if keep:
            say(f"The rebuild is kept in {other}")
        else:
            remove(other)


def _drop_users_stages(file: Path) -> None:
    """data/ is the source here. A stage of the user's that writes into it would reach the project through the link."""
    document = dvc_yaml.parse(file.read_bytes())
    stages = document["stages"].items()
    ours = {name: stage for name, stage in stages if dvc_yaml.is_our_command(stage.get("do", stage).get("cmd"))}
    # Only `vars` that are written out come along. Those from a file serve the user's own stages.
    variables = [entry for entry in document.get("vars") or [] if isinstance(entry, dict)]
    file.write_text(json.dumps({"vars": variables, "stages": ours}, default=str), encoding="utf-8")


def _origin(project: Path, other: Path, model: str) -> dict[str, list[str]]:
    for part in ("plan", "graph", "statistics"):
        folder = f"build/models/{model}/{part}"
        both = (project / folder).is_dir() and (other / folder).is_dir()
        if both and (differences := folder_differences(project, other, folder)):
            return differences
    return {}
