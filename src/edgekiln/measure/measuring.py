"""One target on one device: from its export, through the result that run.py writes, to its metrics file."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from edgekiln.errors import UserError
from edgekiln.export import made_export
from edgekiln.files import write_whole
from edgekiln.measure import agent
from edgekiln.measure.link import Device, exchange
from edgekiln.review.base import DEVICES
from edgekiln.review.gather import Review

MAX_RESULT_BYTES = 1 << 16
# The project's dvc.yaml cannot name the folder, because DVC warns of a metrics path that does not exist yet.
LISTING = "metrics/dvc.yaml"
LISTING_TEXT = b"# Makes `dvc metrics` show what `edgekiln measure` records.\nmetrics:\n  - devices\n"

Text = Annotated[str, Field(max_length=500, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
# Far beyond any real figure, and yet such that each can be shown, and divided by another.
LARGEST = 10**15
PositiveInt = Annotated[int, Field(gt=0, le=LARGEST)]
PositiveFloat = Annotated[float, Field(ge=1 / LARGEST, le=LARGEST)]


@dataclass(frozen=True)
class Request:
    """What the agent is asked to do."""

    threads: int
    runs: int | None
    holdout: bool
    install: bool


def measure(project: Path, name: str, review: Review, device: Device, request: Request) -> dict[str, Any]:
    """The export is forced, since a device's gate cannot pass before it is measured. The device deletes it."""
    artifact_id = review["metrics"][name]["artifact_id"]
    with made_export(project, name, review, forced=True, with_float=True, with_holdout=request.holdout) as export:
        folder, out = export.folder, export.scratch / "out"
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        if request.holdout:
            images = json.loads((out / agent.HOLDOUT).read_bytes())["files"]
            files |= {path: project / path for path in images} | {agent.HOLDOUT: out / agent.HOLDOUT}
        result = exchange(device, asdict(request) | {"python": device.program}, files, export.scratch / "work/device")
        record = parse_result(result, f"what {device.label} sent", name, artifact_id)
        if request.holdout:
            export.run(export.job.steps[-1])
            record |= json.loads((out / "scores.json").read_bytes())
    return record


class Result(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    format: Literal[1]
    name: Text
    latency_ms: PositiveFloat
    latency_p10_ms: PositiveFloat
    latency_p90_ms: PositiveFloat
    frame_ms: PositiveFloat | None = None
    fps: PositiveFloat | None = None
    float_latency_ms: PositiveFloat | None = None
    speedup: PositiveFloat | None = None
    peak_memory_bytes: PositiveInt | None = None
    runs: PositiveInt
    threads: PositiveInt
    check_passed: bool
    check_sqnr_db: Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
    device: Text
    processor: Text | None = None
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
    """A label stands for one kind of hardware, or a laptop's passing record could replace a board's failing one."""
    path = f"{DEVICES}/{label}/{name}.json"
    earlier = _records(project, label)
    for file, other in earlier.items():
        if not _is_same_hardware(other, record):
            raise UserError(
                f"{label} stands for {_hardware(other)} in {file}, and this was measured on {_hardware(record)}. "
                "Nothing was recorded. Reach that device with --ssh HOST or --from FILE, or give this one another "
                f"label. If it is to replace {label}, delete {file.parent} first."
            )
    record = record | _scores_that_hold(earlier.get(Path(path), {}), record)
    write_whole(project / path, (json.dumps(record, indent=2) + "\n").encode())
    if not (project / LISTING).exists():
        write_whole(project / LISTING, LISTING_TEXT)
    return path


def _records(project: Path, label: str) -> dict[Path, dict[str, Any]]:
    """Of every target. On macOS and Windows, labels that differ in letter case share one folder."""
    found = {}
    for file in sorted((project / DEVICES).glob("*/*.json")):
        if file.parent.name.casefold() == label.casefold():
            path = file.relative_to(project)
            try:
                found[path] = {**json.loads(file.read_bytes())}
            except (ValueError, TypeError, RecursionError):
                raise UserError(f"{path} is not a JSON object; is a merge unfinished? Mend it, or delete it.") from None
    return found


def _is_same_hardware(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """By what both records tell. An update of the system, or a new revision of a board, is no other device."""
    facts = zip(_facts(one), _facts(other), strict=True)
    return all(first == second for first, second in facts if first and second)


def _facts(record: dict[str, Any]) -> tuple[str, str, str]:
    architecture = str(record.get("system", "")).partition(",")[0].split()[1:][-1:]
    model = re.sub(r" Rev [\d.]+$", "", str(record.get("device", "")))
    return model, str(record.get("processor", "")), "".join(architecture)


def _hardware(record: dict[str, Any]) -> str:
    model, *details = dict.fromkeys(filter(None, _facts(record)))
    return f"{model} ({', '.join(details)})" if details else model


def _scores_that_hold(earlier: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Timing an artifact again must not drop what the holdout showed of it there."""
    if "scoring_id" in record or any(earlier.get(key) != record[key] for key in ("artifact_id", "runtime")):
        return {}
    return {key: value for key, value in earlier.items() if key not in (*Result.model_fields, *record)}
