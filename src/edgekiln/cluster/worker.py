"""A job on a worker: fetch its inputs, run `edgekiln run` on them as at home, and send back its outputs.

The worker keeps files by their hash, up to a limit, and has a folder for each running job.
"""

import fcntl
import os
import select
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from edgekiln import environment
from edgekiln.cluster.protocol import Dismissal, Listing, Order, pack, unpack
from edgekiln.errors import UserError
from edgekiln.files import cache_folder, link_or_copy, locked, remove, sha256
from edgekiln.run.memo import MEMOS
from edgekiln.run.process import start_stage
from edgekiln.run.scratch import logs_folder
from edgekiln.toolchain.engine import ENGINES, choose_engine, wanted_runtime

# Ray cancels a task by raising KeyboardInterrupt in it, which Python notices only between system calls.
POLL_SECONDS = 0.2
EXIT_INTERRUPTED = 130


class FileCache:
    """A job gets hard links, so it loses nothing when another job trims the cache."""

    def __init__(self) -> None:
        self._folder = cache_folder("cluster/files")
        self._limit = environment.size("EDGEKILN_WORKER_CACHE", "20g")

    def fetch(self, digest: str, target: Path) -> bool:
        """Whether the cache had an undamaged copy to put at `target`."""
        try:
            link_or_copy(self._folder / digest, target)
        except FileNotFoundError:
            return False
        if sha256(target) == digest:
            target.touch()
            return True
        target.unlink()
        (self._folder / digest).unlink(missing_ok=True)
        return False

    def add(self, digest: str, file: Path) -> None:
        with suppress(OSError):
            (self._folder / digest).hardlink_to(file)

    def trim(self) -> None:
        """Removes the files that were used longest ago."""
        files = []
        for entry in list(os.scandir(self._folder)):
            with suppress(FileNotFoundError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            if (total := total + size) > self._limit:
                Path(path).unlink(missing_ok=True)


@contextmanager
def job_folder() -> Iterator[Path]:
    """An empty project, which shares only the worker's memos. Those of killed jobs are removed first."""
    jobs = cache_folder("cluster/jobs")
    with locked(jobs.with_suffix(".lock"), None):
        for other in list(jobs.iterdir()):
            with suppress(OSError), (other / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(other)
        folder = Path(tempfile.mkdtemp(dir=jobs, prefix=""))
        fcntl.flock(held := (folder / "lock").open("a"), fcntl.LOCK_EX)
    try:
        (folder / "dvc.yaml").touch()
        (folder / MEMOS).parent.mkdir(parents=True)
        (folder / MEMOS).symlink_to(cache_folder("cluster/memos"))
        yield folder
    finally:
        with held, suppress(OSError):
            remove(folder)


class _Dismissed(Exception):
    pass


class _Driver:
    """Calls the methods of the driver's `RemoteJob`."""

    def __init__(self, relay: Any, ticket: int) -> None:
        self._relay, self._caller = relay, (ticket, uuid.uuid4().hex)

    def call(self, method: str, *arguments: object) -> Any:
        import ray

        reply = ray.get(self._relay.call.remote((*self._caller, method, arguments)))
        if isinstance(reply, Dismissal):
            raise _Dismissed
        return reply


def work(relay: Any, ticket: int, node: str) -> str | None:
    """Gives what `relay.run_task` does. Raises InterruptedError if Ray should run the job again."""
    driver = _Driver(relay, ticket)
    try:
        return None if _succeeds(driver, driver.call("begin", node)) else ""
    except _Dismissed:
        return ""
    except InterruptedError:
        raise
    except (UserError, OSError) as error:
        return f"error: {error}"


def _succeeds(driver: _Driver, order: Order) -> bool:
    variables, cache = _variables(order), FileCache()
    try:
        with job_folder() as project:
            _link_wheels(order, project)
            _fetch(driver, order, cache, project)
            status = _run(driver, order, project, variables)
            if status < 0 or status == EXIT_INTERRUPTED:
                raise InterruptedError
            _send(driver, cache, project, [logs_folder(order.label).as_posix()] if status else order.outputs)
            return status == 0
    finally:
        cache.trim()


def _variables(order: Order) -> dict[str, str]:
    """A job that would have a sandbox at home never runs without one."""
    runtime = wanted_runtime()
    if order.runtime == "local" and runtime == "auto":
        runtime = "local"
    elif order.runtime == "container" and runtime not in ENGINES:
        if (engine := choose_engine(runtime)) is None:
            choose_engine.cache_clear()
            raise UserError(
                "this build runs its stages in containers, and the worker has no Docker or Podman that answers, or "
                "has EDGEKILN_RUNTIME=local. Start an engine there, or set EDGEKILN_RUNTIME=local for the build."
            )
        runtime = engine.program
    return {"EDGEKILN_RUNTIME": runtime} | ({"EDGEKILN_MEMORY": order.memory_limit} if order.memory_limit else {})


def _link_wheels(order: Order, project: Path) -> None:
    vendor = os.environ.get("EDGEKILN_VENDOR")
    for wheel in order.wheels:
        folder, _, name = wheel.partition("/")
        if not vendor or not Path(vendor, name).is_file():
            raise UserError(
                f"the worker has this SDK's label, but not its wheel. Put {name} in a folder there, and start the "
                "worker with EDGEKILN_VENDOR set to that folder."
            )
        if not (project / folder).exists():
            (project / folder).symlink_to(Path(vendor).absolute())


def _fetch(driver: _Driver, order: Order, cache: FileCache, project: Path) -> None:
    import ray

    missing = {path: digest for path, digest in order.files.items() if not cache.fetch(digest, project / path)}
    if not missing:
        return
    one_for_each = {digest: path for path, digest in missing.items()}
    driver.call("request", list(one_for_each.values()))
    while references := driver.call("next_parcel"):
        unpack(ray.get(references[0]), project)
    for digest, path in one_for_each.items():
        if sha256(project / path) != digest:
            raise UserError(f"{path} has changed since the build hashed it. Run the build again.")
        cache.add(digest, project / path)
    for path, digest in missing.items():
        if path != one_for_each[digest]:
            link_or_copy(project / one_for_each[digest], project / path)


def _run(driver: _Driver, order: Order, project: Path, variables: dict[str, str]) -> int:
    process: subprocess.Popen[bytes] = start_stage(project, order.label, order.arguments, variables)
    assert process.stdout is not None
    try:
        unfinished = b""
        while True:
            if not select.select([process.stdout], [], [], POLL_SECONDS)[0]:
                continue
            if not (text := os.read(process.stdout.fileno(), 1 << 16)):
                break
            lines, _, unfinished = (unfinished + text).rpartition(b"\n")
            if lines:
                driver.call("show", lines)
        if unfinished:
            driver.call("show", unfinished)
        return process.wait()
    finally:
        process.terminate()
        process.communicate()


def _send(driver: _Driver, cache: FileCache, project: Path, outputs: list[str]) -> None:
    """The outputs also stay in the cache, since the next job is likely to read them."""
    import ray

    paths = (path for output in outputs for path in (project / output, *(project / output).rglob("*")))
    found = {path.relative_to(project).as_posix(): path for path in paths}
    if links := [name for name, path in found.items() if path.is_symlink()]:
        raise UserError(f"the stage wrote {links[0]} as a link, which cannot leave the worker. Write a copy there.")
    files = {name: path for name, path in found.items() if path.is_file()}
    listing = Listing(
        {name: sha256(path) for name, path in files.items()},
        [name for name, path in files.items() if path.stat().st_mode & 0o100],
        [name for name, path in found.items() if path.is_dir()],
    )
    driver.call("expect", listing)
    for parcel in pack(files.items()):
        driver.call("deliver", [ray.put(parcel)])
    for name, digest in listing.hashes.items():
        cache.add(digest, files[name])
