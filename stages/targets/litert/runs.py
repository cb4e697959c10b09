"""What the steps of `runs_on` share. They follow the one that saves the file, each in a toolchain of its own."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stages.lib.convert.proof import Run
from stages.lib.step.files import read_json, write_json
from stages.lib.step.predictor import Arrays

# In scratch: for each computed tensor's name in the file, the ONNX node that writes it.
NODES = "nodes.json"


def replaying(results: Iterable[Arrays]) -> Run:
    """For a proof whose samples were run in another process, in order."""
    waiting = iter(results)
    return lambda _: next(waiting)


def record_run(folder: Path, runtime: str, found: Mapping[str, Any]) -> None:
    """In provenance.json. Its `metrics` become the target's."""
    provenance = read_json(folder / "provenance.json")
    files = provenance.pop("files")
    write_json(folder / "provenance.json", provenance | {runtime: found, "files": files})
