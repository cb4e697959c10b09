"""From the labels' classes to the model's: by name where both sides have names, and else by their order."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.declare.task import Task, is_background
from stages.lib.labels.common import whole_number

# What a spreadsheet or pandas writes where it has no value.
_MISSING = re.compile(
    r"#(N/A|NV|NA|REF!|VALUE!|NAME\?|DIV/0!|NULL!|NUM!|SPILL!|CALC!|ERROR!|WERT!|BEZUG!)|NaN|nan|<NA>"
)
_MOST_SHOWN = 20


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def are_names(names: Mapping[int, str]) -> bool:
    """Tools that were given no names number the classes, as in `class0`."""
    return not all(re.fullmatch(rf"(class ?)?{index}", folded(name)) for index, name in names.items())


class ClassNumbers:
    """`listed` is the labels' own list, by number. Without one, the names that are `used` count in sorted order.

    `first` is the model's number for the first class, unless the labels or `task.classes` start with the background.
    """

    def __init__(
        self, task: Task, listed: Mapping[int, str] | None = None, used: Iterable[str] = (), first: int | None = None
    ) -> None:
        self._task, self._listed, self._model = task, dict(listed or {}), dict(enumerate(task.names))
        self.by_name = task.match_classes == "names" and are_names(self._model)
        self._own = self._listed or dict(enumerate(_in_sorted_order(used)))
        counted = self._own or (dict(enumerate(task.classes or ())) if first is None else {})
        first = int(task.background_at == "first") if first is None else first
        self._offset = task.label_offset + (0 if is_background(counted.get(0, "")) else first)
        self.names = self._model if self.by_name else {index + self._offset: name for index, name in self._own.items()}
        self.ranked = len(self._own) + self._offset if self._own and not (self._listed or self.by_name) else None
        """How many classes there are, where their order is only assumed."""
        self._places: dict[str, list[int]] = {}
        for index, name in self.names.items():
            self._places.setdefault(name, []).append(index)
        self._spellings = Counter(map(folded, set(self._own.values())))
        alike = Counter(map(folded, self._places))
        self._by_folded = {folded(name): name for name in self._places if alike[folded(name)] == 1}
        self._has_names = are_names(self._own)

    def of_name(self, name: str, where: str) -> int:
        if not name or (_MISSING.fullmatch(name) and name not in self._model.values()):
            raise UserError(f"{where}: the class is missing{f', and {name} stands in its place' * bool(name)}.")
        if places := self._places_of(name):
            if len(places) > 1:
                raise UserError(f"{where}: the classes {listing(places)} are all called {name!r}. Rename them.")
            return self._checked(places[0], where)
        if (number := whole_number(name)) is not None and name not in self._own.values():
            return self.of_number(number, where)
        objects = [index for index, each in self.names.items() if not is_background(each)]
        if self.by_name and len(objects) == sum(not is_background(each) for each in self._own.values()) == 1:
            return objects[0]
        raise self._unknown(name, where)

    def of_number(self, number: int, where: str) -> int:
        index, name = number + self._offset, self._listed.get(number)
        if not self.by_name or name is None or self._model.get(index) == name:
            return self._checked(index, where)
        return self.of_name(name, where) if self._has_names or name in self._places else self._checked(index, where)

    def _places_of(self, name: str) -> list[int]:
        """Another letter case is the same name, unless either side tells two classes apart by it."""
        if name not in self._places and self._spellings[folded(name)] < 2:
            name = self._by_folded.get(folded(name), name)
        if name not in self._places and is_background(name):
            return [index for index, each in self.names.items() if is_background(each)][:1]
        return self._places.get(name, [])

    def _checked(self, index: int, where: str) -> int:
        if index < 0:
            shifted = f" with `task.label_offset` {offset}" if (offset := self._task.label_offset) else ""
            raise UserError(f"{where}: class {index - self._offset}{shifted} is out of range. Classes count from 0.")
        return index

    def _unknown(self, name: str, where: str) -> UserError:
        hint, own = suggest(name[:60], self._places), listing(map(repr, self._own.values()), _MOST_SHOWN)
        if not self.by_name:
            return UserError(f"{where}: the list of classes has no {name[:60]!r}.{hint} It has {own}.")
        return UserError(
            f"{where}: the model has no class {name[:60]!r}.{hint}\n"
            f"  The model's classes: {listing(map(repr, self._model.values()), _MOST_SHOWN)}\n"
            f"  The labels' classes: {own or repr(name[:60])}\n"
            "List the model's classes in `task.classes`, in its order and as the labels spell them. If both lists are "
            "already in the same order, set `task.match_classes: order`."
        )


def _in_sorted_order(used: Iterable[str]) -> list[str]:
    """Where a word is spelt in several ways, the one that sorts first stands for all. Letters stay apart."""
    names = sorted({name for name in used if name and not _MISSING.fullmatch(name)}, reverse=True)
    found = sorted({name if len(name) == 1 else folded(name): name for name in names}.values())
    return [] if all(whole_number(name) is not None for name in found) else found
