"""For a model with several image inputs: which subfolder of the user's images belongs to which input."""

from collections.abc import Sequence
from pathlib import Path

from stages.lib.samples.ignored import is_litter


def subfolders_by_name(folder: Path, inputs: Sequence[str]) -> dict[str, str]:
    """Empty unless each input has a subfolder of its own whose name is, holds or is part of the input's."""
    names, found = _subfolders(folder), {}
    for name in inputs:
        same = [each for each in names if each.casefold() == name.casefold()]
        alike = [each for each in names if each.casefold() in name.casefold() or name.casefold() in each.casefold()]
        if len(fitting := same or alike) == 1:
            found[name] = fitting[0]
    return found if len(set(found.values())) == len(inputs) else {}


def subfolders_in_order(folder: Path, inputs: Sequence[str]) -> dict[str, str]:
    """Empty unless there are as many subfolders as inputs, and all hold files of the same names."""
    names = _subfolders(folder)
    stems = {frozenset(file.stem for file in (folder / name).rglob("*") if not is_litter(file.name)) for name in names}
    return dict(zip(inputs, names, strict=True)) if len(names) == len(inputs) and len(stems) == 1 else {}


def _subfolders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and not is_litter(entry.name))
