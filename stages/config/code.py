"""Finds and hashes the code that a job's steps can run, so that an edit reruns those jobs and no others.

Imports are followed through the source. Where a module's name is computed, every module that it could be counts. A
data file counts if it lies with a module that counts, or if such a module spells out its name. Whatever this misses
is caught when the step runs: see `stages.step`.
"""

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from stages.config.references import References, cached_references, references
from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import ROOT
from stages.lib.samples.ignored import is_litter

# What these import by a computed name is followed from elsewhere: the job's own steps, target and task alone.
LOADERS = ("stages/step.py", "stages/lib/declare/plugins.py")


class Code:
    def __init__(self, root: Path = ROOT) -> None:
        cache = os.environ.get("EDGEKILN_CACHE")
        self._read = functools.partial(cached_references, folder=Path(cache, "references")) if cache else references
        self._contents = {f"stages/{path.relative_to(root).as_posix()}": path.read_bytes() for path in _files(root)}
        self._modules = {
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path
            for path in self._contents
            if path.endswith(".py")
        }
        code_folders = {path.rpartition("/")[0] for path in self._modules.values()}
        self._data_owners = {
            path: next(parent.as_posix() for parent in Path(path).parents if parent.as_posix() in code_folders)
            for path in self._contents
            if not path.endswith(".py")
        }
        self._records: dict[object, dict[str, Any]] = {}

    def record(self, modules: Iterable[str], sections: Iterable[str], tasks: Iterable[str]) -> dict[str, Any]:
        """The `code` of a job whose steps are `modules`, and which may load these targets and tasks."""
        key = frozenset(modules), frozenset(sections), frozenset(tasks)
        if key not in self._records:
            files = sorted(self._reached(key[0], {"targets": key[1], "tasks": key[2]}))
            lines = "".join(f"{hashlib.sha256(self._contents[path]).hexdigest()}  {path}\n" for path in files)
            self._records[key] = {"sha256": hashlib.sha256(lines.encode()).hexdigest(), "files": files}
        return self._records[key]

    def _reached(self, modules: frozenset[str], plugins: dict[str, frozenset[str]]) -> set[str]:
        pending, seen, reached = [*modules, *(f"{module}.__main__" for module in modules)], set(), set()
        while pending:
            module = pending.pop()
            if module in seen:
                continue
            seen.add(module)
            pending.append(module.rpartition(".")[0])
            if (path := self._modules.get(module)) is None:
                continue
            found = self._references(path)
            reached |= {path, *self._data_files(path, found)}
            pending += found.modules
            pending += [f"stages.{kind}.{name}.{part}" for kind, part in found.plugins for name in plugins[kind]]
            if found.prefixes and path not in LOADERS:
                pending += [other for other in self._modules if other.startswith(tuple(found.prefixes))]
        return reached

    def _data_files(self, path: str, found: References) -> Iterator[str]:
        for file, owner in self._data_owners.items():
            if owner == path.rpartition("/")[0] or file.rpartition("/")[2] in found.file_names:
                yield file

    def _references(self, path: str) -> References:
        try:
            return self._read(self._contents[path], path)
        except SyntaxError as error:
            raise UserError(f"{path}:{error.lineno}: this is not valid Python: {error.msg}.") from None


def _files(folder: Path) -> Iterator[Path]:
    for entry in list(os.scandir(folder)):
        if is_litter(entry.name) or entry.name.endswith((".pyc", "~")):
            continue
        if entry.is_dir() and entry.is_symlink():
            raise UserError(f"{entry.path} is a link to a folder, which DVC does not look into. Copy the folder there.")
        yield from _files(Path(entry.path)) if entry.is_dir() else [Path(entry.path)]
