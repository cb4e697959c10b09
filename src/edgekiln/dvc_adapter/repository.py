"""The DVC repository that a project lies in: its locks, its stages, and the files that it has recorded for each."""

import logging
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

import networkx
from configobj import ConfigObj
from dvc.exceptions import DvcException, NotDvcRepoError
from dvc.lock import LockError
from dvc.output import Output
from dvc.repo import Repo, lock_repo
from dvc.repo.reproduce import get_active_graph, plan_repro
from dvc.rwlock import rwlock
from dvc.stage import Stage as DvcStage
from dvc.utils.serialize import load_yaml, modify_yaml
from dvc_data.hashfile.build import build as hash_folder
from dvc_data.hashfile.hash import file_md5
from dvc_data.hashfile.hash_info import HashInfo
from dvc_data.hashfile.tree import Tree
from dvc_objects.errors import ObjectFormatError

from edgekiln.errors import UserError
from edgekiln.files import kept_on_failure
from edgekiln.records import is_our_command
from edgekiln.run.job import OUTPUT_FOLDERS

LOCK = "dvc.lock"


class Outcome(Enum):
    UNCHANGED = "up to date"
    RESTORED = "restored"
    BUILT = "built"
    FAILED = "failed"
    SKIPPED = "skipped"

    @property
    def has_outputs(self) -> bool:
        return self not in (Outcome.FAILED, Outcome.SKIPPED)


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
    variant: str = ""
    """In a sweep, what tells it from the stages of the same name."""

    @property
    def title(self) -> str:
        return f"{self.label} {self.variant}".rstrip()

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

    def hash_input_at(self, path: str, place: Path) -> None:
        """For an input with the same content as `place`. DVC remembers hashes by path, so it then reads that once."""
        for dependency in self.in_dvc.deps:
            if dependency.def_path == path:
                dependency.fs_path = str(place)

    @property
    def work(self) -> tuple[str, ...]:
        """Equal for two stages that would do the same, once the run cache has been asked for each."""
        return self.label, *(str(dependency.hash_info.value) for dependency in self.in_dvc.deps)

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


class Repository:
    def __init__(self, in_dvc: Repo, project: Path) -> None:
        self.in_dvc, self.project = in_dvc, project

    @classmethod
    @contextmanager
    def opened(cls, project: Path) -> Iterator["Repository"]:
        logging.getLogger("dvc").setLevel(logging.WARNING)
        try:
            with Repo(str(project)) as repo:
                yield cls(repo, project)
        except NotDvcRepoError:
            raise UserError(f"{project} is not in a DVC repository. Run `dvc init` there.") from None
        except LockError as error:
            raise UserError(f"Another build is running in this project. Wait for it to end.\n{error}") from None
        except DvcException as error:
            raise UserError(describe(error)) from None

    @classmethod
    @contextmanager
    def locked(cls, project: Path) -> Iterator["Repository"]:
        """Holds DVC's own locks, so that edgekiln and `dvc repro` cannot run at the same time."""
        outputs = [str(project / folder) for folder in OUTPUT_FOLDERS]
        with cls.opened(project) as repository:
            repo = repository.in_dvc
            hardlink = repo.config["core"].get("hardlink_lock", False)
            with (
                lock_repo(repo),
                without_bars(),
                repo.scm_context(quiet=True),
                rwlock(repo.tmp_dir, repo.fs, " ".join(sys.argv), [], outputs, hardlink),
            ):
                yield repository

    @staticmethod
    def create(folder: Path, *, subdir: bool) -> None:
        """As `dvc init`."""
        logging.getLogger("dvc").setLevel(logging.WARNING)
        try:
            Repo.init(str(folder), subdir=subdir).close()
        except DvcException as error:
            raise UserError(describe(error)) from None

    def create_beside(self, folder: Path) -> None:
        """One in `folder` with no git, that shares this one's cache and run cache."""
        create_throwaway(folder, Path(self.in_dvc.cache.local_cache_dir), self.in_dvc.config["cache"].get("shared"))

    def add(self, paths: Iterable[str]) -> None:
        """With no relinking, the files stay as they are. So an interrupt cannot leave the only copy in the cache."""
        self.in_dvc.add([str(self.project / path) for path in paths], relink=False)

    def has_changed(self, record: str) -> bool:
        return bool(self.in_dvc.status([str(self.project / record)]))

    @cached_property
    def _graph(self) -> networkx.DiGraph:
        return get_active_graph(self.in_dvc.index.graph)

    @cached_property
    def _stages(self) -> dict[DvcStage, Stage]:
        return stages_of(self._graph)

    def project_stages(self, folder: Path | None = None) -> list[Stage]:
        """Those of the project's dvc.yaml, or of the one in `folder`."""
        own = (stage for stage in self.in_dvc.index.stages if Path(stage.path) == (folder or self.project) / "dvc.yaml")
        return [self._stages[stage] for stage in own]

    def tracked_paths(self) -> list[Path]:
        """The outputs of every stage and .dvc file in the repository."""
        return [Path(out.fs_path) for out in self.in_dvc.index.outs]

    def build_order(self, wanted: Iterable[Stage]) -> list[Stage]:
        """These stages and all that they need, in the order of `dvc repro`."""
        return [self._stages[stage] for stage in plan_repro(self._graph, [stage.in_dvc for stage in wanted])]

    def needed_stages(self) -> list[Stage]:
        """The project's stages, and the sources that they read."""
        return self.build_order(self.project_stages())

    def reread_ignore_files(self) -> None:
        vars(self.in_dvc).pop("dvcignore", None)

    def default_remote(self) -> str | None:
        return self.in_dvc.config["core"].get("remote") or None

    def check_remote(self, advice: str) -> None:
        """Nothing need have been pushed yet, but the bucket or the parent folder must be there."""
        with remote_errors(advice):
            remote = self.in_dvc.cloud.get_remote(self.default_remote())
            fs = remote.fs
            if not fs.exists(remote.path):
                fs.ls(fs.parent(remote.path) if fs.protocol == "local" else fs.parts(remote.path)[0])

    def objects(self, hashes: Collection[str]) -> tuple[dict[str, Path], str]:
        """Whole files by their MD5s, from the cache or else through it from the remote, and why any is missing."""
        cache = self.in_dvc.cache.local

        def whole() -> dict[str, Path]:
            paths = {each: Path(cache.oid_to_path(each)) for each in hashes}
            return {each: path for each, path in paths.items() if path.is_file() and file_md5(str(path)) == each}

        if len(found := whole()) == len(hashes) or not self.default_remote():
            return found, "there is no remote"
        try:
            with remote_errors(""), without_bars(logging.CRITICAL):
                check_what_is_fetched(self.in_dvc)
                self.in_dvc.cloud.pull([HashInfo("md5", each) for each in hashes if each not in found])
        except UserError as error:
            return whole(), " ".join(str(error).split())
        return whole(), "the remote does not have them"

    def lock_entries(self) -> dict[str, Any]:
        file = self.project / LOCK
        return dict(load_yaml(file).get("stages", {})) if file.is_file() else {}

    def drop_lock_entries(self, labels: Iterable[str]) -> None:
        with kept_on_failure(self.project / LOCK), modify_yaml(self.project / LOCK) as lock:
            for label in labels:
                del lock["stages"][label]

    def files_as_recorded(self, output: dict[str, Any]) -> list[Path]:
        """The files of an output in dvc.lock that still have the content which the lock records."""
        path, md5 = self.project / output["path"], output.get("md5", "")
        recorded = files_of(self.in_dvc, Recorded(path, md5))
        if recorded is None:
            # After `dvc gc` has removed its listing, only a folder that is unchanged can be recognised.
            return self.files_under(path) if path.is_dir() and self.hash_of(path) == md5 else []
        return [file.path for file in recorded if file.path.is_file() and file_md5(str(file.path)) == file.md5]

    def files_under(self, folder: Path | str) -> list[Path]:
        """Those that DVC does not ignore."""
        return list(map(Path, self.in_dvc.dvcignore.find(self.in_dvc.fs, str(folder))))

    def hash_of(self, path: Path) -> str:
        """As dvc.lock would record it. DVC remembers each file's hash, so only changed files are read."""
        cache = self.in_dvc.cache.local
        built = hash_folder(cache, str(path), cache.fs, "md5", ignore=self.in_dvc.dvcignore, dry_run=True)
        return str(built[2].hash_info.value)


def create_throwaway(folder: Path, cache: Path | None = None, shared: str | None = None) -> None:
    """A repository with no git. Its cache is empty unless given, and is named since global settings may share one."""
    (home := folder / ".dvc").mkdir()
    config = ConfigObj(str(home / "config"), encoding="utf-8", interpolation=False)
    config["core"] = {"no_scm": "true", "site_cache_dir": str(home / "site")}
    config["cache"] = {"dir": str(cache or "cache")} | ({"shared": shared} if shared else {})
    config.write()


def check_what_is_fetched(repo: Repo) -> None:
    """DVC then drops an object whose hash is wrong, and its stage is built as if the remote had lost it."""
    repo.config["remote"].get(repo.config["core"]["remote"], {})["verify"] = True


@contextmanager
def without_bars(level: int = logging.WARNING) -> Iterator[None]:
    """DVC draws a bar unless the logger of the bar's module is set above errors. Its other loggers get `level`."""
    levels = dict.fromkeys(("dvc.progress", "dvc_data.callbacks"), logging.CRITICAL) | dict.fromkeys(
        ("dvc", "dvc_data"), level
    )
    before = {name: logging.getLogger(name).level for name in levels}
    try:
        for name, each in levels.items():
            logging.getLogger(name).setLevel(each)
        yield
    finally:
        for name, each in before.items():
            logging.getLogger(name).setLevel(each)


def describe(error: BaseException | None) -> str:
    """DVC keeps the useful half of a message in the error's cause."""
    parts = []
    while error is not None:
        parts.append(str(error))
        error = error.__cause__
    return ": ".join(filter(None, parts))


@contextmanager
def remote_errors(advice: str) -> Iterator[None]:
    """Each kind of remote raises its own library's errors, which have no common base class."""
    try:
        yield
    except Exception as error:
        raise UserError(f"DVC's remote could not be used: {describe(error)}\n{advice}") from None
