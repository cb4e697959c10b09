"""pydantic's errors, in the words of params.yaml."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from stages.lib.declare.errors import suggest
from stages.lib.declare.settings import Key, KeyProblem, shown

_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a mapping (write {} for an empty one)",
    "float_type": "a number",
    "int_type": "a whole number",
    "list_type": "a list, such as [a, b]",
    "model_type": "a mapping (write {} for an empty one)",
    "string_type": "text (put it in quotes)",
}


def explain(error: ValidationError, root: type[BaseModel]) -> Iterator[tuple[Key, str]]:
    details = error.errors()
    unknown = [detail["loc"] for detail in details if detail["type"] == "extra_forbidden"]
    for detail in details:
        key = tuple(part for part in detail["loc"] if part != "[key]")
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, KeyProblem):
            yield (*key, *cause.key), str(cause)
        elif detail["type"] == "extra_forbidden":
            known = _keys_at(root, key[:-1])
            yield key, "unknown key." + (suggest(str(key[-1]), known) or f" The keys here are {', '.join(known)}.")
        elif detail["type"] != "missing":
            yield key, str(cause) if cause else _describe(detail)
        elif not any(other[:-1] == key[:-1] and suggest(str(other[-1]), [str(key[-1])]) for other in unknown):
            yield key, f"this section is missing. Add `{key[0]}: {{}}`." if len(key) == 1 else "this key is required."


def _describe(detail: ErrorDetails) -> str:
    value = detail["input"]
    if detail["type"] == "literal_error":
        choices = detail["ctx"]["expected"]
        return f"expected {choices}, not {shown(value)}." + suggest(str(value), re.findall(r"'([^']*)'", choices))
    if detail["type"] in _EXPECTED:
        return f"expected {_EXPECTED[detail['type']]}, not {shown(value)}."
    return f"{re.sub(r'^(Input|List|String|Dictionary) ', '', detail['msg'])}; it is {shown(value)}."


def _keys_at(root: type[BaseModel], key: Key) -> list[str]:
    """The keys of the mapping at `key`. Parts that are the user's own names match no field, and are passed over."""
    section, names_ahead = root, False
    for part in key:
        field = next((f for name, f in section.model_fields.items() if (f.alias or name) == part), None)
        if names_ahead or field is None:
            names_ahead = False
            continue
        found, names_ahead = _section_in(field.annotation)
        section = found or section
    return [field.alias or name for name, field in section.model_fields.items()]


def _section_in(annotation: Any) -> tuple[type[BaseModel] | None, bool]:
    """The section that a field holds, and whether it holds it by name."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation, False
    for argument in get_args(annotation):
        found, by_name = _section_in(argument)
        if found:
            return found, by_name or getattr(annotation, "__origin__", None) is dict
    return None, False
