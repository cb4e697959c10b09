"""`python -m stages.tools.schema` prints the JSON Schema of params.yaml, for editors."""

import ast
import functools
import inspect
import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from stages.config.params import file_model
from stages.config.validation import SECTIONS
from stages.lib.declare.settings import Section, key_of


def json_schema() -> dict[str, Any]:
    schema = file_model().model_json_schema()
    for title, definition in schema["$defs"].items():
        docstrings = _field_docstrings(SECTIONS[title])
        for key, field in definition["properties"].items():
            field["description"] = docstrings[key]
        if "type" in definition["properties"]:
            definition["description"] = SECTIONS[title].__doc__
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | schema | {"title": "edgekiln params.yaml", "description": "A project."}


@functools.cache
def _definition(section: type) -> ast.ClassDef:
    module = ast.parse(Path(inspect.getfile(section)).read_bytes())
    return next(each for each in module.body if isinstance(each, ast.ClassDef) and each.name == section.__name__)


def _field_docstrings(section: type[Section]) -> dict[str, str]:
    """Python does not keep the string that follows a field, so it is read from the source."""
    found = {}
    for parent in reversed(section.__mro__[: section.__mro__.index(Section)]):
        for field, following in pairwise([*_definition(parent).body, None]):
            if isinstance(field, ast.AnnAssign):
                text = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
                found[key_of(ast.unparse(field.target))] = inspect.cleandoc(text)
    return found


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
