"""The class indices of labels that give names."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

from stages.lib.declare.errors import UserError, suggest
from stages.lib.declare.task import Task
from stages.lib.labels.files import class_index, whole_number
from stages.lib.samples.ignored import Ignored
from stages.lib.step.text import read_lines

NAME_LISTS = ("classes.txt",)
MAX_BYTES = 16 << 20


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def listed_names(folder: Path, ignored: Ignored) -> list[str]:
    """The lines of the folder's classes.txt, if it has one."""
    files = (file for file in sorted(folder.iterdir()) if file.name.casefold() in NAME_LISTS and file not in ignored)
    return next((read_lines(file, MAX_BYTES) for file in files if file.is_file()), [])


class ClassNumbers:
    """By `task.classes`, or else by a list beside the labels, or else by the sorted order of all the names used."""

    def __init__(self, task: Task, listed: list[str], used: Iterable[str]) -> None:
        self._task, self._source = task, "`task.classes`" if task.classes else NAME_LISTS[0]
        self.ranked: int | None = None
        order = task.classes or listed
        if not order:
            # Where a name is spelt in several ways, the one that sorts first stands for all.
            spellings = {folded(name): name for name in sorted(set(used), reverse=True)}
            order = sorted(name for name in spellings.values() if name)
            order = [] if all(whole_number(name) is not None for name in order) else order
            self.ranked = len(order) + task.label_offset if order else None
        self.names = dict(enumerate(order, 0 if task.classes else task.label_offset))
        self._exact = {name: index for index, name in self.names.items()}
        self._folded = {folded(name): index for index, name in self.names.items()}

    def index(self, name: str, where: str) -> int:
        index = self._exact.get(name, self._folded.get(folded(name)))
        if index is not None:
            return class_index(index - self._task.label_offset, self._task, where)
        if (number := whole_number(name)) is not None:
            return class_index(number, self._task, where)
        if not name:
            raise UserError(f"{where}: the class is missing.")
        raise UserError(f"{where}: {self._source} has no class {name[:60]!r}.{suggest(name[:60], self._exact)}")
