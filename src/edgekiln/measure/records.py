"""The result that run.py writes, and the metrics file that is made of it."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from edgekiln.errors import UserError
from edgekiln.files import write_whole
from edgekiln.review.devices import FOLDER

MAX_RESULT_BYTES = 1 << 16
# The project's dvc.yaml cannot name the folder, because DVC warns of a metrics path that does not exist yet.
LISTING = "metrics/dvc.yaml"
LISTING_TEXT = b"# Makes `dvc metrics` show what `edgekiln measure` records.\nmetrics:\n  - devices\n"

Text = Annotated[str, Field(max_length=500)]


class Result(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    format: Literal[1]
    name: Text
    latency_ms: PositiveFloat
    latency_p10_ms: PositiveFloat
    latency_p90_ms: PositiveFloat
    float_latency_ms: PositiveFloat | None = None
    speedup: PositiveFloat | None = None
    peak_memory_bytes: PositiveInt | None = None
    runs: PositiveInt
    threads: PositiveInt
    check_passed: bool
    check_sqnr_db: float
    device: Text
    system: Text
    runtime: Text
    float_runtime: Text | None = None
    artifact_id: Text


def read_result(file: Path, name: str, artifact_id: str) -> dict[str, Any]:
    if not file.exists() or file.is_dir():
        raise UserError(f"--from: there is no file {file}.")
    with file.open("rb") as stream:
        return parse_result(stream.read(MAX_RESULT_BYTES), str(file), name, artifact_id)


def parse_result(content: bytes, source: str, name: str, artifact_id: str) -> dict[str, Any]:
    """`source` names it in messages."""
    problem = f"{source} is not a result of `run.py --time`"
    try:
        result = Result.model_validate(json.loads(content))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{problem} ({': '.join(map(str, [*first['loc'], first['msg']]))}).") from None
    except (ValueError, RecursionError):
        raise UserError(f"{problem}, since it is not JSON. Write one with `run.py --time --output FILE`.") from None
    if result.name != name:
        raise UserError(f"{source} is a result for the target {result.name!r}, not for {name!r}.")
    if result.artifact_id != artifact_id:
        raise UserError(
            f"{source} was measured on another build of {name} ({result.artifact_id!r}; the artifact is now "
            f"{artifact_id!r}). Export it again, and measure that."
        )
    return result.model_dump(exclude={"format", "name"}, exclude_none=True)


def write_record(project: Path, label: str, name: str, record: dict[str, Any]) -> str:
    path = f"{FOLDER}/{label}/{name}.json"
    write_whole(project / path, (json.dumps(record, indent=2) + "\n").encode())
    if not (project / LISTING).exists():
        write_whole(project / LISTING, LISTING_TEXT)
    return path
