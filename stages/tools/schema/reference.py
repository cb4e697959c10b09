"""`python -m stages.tools.schema.reference` prints docs/params.md, from the schema."""

import json
from collections.abc import Iterator
from typing import Any

from stages.tools.schema.__main__ import json_schema

Schema = dict[str, Any]

_INTRODUCTION = """\
# params.yaml

<!-- Written by `make docs` from stages/config. Edit the fields' docstrings there. -->

The one file that you edit. All six sections must be present; write `{}` for one that you don't use. It is read as
YAML 1.2, as DVC reads it: `no` is text and `1e-5` a number. An unknown key is an error, and a default spelt out
rebuilds nothing.

- **Names** hold letters, digits, `-`, `_` and `.`, and are unique across `cut`, `quantize`, `coreml` and `hailo`.
  Quote one that looks like a number.
- **Paths** are relative to the project and lie under `data/`, where DVC tracks them.
  [Inputs](inputs.md) has the formats.
"""
_PLAIN = {"string": "text", "integer": "whole number", "number": "number", "boolean": "`true`, `false`"}


def reference() -> str:
    schema = json_schema()
    sections = "".join(_tables(schema, "", schema["$defs"], seen={}))
    return _INTRODUCTION + sections


def _tables(section: Schema, path: str, definitions: Schema, seen: dict[str, str]) -> Iterator[str]:
    rows, nested = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"], []
    for key, field in section["properties"].items():
        takes = _takes(field)
        if found := _section_of(field):
            name, suffix = found
            inner = f"{path}.{key}{suffix}".removeprefix(".")
            if seen.setdefault(name, inner) == inner:
                nested.append((definitions[name], inner))
            takes = f"[keys](#{seen[name].replace('.', '').lower()})" + (", by name" if suffix else "")
        default = "required" if key in section.get("required", ()) else _shown(field.get("default"))
        meaning = " ".join(field["description"].split()).replace("|", "\\|")
        rows.append(f"| `{key}` | {takes} | {default} | {meaning} |")
    yield (f"\n## {path}\n\n" if path else "\n") + "\n".join(rows) + "\n"
    for definition, inner in nested:
        yield from _tables(definition, inner, definitions, seen)


def _section_of(field: Any) -> tuple[str, str] | None:
    """The definition that a field holds, and a `.NAME` for each mapping by name on the way to it."""
    if not isinstance(field, dict):
        return None
    if "$ref" in field:
        return field["$ref"].rpartition("/")[2], ""
    if found := _section_of(field.get("additionalProperties")):
        return found[0], f".NAME{found[1]}"
    return next(filter(None, map(_section_of, field.get("anyOf", ()))), None)


def _takes(field: Schema) -> str:
    if "anyOf" in field:
        return ", ".join(_takes(option) for option in field["anyOf"] if option.get("type") != "null")
    if "enum" in field or "const" in field:
        return ", ".join(_shown(value) for value in field.get("enum") or [field["const"]])
    return {"array": "list", **_PLAIN}.get(field.get("type", ""), "mapping")


def _shown(value: Any) -> str:
    if value is None or isinstance(value, dict):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    print(reference(), end="")
