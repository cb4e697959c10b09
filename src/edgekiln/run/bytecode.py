"""Keeps the pipeline's bytecode, which a step would otherwise compile again each time, since stages/ is read-only.

The cache is never mounted. A step gets a copy of what it needs, and nothing that a step writes comes back, so one
project's code cannot change what another runs. Each toolchain compiles for itself, in a run of the launcher alone.
"""

import hashlib
import marshal
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from edgekiln.files import cache_folder, locked, remove, write_whole
from edgekiln.run import launcher

LAUNCHER = "launcher/launcher.py"
"""The launcher's path in scratch."""


def add_launcher(
    scratch: Path, root: Path, paths: Iterable[str] | None, python: str, compile_in: Callable[[Path], int]
) -> None:
    """Puts the launcher into scratch, with the bytecode of `paths` under `root`, or else of all the code there.

    `python` tells one interpreter from another. `compile_in(folder)` runs the launcher's `compile` with that folder
    as its scratch, and gives the exit status.
    """
    table = {}
    # Without bytecode a step is only slower, and it reports a missing file or a full disk better than this could.
    with suppress(OSError, EOFError, ValueError):
        cache = cache_folder("bytecode") / hashlib.sha256(os.fsencode(python)).hexdigest()[:16]
        wanted = _sources(root, _all_paths(root) if paths is None else paths)
        entries = {path: _entry(cache, path, source) for path, source in wanted.items()}
        if not all(map(Path.is_file, entries.values())):
            _compile_missing(cache, root, scratch, compile_in)
        table = {path: _intact(entry.read_bytes()) for path, entry in entries.items()}
    _write_launcher(scratch, table)


def _compile_missing(cache: Path, root: Path, scratch: Path, compile_in: Callable[[Path], int]) -> None:
    """Compiles the whole pipeline at once, so that the other stages need no container for it."""
    with locked(cache / "lock", None), tempfile.TemporaryDirectory(dir=scratch) as name:
        sources = _sources(root, _all_paths(root))
        missing = {path: source for path, source in sources.items() if not _entry(cache, path, source).is_file()}
        table = _write_launcher(Path(name), missing)
        if missing and compile_in(Path(name)) == 0:
            compiled = marshal.loads(table.read_bytes())
            for path, source in missing.items():
                write_whole(_entry(cache, path, source), hashlib.sha256(compiled[path]).digest() + compiled[path])


def _write_launcher(scratch: Path, table: dict[str, bytes]) -> Path:
    """Makes the folder again, since an earlier step may have left a link in its place."""
    script = scratch / LAUNCHER
    remove(script.parent)
    script.parent.mkdir()
    shutil.copyfile(launcher.__file__, script)
    # Every Python that a toolchain may have reads this version of the format.
    script.with_name(launcher.TABLE).write_bytes(marshal.dumps(table, 4))
    return script.with_name(launcher.TABLE)


def _intact(entry: bytes) -> bytes:
    """Python checks that bytecode belongs to its source, but not that it is undamaged."""
    digest, bytecode = entry[:32], entry[32:]
    return bytecode if hashlib.sha256(bytecode).digest() == digest else b""


def _entry(cache: Path, path: str, source: bytes) -> Path:
    return cache / hashlib.sha256(os.fsencode(path) + b"\0" + source).hexdigest()


def _all_paths(root: Path) -> list[str]:
    return [path.relative_to(root).as_posix() for path in (root / "stages").rglob("*.py") if path.is_file()]


def _sources(root: Path, paths: Iterable[str]) -> dict[str, bytes]:
    return {path: (root / path).read_bytes() for path in paths if path.endswith(".py")}
