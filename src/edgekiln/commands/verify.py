"""edgekiln verify [NAME...]: rebuilds artifacts in another folder and with no cache, and compares the bytes."""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

from edgekiln.commands.options import add_jobs
from edgekiln.console import say
from edgekiln.dvc_adapter import create_throwaway
from edgekiln.errors import UserError, did_you_mean
from edgekiln.files import cache_folder, remove, sha256, write_files
from edgekiln.parallel.build import build
from edgekiln.project import dvc_yaml, pipeline
from edgekiln.project.root import find_project
from edgekiln.project.sources import sidecars
from edgekiln.project.tool import run_tool
from edgekiln.run.configure import Config, read_config

MOST = 5
BLOCK_BYTES = 1 << 20
ABSENT = "(absent)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="*", help="targets (default: all that promise the same bytes)")
    add_jobs(parser)
    parser.add_argument("--keep", action="store_true", help="keep the rebuild, and say where it is")


def run(args: argparse.Namespace) -> int:
    project, status = find_project(), 0
    config = read_config(project)
    names = _targets(project, config, args.names)
    outputs = {f"artifacts/{name}" for name in names}
    stages = [label for label, job in config.jobs.items() if outputs.intersection(job.outputs)]
    with _other_folder(project, config, args.keep) as other:
        with chdir(other):
            if not build(other, config, stages, args.jobs):
                raise UserError("the rebuild failed, so nothing was compared.")
        for name in names:
            differences = _folder_differences(project, other, f"artifacts/{name}")
            print(f"{name}: {'DIFFERENT' if differences else 'identical'}")
            if differences:
                status = 1
                _print(differences, "  ")
                _print_origin(project, other, config.targets[name]["model"])
    if status:
        print("If `dvc status` shows changes, the project's artifacts may only be out of date.")
    return status


def _print(differences: dict[str, list[str]], indent: str) -> None:
    for file, places in differences.items():
        print(f"{indent}{file}", *places, sep=f"\n{indent}  ")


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
    needed = "data", *(f"artifacts/{name}" for name in chosen)
    if missing := [path for path in needed if not (project / path).is_dir()]:
        raise UserError(f"the project has no {', '.join(missing)}. Run `dvc pull` or `dvc repro` first.")
    return chosen


@contextmanager
def _other_folder(project: Path, config: Config, keep: bool) -> Iterator[Path]:
    other = Path(tempfile.mkdtemp(dir=cache_folder("verify"))).resolve()
    try:
        write_files(other, pipeline.read_pipeline(project) | pipeline.users_settings(project))
        (other / "dvc.yaml").write_bytes(dvc_yaml.only_ours((other / "dvc.yaml").read_bytes()))
        wheels = {wheel for toolchain in config.toolchains() if (wheel := (toolchain.sdk or {}).get("wheel"))}
        for name in ("data", *wheels):
            if not (other / name).exists() and (project / name).exists():
                (other / name).parent.mkdir(parents=True, exist_ok=True)
                (other / name).symlink_to((project / name).resolve())
        create_throwaway(other)
        yield other
    finally:
        if keep:
            say(f"The rebuild is kept in {other}")
        else:
            remove(other)


def _print_origin(project: Path, other: Path, model: str) -> None:
    """The first of the model's intermediate folders that differs too, in the order of the stages."""
    for part in ("plan", "graph", "statistics"):
        folder = f"build/models/{model}/{part}"
        both = (project / folder).is_dir() and (other / folder).is_dir()
        if both and (differences := _folder_differences(project, other, folder)):
            print("  An earlier stage differs already:")
            return _print(differences, "    ")


def _folder_differences(project: Path, rebuilt: Path, folder: str) -> dict[str, list[str]]:
    """For each file, where it differs: the key, node, tensor or byte. Empty when the folders hold the same bytes."""
    sides = [
        {path.relative_to(root): path for path in (root / folder).rglob("*") if _counts(path)}
        for root in (project, rebuilt)
    ]
    found = {}
    for name in sorted({*sides[0], *sides[1]}):
        old, new = (side.get(name) for side in sides)
        if old is None or new is None:
            found[str(name)] = [f"only in the {'rebuild' if old is None else 'project'}"]
        elif sha256(old) != sha256(new):
            places = _places(project, old, new)
            found[str(name)] = places[:MOST] + [f"and {len(places) - MOST} more"] * (len(places) > MOST)
    return found


def _counts(path: Path) -> bool:
    return path.is_file() and not path.name.startswith((".DS_Store", "._"))


def _places(project: Path, old: Path, new: Path) -> list[str]:
    places: list[str] = []
    if old.name.endswith((".onnx", ".onnx.data")):
        places = _in_onnx(project, *(path.with_name(path.name.removesuffix(".data")) for path in (old, new)))
    elif old.suffix == ".json":
        try:
            places = list(_in_json(json.loads(old.read_bytes()), json.loads(new.read_bytes()), ""))
        except ValueError:
            places = []
    return places or [_in_bytes(old, new)]


def _in_onnx(project: Path, old: Path, new: Path) -> list[str]:
    files = {
        f"data/{side}/{name}": model.parent / name
        for side, model in (("project", old), ("rebuild", new))
        for name in (model.name, *sidecars(model))
    }
    settings = {"project": f"data/project/{old.name}", "rebuild": f"data/rebuild/{new.name}"}
    return list(run_tool(project, "verify", settings, files))


def _in_json(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from _in_json(old.get(name, ABSENT), new.get(name, ABSENT), f"{key}.{name}" if key else name)
    elif isinstance(old, list) and isinstance(new, list):
        for index, pair in enumerate(zip_longest(old, new, fillvalue=ABSENT)):
            yield from _in_json(*pair, f"{key}[{index}]")
    elif old != new:
        yield f"{key}: {str(old)[:24]} in the project, {str(new)[:24]} in the rebuild"


def _in_bytes(old: Path, new: Path) -> str:
    offset = 0
    with old.open("rb") as first, new.open("rb") as second:
        while (left := first.read(BLOCK_BYTES)) == (right := second.read(BLOCK_BYTES)) and left:
            offset += len(left)
    offset += next((index for index, (a, b) in enumerate(zip_longest(left, right)) if a != b), 0)
    sizes = f"{old.stat().st_size:,} bytes in the project, {new.stat().st_size:,} in the rebuild"
    return f"from byte {offset:,} ({sizes})"
