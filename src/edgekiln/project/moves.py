"""Finds where a new pipeline has moved the old one's files and names, and rewrites the user's imports to match.

No list of moves is kept. A file has moved to the new file that git finds most similar. A name has moved to the module
that now defines it and did not before. Where several definitions share a name, the text of each tells them apart.
"""

import ast
import functools
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path, PurePosixPath

from edgekiln.files import write_files
from edgekiln.project.pipeline import Files

# Git's default is 50%. A file that was moved and then reworked often keeps less.
FILE_SIMILARITY = "30%"
DEFINITION_SIMILARITY = 0.6
# Before protocol 3, a step started itself with these lines.
STEP_ENTRY = re.compile(rb"""\n*^if __name__ == ["']__main__["']:\s+run\((\w+)\)[ \t]*(#.*)?\s*\Z""", re.MULTILINE)


class Moves:
    """`own` lists the files that the user has added."""

    def __init__(self, original: Files, new: Files, own: list[str]) -> None:
        self._old, self._new = _modules(original), _modules(new)
        self.files = _similar_files(original, new)
        """Old path -> new path. The user's file in a folder that is gone follows most of that folder's files."""
        folders = _moved_folders(self.files, new)
        for path in map(PurePosixPath, own):
            if old := next((parent for parent in path.parents if parent in folders), None):
                to = str(folders[old] / path.relative_to(old))
                self.files |= {} if to in new or to in own else {str(path): to}
        moved = {**{str(old): str(to) for old, to in folders.items()}, **self.files}
        self._renamed = {_module(old): _module(to) for old, to in moved.items()}

    def migrated(self, source: bytes) -> bytes:
        """The Python source, with each import of something that has moved pointed at its new place."""
        source, dropped = source.replace(b"\r\n", b"\n"), None
        if entry := STEP_ENTRY.search(source):
            alias = b"" if entry[1] == b"main" else b"\n\nmain = %s\n" % entry[1]
            source, dropped = source[: entry.start()] + b"\n" + alias, "run"
        lines = source.split(b"\n")
        for node in sorted(_from_imports(source), key=lambda node: (node.lineno, node.col_offset), reverse=True):
            if (statements := self._rewritten(node, dropped)) is not None:
                before, after = lines[node.lineno - 1][: node.col_offset], lines[(last := node.end_lineno or 0) - 1]
                joined = (b"; " if before.strip() else b"\n" + before).join(statements)
                text = before + joined + after[node.end_col_offset :]
                lines[node.lineno - 1 : last] = [text] if text else []
        return re.sub(rb"(?<![\w.])stages(?:\.\w+)+", self._renamed_module, b"\n".join(lines))

    def broken_imports(self, source: bytes, pipeline: Files) -> list[str]:
        """What the code takes from `stages` that this pipeline lacks, each with what is known of where it went."""
        modules, found = _modules(pipeline), []
        for name in sorted(_imported_names(source, modules)):
            module, _, member = name.rpartition(".")
            if name in modules or (module in modules and (member == "*" or member in _names(modules[module]))):
                continue
            places = " and ".join(self._new_definitions(member))
            found.append(f"{name} ({f'{member} is now defined in {places}' if places else 'it is gone'})")
        return found

    def _rewritten(self, node: ast.ImportFrom, dropped: str | None) -> list[bytes] | None:
        """None if the statement can stay as it is written."""
        module, by_module = str(node.module), dict[str, list[str]]()
        for alias in node.names:
            if alias.name != dropped or not module.endswith(".job"):
                home, name = self._new_place(module, alias.name)
                bound = alias.asname or alias.name
                by_module.setdefault(home, []).append(name if name == bound else f"{name} as {bound}")
        if by_module == {module: list(map(ast.unparse, node.names))}:
            return None
        return [f"from {home} import {', '.join(names)}".encode() for home, names in by_module.items()]

    def _new_place(self, module: str, name: str) -> tuple[str, str]:
        if submodule := self._renamed.get(f"{module}.{name}"):
            return submodule.rpartition(".")[::2]
        successor = self._renamed.get(module, module)
        if module not in self._old or name in _names(self._new.get(successor, b"")):
            return module, name
        old, new = _definitions(self._old, name), self._new_definitions(name)
        # The old module may only have imported the name.
        wanted = old.get(module) or (next(iter(old.values())) if len(old) == 1 else None)
        rivals = [each for each in old if name not in _names(self._new.get(each, b""))]
        if wanted and (len(new) > 1 or len(rivals) > 1):
            likeness = {each: SequenceMatcher(None, wanted.split(), text.split()).ratio() for each, text in new.items()}
            new = {each: new[each] for each in new if likeness[each] >= DEFINITION_SIMILARITY}
        return next(iter(new)) if wanted and len(new) == 1 else module, name

    def _new_definitions(self, name: str) -> dict[str, str]:
        old = _definitions(self._old, name)
        return {module: text for module, text in _definitions(self._new, name).items() if module not in old}

    def _renamed_module(self, found: re.Match[bytes]) -> bytes:
        parts = found[0].decode().split(".")
        for end in range(len(parts), 1, -1):
            if (module := ".".join(parts[:end])) in self._renamed:
                return ".".join([self._renamed[module], *parts[end:]]).encode()
            if module in self._old:
                break
        return found[0]


def _similar_files(original: Files, new: Files) -> dict[str, str]:
    gone = {path: content for path, content in original.items() if path not in new}
    added = {path: content for path, content in new.items() if path not in original}
    if not gone or not added:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder, "old"), gone)
        write_files(Path(folder, "new"), added)
        options = [f"--find-renames={FILE_SIMILARITY}", "-l0", "--diff-filter=R", "--name-status", "-z"]
        found = subprocess.run(["git", "diff", "--no-index", *options, "old", "new"], cwd=folder, capture_output=True)
    return dict(re.findall(r"R\d+\0old/([^\0]+)\0new/([^\0]+)\0", found.stdout.decode(errors="surrogateescape")))


def _moved_folders(moves: dict[str, str], new: Files) -> dict[PurePosixPath, PurePosixPath]:
    remaining = {parent for path in new for parent in PurePosixPath(path).parents}
    destinations: dict[PurePosixPath, Counter[PurePosixPath]] = {}
    for old, path in sorted(moves.items()):
        if (folder := PurePosixPath(old).parent) not in remaining:
            destinations.setdefault(folder, Counter())[PurePosixPath(path).parent] += 1
    return {folder: counts.most_common(1)[0][0] for folder, counts in destinations.items()}


def _module(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _modules(pipeline: Files) -> Files:
    """The source of each, by its dotted name. A folder is a module even with no `__init__.py`."""
    sources = {path: content for path, content in pipeline.items() if path.endswith(".py")}
    folders = {_module(path.rpartition("/")[0]): b"" for path in sources}
    return folders | {_module(path): content for path, content in sources.items()}


@functools.cache
def _parsed(source: bytes) -> ast.Module:
    """Empty if it is not valid Python, which `configure` reports."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _names(source: bytes) -> dict[str, ast.AST]:
    """What the module binds, each with the statement that does."""
    return {name: statement for statement in _parsed(source).body for name in _bound_by(statement)}


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        yield from (name for child in ast.iter_child_nodes(node) for name in _bound_by(child))


def _definitions(modules: Files, name: str) -> dict[str, str]:
    """The text that defines this name, by module."""
    found = {module: _names(source).get(name) for module, source in modules.items() if name.encode() in source}
    defining = ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign
    return {module: ast.unparse(node) for module, node in found.items() if isinstance(node, defining)}


def _from_imports(source: bytes) -> list[ast.ImportFrom]:
    absolute = (node for node in ast.walk(_parsed(source)) if isinstance(node, ast.ImportFrom) and not node.level)
    return [node for node in absolute if str(node.module).partition(".")[0] == "stages"]


def _imported_names(source: bytes, modules: Files) -> set[str]:
    """Dotted names under `stages`, with those that the code reaches as an attribute of a module."""
    nodes = list(ast.walk(_parsed(source)))
    bound = {
        each.asname or each.name: f"{node.module}.{each.name}" for node in _from_imports(source) for each in node.names
    }
    plain = (each for node in nodes if isinstance(node, ast.Import) for each in node.names)
    bound |= {each.asname or each.name: each.name for each in plain}
    attributes = ((bound.get(ast.unparse(node.value)), node.attr) for node in nodes if isinstance(node, ast.Attribute))
    reached = (f"{module}.{name}" for module, name in attributes if module in modules and name[:2] != "__")
    return {name for name in (*bound.values(), *reached) if name.startswith("stages.")}
