"""The files that DVC has recorded for a stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dvc.output import Output
from dvc.repo import Repo
from dvc_data.hashfile.hash_info import HashInfo
from dvc_data.hashfile.tree import Tree
from dvc_objects.errors import ObjectFormatError

from edgekiln.dvc_adapter.stages import Stage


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
