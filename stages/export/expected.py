"""The known tensors, and how closely a device must reproduce each."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from stages.export.device.check import sqnr_db
from stages.export.known import write_arrays
from stages.lib.core.job import Job
from stages.lib.core.predictor import Arrays, Decoded
from stages.lib.graph import io
from stages.lib.graph.runtime import Session
from stages.lib.scoring.scoring import has_row_picker

# A resize that rounds the other way on some pixels stays well above this.
INPUT_DB = 40.0
# Another CPU rounds an INT8 network differently. Two such runs can lie 3 dB further from each other than each does
# from float, and as much again is allowed for chance.
ROUNDING_DB = 6.0
LOWEST_DB = 15.0
# One in ten may differ, of class numbers or indices. Sorted rows get as little, since one more row shifts them all.
COARSE_DB = 10.0


def write_tensors(
    job: Job, folder: Path, feeds: Arrays, body: Arrays, outputs: Arrays, highest_db: float
) -> dict[str, Any]:
    """The manifest's `known.tensors`. `folder` is the export, and `highest_db` is the most that is ever asked."""
    reference, picks_rows = _float_tensors(job, feeds, body)

    def least(name: str, array: np.ndarray, any_order: bool) -> float:
        if array.dtype.kind in "bi" or (any_order and name not in reference):
            return COARSE_DB
        from_float = sqnr_db(reference[name], array, any_order) if name in reference else highest_db
        return float(round(np.clip(from_float - ROUNDING_DB, LOWEST_DB, highest_db)))

    def record(role: str, arrays: Arrays, limits: dict[str, float], any_order: bool) -> dict[str, Any]:
        write_arrays(folder / f"known/{role}.npz", arrays)
        return {role: {"file": f"known/{role}.npz", "sorted": any_order, "min_sqnr_db": limits}}

    def of_network(role: str, arrays: Arrays, any_order: bool) -> dict[str, Any]:
        compared = {name: array for name, array in arrays.items() if not any_order or array.dtype.kind == "f"}
        limits = {name: least(name, array, any_order) for name, array in (compared or arrays).items()}
        return record(role, arrays, limits, any_order)

    tensors = record("inputs", feeds, dict.fromkeys(feeds, INPUT_DB), False)
    tail = job.artifact_folder / "tail.onnx"
    if body.keys() != outputs.keys():
        tensors |= of_network("body_outputs", body, picks_rows and not has_row_picker(io.load(tail)))
    if isinstance(outputs, Decoded):
        reference.clear()
    return tensors | of_network("outputs", outputs, picks_rows or isinstance(outputs, Decoded))


def _float_tensors(job: Job, feeds: Arrays, inner: Collection[str]) -> tuple[Arrays, bool]:
    """The float model's outputs with its values of the `inner` tensors, and whether it picks rows by their scores."""
    model = io.load(job.graph_folder / "model.onnx")
    values = [value for node in model.graph for value in node.outputs if value.name in inner]
    model.graph.outputs.extend(value for value in values if not value.is_graph_output())
    return Session(model).run(feeds), has_row_picker(model)
