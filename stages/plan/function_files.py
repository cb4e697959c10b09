"""The files under data/ that a user's function needs, as far as its source shows.

Those among them that are samples or labels are private, and must stay out of an export.
"""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError
from stages.lib.labels.attaching import FORMATS_OF_FILES, FORMATS_OF_FOLDERS
from stages.lib.labels.common import NAME_LIST
from stages.lib.samples.ignored import Ignored, files_under
from stages.lib.samples.picking import find_samples
from stages.lib.step.files import sha256
from stages.plan.settings import PlanSettings

LABEL_ENDING = re.compile(r"[-_.](mask|label|gt|seg|ann)[a-z_]*$")


def function_files(source: Path, listed: Iterable[str], called: Collection[str] = ()) -> list[Path]:
    """The modules that it imports, the files whose names it spells out, and those that `function_files` lists.

    With `called`, the functions of `source` that those cannot reach are left out.
    """
    found: set[Path] = set()
    pending = [source]
    for path in map(Path, listed):
        pending += files_under(path) if path.is_dir() else [path]
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            if file.suffix == ".py" and file.is_file():
                pending += _mentioned(file, called if file == source else ())
    return sorted(found - {source})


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


def private_files(settings: PlanSettings, functions: Iterable[Mapping[str, Any]], ignored: Ignored) -> dict[str, str]:
    """What each such file is, in words, by its path. `functions` are the plan's entries."""
    named = {Path(file["path"]): file["sha256"] for entry in functions for file in entry["external"]}
    if not named:
        return {}
    samples = dict(_samples(settings.all_samples, ignored))
    stems = {path.stem.casefold(): path for path in samples}
    private = samples | dict(_labels(settings.all_labels, stems))
    private |= {Path(path): f"the list of `{key}`" for key, path in settings.all_samples.items()}
    by_size = defaultdict(list)
    for path in filter(Path.is_file, private):
        by_size[path.stat().st_size].append(path)
    needed = _needed_by_exports(settings)

    def nature(path: Path) -> str | None:
        if path in private:
            return private[path]
        # An image with no objects has an empty label file, which tells nothing.
        alike = by_size[size] if (size := path.stat().st_size) else []
        if original := next((each for each in alike if sha256(each) == named[path]), None):
            return f"a copy of {original}, {private[original]}"
        if sample := _sample_of(path, stems):
            return f"named after the sample {sample}, as its labels would be"
        return None if path in needed else "named only by code that an export does not call"

    return {path.as_posix(): words for path in sorted(named) if (words := nature(path))}


def _samples(sources: Mapping[str, str], ignored: Ignored) -> Iterator[tuple[Path, str]]:
    """Picked or not. A fault in another model's samples is for that model's plan to report."""
    for source, key in {source: key for key, source in sources.items()}.items():
        with suppress(UserError):
            yield from ((path, f"a sample of `{key}`") for path in find_samples(Path(source), key, ignored).values())


def _labels(sources: Mapping[str, str], stems: Mapping[str, Path]) -> Iterator[tuple[Path, str]]:
    """A data.yaml leaves its label files to be found in a folder called `labels`, or beside the samples."""
    for key, source in ((key, Path(source)) for key, source in sources.items()):
        is_data_set = FORMATS_OF_FILES.get(source.suffix.casefold()) == "yolo"
        folders = list(Path("data").rglob("labels")) if is_data_set else [source]
        files = (file for folder in folders for file in folder.rglob("*") if _may_be_label(file, folder))
        yield from ((file, f"a label file of `{key}`") for file in (source, *files))
    for file in Path("data").rglob("*"):
        if file.suffix.casefold() in FORMATS_OF_FOLDERS and (sample := _sample_of(file, stems)) not in (None, file):
            yield file, f"named after the sample {sample}, as its labels would be"


def _may_be_label(file: Path, folder: Path) -> bool:
    """data/ itself also holds the models and the functions' own files."""
    suffix = file.suffix.casefold()
    is_of_a_kind = suffix in FORMATS_OF_FOLDERS if folder == Path("data") else suffix != ".py"
    return is_of_a_kind and file.name.casefold() != NAME_LIST


def _sample_of(file: Path, stems: Mapping[str, Path]) -> Path | None:
    stem = file.stem.casefold()
    return None if file.suffix == ".py" else stems.get(stem) or stems.get(LABEL_ENDING.sub("", stem))


def _needed_by_exports(settings: PlanSettings) -> set[Path]:
    """A `task.metric` in the same file may read labels of the user's own, which no setting names."""
    called = defaultdict(list)
    for file, _, name in (spec.rpartition(":") for spec in settings.exported_functions):
        called[Path(file)].append(name)
    return {path for file, names in called.items() for path in function_files(file, settings.function_files, names)}
