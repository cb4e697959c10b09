"""What an exporter has written about a model into its metadata."""

import ast
from collections.abc import Mapping
from typing import Any

MAX_LENGTH = 1 << 20


def stated(metadata: Mapping[str, str], key: str) -> Any:
    """Ultralytics writes lists and mappings in Python's notation, which also reads most JSON."""
    text = metadata.get(key, "")
    try:
        return ast.literal_eval(text[:MAX_LENGTH])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text or None


def class_names(metadata: Mapping[str, str]) -> list[str] | None:
    names = stated(metadata, "names")
    if isinstance(names, dict):
        names = [names.get(index, names.get(str(index))) for index in range(len(names))]
    return names if isinstance(names, list) and names and all(isinstance(name, str) for name in names) else None
