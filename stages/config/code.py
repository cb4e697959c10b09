"""Finds and hashes the code that a job's steps can run, so that an edit reruns those jobs and no others.

Imports are followed through the source. Where a module's name is computed, every module that it could be counts. A
data file counts if it lies with a module that counts, or if such a module spells out its name. Whatever this misses
is caught when the step runs: see `stages.step`.
"""

import ast
import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import ROOT
from stages.lib.samples.ignored import is_litter

# What these import by a computed name is followed from elsewhere: the job's own steps, target and task alone.
LOADERS = ("stages/step.py", "stages/lib/declare/plugins.py")
PLUGIN_LOADERS = {"target_module": "targets", "task_module": "tasks"}
IMPORTERS = {"import_module", "__import__", "run_module", "run_path", "spec_from_file_location", "resolve_name"}


@dataclass
class References:
    """What one Python file of the pipeline refers to, read from its source."""

    modules: set[str] = field(default_factory=set)
    """Dotted names that it imports or spells out. Some are no modules, but names inside one."""
    prefixes: set[str] = field(default_factory=set)
    """How the module names that it computes begin. An empty one could be any module."""
    plugins: set[tuple[str, str]] = field(default_factory=set)
    """The modules that it loads from a target or a task, such as ('tasks', 'scorer')."""
    file_names: set[str] = field(default_factory=set)


class _Source(NamedTuple):
    sha256: str
    files: set[str]
    """Those that it needs directly."""
    plugins: set[tuple[str, str]]


class Code:
    def __init__(self, root: Path = ROOT) -> None:
        cache = os.environ.get("EDGEKILN_CACHE")
        self._read = functools.partial(cached_references, folder=Path(cache, "references")) if cache else references
        self._root, paths = root, list(_files(str(root), "stages"))
        self._modules = {
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path
            for path in paths
            if path.endswith(".py")
        }
        code_folders = {path.rpartition("/")[0] for path in self._modules.values()}
        self._data_owners = {
            path: next(parent.as_posix() for parent in Path(path).parents if parent.as_posix() in code_folders)
            for path in paths
            if not path.endswith(".py")
        }
        self._sources: dict[str, _Source] = {}

    def record(self, modules: Iterable[str], sections: Iterable[str], tasks: Iterable[str]) -> dict[str, Any]:
        """The `code` of a job whose steps are `modules`, and which may load these targets and tasks."""
        plugins = {"targets": set(sections), "tasks": set(tasks)}
        pending = self._files_of(name for module in modules for name in (module, f"{module}.__main__"))
        reached: set[str] = set()
        while pending:
            reached.add(path := pending.pop())
            source = self._source(path)
            loaded = (f"stages.{kind}.{name}.{part}" for kind, part in source.plugins for name in plugins[kind])
            pending |= (source.files | self._files_of(loaded)) - reached
        lines = "".join(f"{self._source(path).sha256}  {path}\n" for path in sorted(reached))
        return {"sha256": hashlib.sha256(lines.encode()).hexdigest(), "files": sorted(reached)}

    def _files_of(self, names: Iterable[str]) -> set[str]:
        """Of the modules among these dotted names, and of the packages that hold them."""
        beginnings = {part for name in names for part in accumulate(name.split("."), "{}.{}".format)}
        return {self._modules[name] for name in beginnings & self._modules.keys()}

    def _source(self, path: str) -> _Source:
        if path not in self._sources:
            content = Path(self._root, path.removeprefix("stages/")).read_bytes()
            try:
                found = References() if path in self._data_owners else self._read(content, path)
            except SyntaxError as error:
                raise UserError(f"{path}:{error.lineno}: this is not valid Python: {error.msg}.") from None
            files = self._files_of(name for name in found.modules if name.startswith("stages"))
            if found.prefixes and path not in LOADERS:
                files |= self._files_of(name for name in self._modules if name.startswith(tuple(found.prefixes)))
            for file, owner in self._data_owners.items():
                if owner == path.rpartition("/")[0] or file.rpartition("/")[2] in found.file_names:
                    files.add(file)
            self._sources[path] = _Source(hashlib.sha256(content).hexdigest(), files, found.plugins)
        return self._sources[path]


def _files(folder: str, name: str) -> Iterator[str]:
    """Their paths start with `name` in place of the folder's."""
    for entry in list(os.scandir(folder)):
        if is_litter(entry.name) or entry.name.endswith((".pyc", "~")):
            continue
        if entry.is_dir() and entry.is_symlink():
            raise UserError(f"{entry.path} is a link to a folder, which DVC does not look into. Copy the folder there.")
        yield from _files(entry.path, f"{name}/{entry.name}") if entry.is_dir() else [f"{name}/{entry.name}"]


@functools.cache
def references(source: bytes, path: str) -> References:
    """`path` is like stages/plan/__main__.py. Raises SyntaxError."""
    found, package = References(), path.split("/")[:-1]
    for node in ast.walk(ast.parse(source, path)):
        if isinstance(node, ast.Import):
            found.modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else []
            base = ".".join([*parents, *filter(None, [node.module])])
            found.modules.update(f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if re.fullmatch(r"stages(\.\w+)+", node.value):
                found.modules.add(node.value)
            elif "." in node.value:
                found.file_names.add(node.value.rpartition("/")[2])
        elif isinstance(node, ast.Call):
            _add_call(found, node)
    return found


@functools.cache
def cached_references(source: bytes, path: str, folder: Path) -> References:
    """Parsing the pipeline would take half of `configure`'s time, so results are kept by the hash of what they read."""
    file = folder / hashlib.sha256(_own_hash() + os.fsencode(path) + b"\0" + source).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        modules, prefixes, plugins, file_names = json.loads(file.read_bytes())
        return References(set(modules), set(prefixes), set(map(tuple, plugins)), set(file_names))
    found = references(source, path)
    # A file that is read while it is half written is no valid JSON, and so counts as missing.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps([sorted(values) for values in vars(found).values()]))
    return found


@functools.cache
def _own_hash() -> bytes:
    return hashlib.sha256(Path(__file__).read_bytes()).digest()


def _add_call(found: References, call: ast.Call) -> None:
    function = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    if function in PLUGIN_LOADERS:
        if len(call.args) == 2 and isinstance(module := call.args[1], ast.Constant):
            found.plugins.add((PLUGIN_LOADERS[function], str(module.value)))
        else:
            found.prefixes.add(f"stages.{PLUGIN_LOADERS[function]}.")
    elif function in IMPORTERS:
        name = call.args[0] if call.args and function not in ("run_path", "spec_from_file_location") else None
        start = _known_start(name)
        if not isinstance(name, ast.Constant) or start.startswith("."):
            found.prefixes.add("" if start.startswith(".") else start)


def _known_start(text: ast.expr | None) -> str:
    if isinstance(text, ast.JoinedStr) and text.values:
        return _known_start(text.values[0])
    if isinstance(text, ast.BinOp) and isinstance(text.op, ast.Add):
        return _known_start(text.left)
    return str(text.value) if isinstance(text, ast.Constant) else ""
