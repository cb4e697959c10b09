"""Guards against a remote's damaged objects.

Some S3 servers keep what arrived of an upload that was cut off. DVC takes any object with the right name as whole, so
it would never send that file again, and would hand the partial file to every clone.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dvc.repo import Repo
from dvc_data.hashfile.db import HashFileDB
from dvc_data.hashfile.hash import file_md5

from edgekiln.console import say


def check_what_is_fetched(repo: Repo) -> None:
    """DVC then drops an object whose hash is wrong, and its stage is built as if the remote had lost it."""
    repo.config["remote"].get(repo.config["core"]["remote"], {})["verify"] = True


def resend_damaged(repo: Repo, names: Iterable[str]) -> None:
    """Replaces each of these objects that has another size on the remote than in the local cache."""
    cache, store = repo.cache.local, repo.cloud.get_remote_odb()
    if not store.fs.CAN_TRAVERSE:
        return
    held = {name: path for name in names if (path := Path(cache.oid_to_path(name))).is_file()}
    sizes = _sizes(store, held)
    damaged = sorted(name for name, size in sizes.items() if size != held[name].stat().st_size)
    if damaged := [name for name in damaged if _is_whole(name, held[name])]:
        store.add([str(held[name]) for name in damaged], cache.fs, damaged, check_exists=False, verify=False)
        say(f"The remote held only a part of {len(damaged)} of the files. Each was sent again.")


def _sizes(store: HashFileDB, names: Iterable[str]) -> dict[str, int]:
    """One listing for each of the store's 256 folders at most, however many images there are."""
    by_path = {store.oid_to_path(name): name for name in names}

    def listed(folder: str) -> dict[str, int]:
        try:
            entries = store.fs.ls(folder, detail=True)
        except FileNotFoundError:
            return {}
        sizes = {store.fs.join(folder, store.fs.name(entry["name"])): entry["size"] for entry in entries}
        return {by_path[path]: size for path, size in sizes.items() if path in by_path}

    with ThreadPoolExecutor(store.fs.jobs) as pool:
        folders = pool.map(listed, {store.fs.parent(path) for path in by_path})
        return {name: size for folder in folders for name, size in folder.items()}


def _is_whole(name: str, path: Path) -> bool:
    """If it is not, the local copy is the damaged one, and must not replace the remote's."""
    return bool(file_md5(str(path)) == name.removesuffix(".dir"))
