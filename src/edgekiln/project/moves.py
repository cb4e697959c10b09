"""Finds where a new pipeline has moved the old one's files, and what that does to imports."""

import ast
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path, PurePosixPath

from edgekiln.project.pipeline import Files, write_files

# Git's default is 50%. A file that was moved and then reworked often keeps less.
SIMILARITY = "30%"


def find_moves(original: Files, new: Files) -> dict[str, str]:
    """Old path -> new path, for the files that git finds similar."""
    gone = {path: content for path, content in original.items() if path not in new}
    added = {path: content for path, content in new.items() if path not in original}
    if not gone or not added:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder, "old"), gone)
        write_files(Path(folder, "new"), added)
        options = [f"--find-renames={SIMILARITY}", "-l0", "--diff-filter=R", "--name-status", "-z"]
        found = subprocess.run(["git", "diff", "--no-index", *options, "old", "new"], cwd=folder, capture_output=True)
    return dict(re.findall(r"R\d+\0old/([^\0]+)\0new/([^\0]+)\0", found.stdout.decode(errors="surrogateescape")))


def moves_of_own_files(own: list[str], moves: dict[str, str], new: Files) -> dict[str, str]:
    """A file that the user added to a folder which is gone follows most of that folder's files."""
    folders = moved_folders(moves, new)
    found = {}
    for path in map(PurePosixPath, own):
        if old := next((parent for parent in path.parents if parent in folders), None):
            found[str(path)] = str(folders[old] / path.relative_to(old))
    return found


def moved_folders(moves: dict[str, str], new: Files) -> dict[PurePosixPath, PurePosixPath]:
    remaining = {parent for path in new for parent in PurePosixPath(path).parents}
    destinations: dict[PurePosixPath, Counter[PurePosixPath]] = {}
    for old, path in sorted(moves.items()):
        if (folder := PurePosixPath(old).parent) not in remaining:
            destinations.setdefault(folder, Counter())[PurePosixPath(path).parent] += 1
    return {folder: counts.most_common(1)[0][0] for folder, counts in destinations.items()}


def renamed_modules(moves: dict[str, str], new: Files) -> dict[str, str]:
    packages = {_module(str(old)): _module(str(folder)) for old, folder in moved_folders(moves, new).items()}
    return packages | {_module(old): _module(path) for old, path in moves.items() if old.endswith(".py")}


def with_new_imports(source: bytes, modules: dict[str, str]) -> bytes:
    def renamed(found: re.Match[bytes]) -> bytes:
        parts = found[0].decode().split(".")
        for end in range(len(parts), 1, -1):
            if module := modules.get(".".join(parts[:end])):
                return ".".join([module, *parts[end:]]).encode()
        return found[0]

    return re.sub(rb"(?<![\w.])stages(?:\.\w+)+", renamed, source)


def broken_imports(source: bytes, pipeline: Files) -> list[str]:
    """What the code imports from `stages` that this pipeline does not have."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return []
    modules = {_module(path): content for path, content in pipeline.items() if path.endswith(".py")}
    folders = {_module(str(parent)) for path in pipeline for parent in PurePosixPath(path).parents}

    def exists(name: str) -> bool:
        module, _, member = name.rpartition(".")
        pattern = rb"" if member == "*" else rb"\b%s\b" % member.encode()
        return name in modules or name in folders or (module in modules and bool(re.search(pattern, modules[module])))

    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return sorted({name for name in names if name.startswith("stages.") and not exists(name)})


def _module(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
