"""Typed settings. One class gives a mapping of params.yaml its keys, types, defaults and documentation.

`configure` validates params.yaml against these classes. A step gets the same class back from its job file, so this
module uses the standard library alone.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeVar, get_args, get_origin, get_type_hints

if TYPE_CHECKING:
    from typing import dataclass_transform
else:

    def dataclass_transform(**_: object) -> Callable[[type], type]:
        """Python 3.10 lacks it, and only a type checker reads it."""
        return lambda cls: cls


Key = tuple[str | int, ...]
S = TypeVar("S", bound="Section")


class HasSettings(Protocol):
    @property
    def settings(self) -> Mapping[str, Any]: ...


class KeyProblem(ValueError):
    """A fault found by looking at several keys. `key` leads from the mapping that raises it to the key to correct."""

    def __init__(self, key: str | Key, message: str) -> None:
        super().__init__(message)
        self.key: Key = (key,) if isinstance(key, str) else key


@dataclass(frozen=True)
class Limits:
    """In `Annotated`: bounds on a number, or on the length of a list or a mapping."""

    gt: float | None = None
    ge: float | None = None
    le: float | None = None
    min_length: int | None = None
    max_length: int | None = None


@dataclass(frozen=True)
class Before:
    """In `Annotated`: a function that rewrites the value before its type is checked."""

    function: Callable[[Any], Any]


@dataclass(frozen=True)
class After:
    """In `Annotated`: a function that gets a value of the right type, and returns it or raises ValueError."""

    function: Callable[[Any], Any]


@dataclass(frozen=True)
class Expecting:
    """In `Annotated`: for a value that has several forms, one description to show in place of an error for each."""

    description: str


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
class Section:
    """A mapping of settings. A field's docstring is its entry in the JSON Schema and in docs/params.md.

    A field whose name is a Python keyword ends in an underscore, which its key does not have.
    """

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)
        # Without this, a key that a job file leaves out would read as its default, and a change to it would be missed.
        for name in fields_of(cls).keys() & vars(cls).keys():
            delattr(cls, name)

    def validate(self) -> None:
        """Raises KeyProblem or ValueError where the keys do not fit together."""

    def changed(self, *names: str) -> list[str]:
        """Those of the fields that differ from their default. A default that is spelt out counts as not set."""
        return [name for name in names if getattr(self, name) != default_of(fields_of(type(self))[name])]

    def to_json(self, *only: str, without: tuple[str, ...] = ()) -> dict[str, Any]:
        """All the keys, or only the named ones."""
        wanted = (name for name in fields_of(type(self)) if name in (only or vars(self)) and name not in without)
        return {key_of(name): _plain(getattr(self, name)) for name in wanted}

    @classmethod
    def from_json(cls: type[S], values: Mapping[str, Any]) -> S:
        """Reading a key that `values` lacks raises AttributeError."""
        section = object.__new__(cls)
        for name, annotation in _annotations(cls).items():  # type: ignore[arg-type]  # A class is hashable.
            if key_of(name) in values:
                vars(section)[name] = _typed(annotation, values[key_of(name)])
        return section

    @classmethod
    def of(cls: type[S], job: HasSettings) -> S:
        """The settings that this job was given."""
        return cls.from_json(job.settings)


def fields_of(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls)}


def default_of(field: dataclasses.Field[Any]) -> Any:
    """dataclasses.MISSING for a key that is required."""
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def key_of(name: str) -> str:
    return name.removesuffix("_")


def is_section(annotation: Any) -> bool:
    return get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Section)


@functools.cache
def _annotations(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls)
    return {name: hints[name] for name in fields_of(cls)}


def _plain(value: Any) -> Any:
    if isinstance(value, Section):
        return value.to_json()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _typed(annotation: Any, value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    for option in (annotation, *get_args(annotation)):
        if isinstance(value, dict) and get_origin(option) is dict:
            return {key: _typed(get_args(option)[1], item) for key, item in value.items()}
        if isinstance(value, list) and get_origin(option) is list:
            return [_typed(get_args(option)[0], item) for item in value]
        if isinstance(value, dict) and is_section(option):
            return option.from_json(value)
    return value


def shown(value: object) -> str:
    text = "an empty value" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def project_path(text: str) -> str:
    path = PurePosixPath(text.strip().replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or re.match(r"[A-Za-z]:|~", text) or "\0" in text or not path.parts:
        raise ValueError(f"{shown(text)} is not a path inside the project. Copy it in, and name it from the root.")
    return path.as_posix()


def data_path(text: str) -> str:
    path = project_path(text)
    if PurePosixPath(path).parts[0] != "data":
        raise ValueError(f"{shown(text)} is not under data/, where DVC tracks it. Move it there.")
    return path


def _function(text: str) -> str:
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"expected FILE.py:NAME, such as data/mine.py:decode, not {shown(text)}.")
    return f"{data_path(file)}:{name}"


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,98}[A-Za-z0-9_-])?", text) or text.lower().endswith(".speed"):
        raise ValueError(
            f"{shown(text)} is not safe as a file or stage name. Use up to 100 letters, digits, '-', '_' and '.', "
            "starting with a letter or digit, and not ending in '.' or '.speed'."
        )
    return text


Name = Annotated[str, After(_name)]
DataPath = Annotated[str, After(data_path)]
Function = Annotated[str, After(_function)]
Count = Annotated[int, Limits(gt=0)]
Fraction = Annotated[float, Limits(ge=0, le=1)]
Positive = Annotated[float, Limits(gt=0)]
