"""The files under data/ that a user's function needs, as far as its source shows."""

import ast
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from stages.lib.samples.ignored import is_litter


def function_files(source: Path, listed: Iterable[str], called: Collection[str] = ()) -> list[Path]:
    """The modules that it imports, the files whose names it spells out, and those that `function_files` lists.

    With `called`, the functions of `source` that those cannot reach are left out.
    """
    found: set[Path] = set()
    pending = [source, *(file for path in listed for file in _files_in(Path(path)))]
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            pending += (
                _mentioned(file, called if file == source else ()) if file.suffix == ".py" and file.is_file() else ()
            )
    return sorted(found - {source})


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for entry in path.iterdir():
        yield from () if is_litter(entry.name) else _files_in(entry)


def _mentioned(file: Path, called: Collection[str]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        # The stage that runs the function reports this, with its line.
        return
    for node in _reached(tree, called) if called else ast.walk(tree):
        for name in _names(node):
            for base in (file.parent, Path("data"), Path()):
                path = os.path.normpath(base / name)
                if path.startswith("data/") and os.path.isfile(path):  # noqa: PTH113 (any text may be asked about)
                    yield Path(path)


def _reached(tree: ast.Module, called: Collection[str]) -> Iterator[ast.AST]:
    """All but the bodies of the plain functions that nothing names, starting from `called`."""
    waiting = {each.name: each for each in tree.body if isinstance(each, ast.FunctionDef) and not each.decorator_list}
    pending: list[ast.AST] = [each.args if each in waiting.values() else each for each in tree.body]  # type: ignore[attr-defined]
    pending += map(ast.Name, called)
    while pending:
        for node in ast.walk(pending.pop()):
            yield node
            name = node.id if isinstance(node, ast.Name) else getattr(node, "value", None)
            if isinstance(name, str) and name in waiting:
                pending.append(waiting.pop(name))


def _names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.Import | ast.ImportFrom):
        package = node.module.split(".") if isinstance(node, ast.ImportFrom) and node.module else []
        above = "../" * max(getattr(node, "level", 0) - 1, 0)
        for alias in node.names:
            parts = [*package, *alias.name.split(".")]
            for depth in range(1, len(parts) + 1):
                module = above + "/".join(parts[:depth])
                yield from (f"{module}.py", f"{module}/__init__.py")
