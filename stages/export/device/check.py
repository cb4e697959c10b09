"""Whether the known input gives the known outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stages.export.device.model import Model
from stages.lib.core.errors import UserError
from stages.lib.core.files import sha256
from stages.lib.core.predictor import Arrays
from stages.lib.graph.difference import MAX_DB, Difference
from stages.lib.samples.samples import Sample


@dataclass(frozen=True)
class Finding:
    role: str
    name: str
    sqnr_db: float
    min_sqnr_db: float

    @property
    def passed(self) -> bool:
        return self.sqnr_db >= self.min_sqnr_db


def check_files(folder: Path, manifest: Mapping[str, Any]) -> None:
    for name, digest in manifest["files"].items():
        if sha256(folder / name) != digest:
            raise UserError(f"{folder / name} is not the file that was exported. Copy the export again.")


def known_sample(model: Model) -> Sample:
    """The stored tensors, so that the network is checked apart from how this machine rounds a resized image."""
    known = model.manifest["known"]
    feeds = _read(model.folder / known["tensors"]["inputs"]["file"])
    return replace(model.load_known(), feeds=feeds, pixels=None, pixels_by_input={})


def findings(model: Model) -> Iterator[Finding]:
    known, sample = model.manifest["known"], known_sample(model)
    body = model.network.run_body(sample.feeds, model.pixels(sample))
    outputs = model.network.run_tail(sample.feeds, body)
    # Its results are not compared, since the thresholds in the manifest are the user's to change. It must only run.
    model.processing.results(sample, outputs)
    given = {"inputs": model.load_known().feeds, "body_outputs": body, "outputs": outputs}
    for role, record in known["tensors"].items():
        expected = _read(model.folder / record["file"])
        for name, least in record["min_sqnr_db"].items():
            sqnr = sqnr_db(expected[name], given[role][name], record["sorted"])
            yield Finding(role, name, round(sqnr, 1), least)


def sqnr_db(expected: np.ndarray, given: np.ndarray, any_order: bool) -> float:
    """`any_order` is for rows that a TopK or an NMS picks: the least change of a score swaps them, or drops one."""
    if any_order:
        size = max(expected.size, given.size)
        expected, given = (np.sort(np.pad(each.ravel(), (0, size - each.size))) for each in (expected, given))
    if expected.shape != given.shape:
        return -MAX_DB
    if expected.dtype.kind in "bi" and expected.size:
        # These are class numbers or indices, so each wrong one is a whole error, however near it lies.
        return Difference(signal=expected.size, noise=float(np.count_nonzero(expected != given))).sqnr_db
    return Difference().add(expected, given).sqnr_db


def _read(path: Path) -> Arrays:
    with np.load(path, allow_pickle=False) as file:
        return dict(file)
