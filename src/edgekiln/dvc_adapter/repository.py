"""The DVC repository that a project lies in: its locks, its stages and dvc.lock."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import networkx
from dvc.exceptions import DvcException, NotDvcRepoError
from dvc.lock import LockError
from dvc.repo import Repo, lock_repo
from dvc.repo.reproduce import get_active_graph, plan_repro
from dvc.rwlock import rwlock
from dvc.stage import Stage as DvcStage
from dvc.utils.serialize import load_yaml, modify_yaml
from dvc_data.hashfile.build import build as hash_folder
from dvc_data.hashfile.hash import file_md5

from edgekiln.dvc_adapter.stages import Recorded, Stage, files_of, stages_of
from edgekiln.errors import UserError
from edgekiln.files import kept_on_failure
from edgekiln.run.job import OUTPUT_FOLDERS

LOCK = "dvc.lock"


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

    def project_stages(self) -> list[Stage]:
        own = (stage for stage in self.in_dvc.index.stages if Path(stage.path) == self.project / "dvc.yaml")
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
