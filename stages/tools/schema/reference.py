"""`python -m stages.tools.schema.reference` prints docs/params.md, from the schema."""

import json
from collections.abc import Iterator
from typing import Any

from stages.tools.schema.__main__ import json_schema

Schema = dict[str, Any]

_INTRODUCTION = """\
# params.yaml

<!-- Written by `make docs` from the settings classes under stages/. Edit the fields' docstrings there. -->

This is the one file that you edit. Only `models` is required. It is read as YAML 1.2, as DVC reads it: `no` is text
and `1e-5` is a number. An unknown key is an error, and a default that is spelt out rebuilds nothing.

- **Names** hold letters, digits, `-`, `_` and `.`. A target's name is unique across all the sections. Quote a name
  that looks like a number.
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
        if tasks := _tasks_of(field, definitions):
            inner = f"{path}.{key}"
            nested += _task_sections(tasks, inner)
            takes = f"[keys](#{inner.replace('.', '').lower()})"
        elif found := _section_of(field):
            name, suffix = found
            inner = f"{path}.{key}{suffix}".removeprefix(".")
            if seen.setdefault(name, inner) == inner:
                nested.append((definitions[name], inner))
            takes = f"[keys](#{seen[name].replace('.', '').lower()})" + (", by name" if suffix else "")
        default = "required" if key in section.get("required", ()) else _shown(field.get("default"))
        meaning = " ".join(field["description"].split()).replace("|", "\\|")
        rows.append(f"| `{key}` | {takes} | {default} | {meaning} |")
    about = [section["description"]] if path and "description" in section else []
    parts = [*([f"## {path}"] if path else []), *about, *(["\n".join(rows)] if section["properties"] else [])]
    yield "".join(f"\n{part}\n" for part in parts)
    for definition, inner in nested:
        yield from _tables(definition, inner, definitions, seen)


def _tasks_of(field: Schema, definitions: Schema) -> dict[str, Schema]:
    """For the field that holds a task: the definition of each type."""
    options = [definitions[found[0]] for option in field.get("anyOf", ()) if (found := _section_of(option))]
    return {option["properties"]["type"]["const"]: option for option in options if "type" in option["properties"]}


def _task_sections(tasks: dict[str, Schema], path: str) -> list[tuple[Schema, str]]:
    """One table of the keys that all tasks have, then one table for each task."""
    default = next(task["properties"] for task in tasks.values() if "default" in task["properties"]["type"])
    common = {key: field for key, field in default.items() if all(key in task["properties"] for task in tasks.values())}
    sections = [({"properties": common | {"type": common["type"] | {"enum": list(tasks)}}}, path)]
    for name, task in tasks.items():
        own = {key: field for key, field in task["properties"].items() if key not in common}
        sections.append((task | {"properties": own}, f"{path}: {name}"))
    return sections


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
