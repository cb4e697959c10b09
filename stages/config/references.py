"""What one Python file of the pipeline refers to, read from its source."""

import ast
import contextlib
import functools
import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

PLUGIN_LOADERS = {"target_module": "targets", "task_module": "tasks"}
IMPORTERS = {"import_module", "__import__", "run_module", "run_path", "spec_from_file_location", "resolve_name"}


@dataclass
class References:
    modules: set[str] = field(default_factory=set)
    """Dotted names that it imports or spells out. Some are no modules, but names inside one."""
    prefixes: set[str] = field(default_factory=set)
    """How the module names that it computes begin. An empty one could be any module."""
    plugins: set[tuple[str, str]] = field(default_factory=set)
    """The modules that it loads from a target or a task, such as ('tasks', 'scorer')."""
    file_names: set[str] = field(default_factory=set)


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
