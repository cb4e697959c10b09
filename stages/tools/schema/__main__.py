"""`python -m stages.tools.schema.__main__` prints the JSON Schema of params.yaml, for editors."""

import json
from typing import Any

from stages.config.params import Params


def json_schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | Params.model_json_schema() | {"title": "edgekiln params.yaml", "description": "A project."}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
