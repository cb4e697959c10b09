"""The kinds of value that params.yaml holds."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, WrapValidator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

Key = tuple[str | int, ...]


class Section(BaseModel):
    """A mapping of params.yaml. A field's docstring is its entry in the schema and in the reference."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True, serialize_by_alias=True
    )

    def changed(self, *fields: str) -> list[str]:
        """Those of the fields that differ from their default. A default spelt out counts as not set."""
        known = type(self).model_fields
        return [name for name in fields if getattr(self, name) != known[name].get_default(call_default_factory=True)]


class KeyProblem(ValueError):
    """A fault found by looking at several keys. `key` leads from the mapping that raises it to the one to mend."""

    def __init__(self, key: str | Key, message: str) -> None:
        super().__init__(message)
        self.key: Key = (key,) if isinstance(key, str) else key


def expecting(description: str) -> WrapValidator:
    """One plain message for a value of several forms, in place of one message a form."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {description}, not {shown(value)}.") from None

    return WrapValidator(validate)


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


Name = Annotated[str, AfterValidator(_name)]
DataPath = Annotated[str, AfterValidator(data_path)]
Function = Annotated[str, AfterValidator(_function)]
Count = Annotated[int, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
