"""The kinds of value that many keys of params.yaml hold."""

import re
from pathlib import PurePosixPath
from typing import Annotated

from stages.lib.core.settings import After, Limits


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
