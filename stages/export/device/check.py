"""Whether the known input gives the known outputs and results, with the settings that were scored."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stages.export.device.model import MANIFEST, Model
from stages.lib.convert.compare import Tolerance, compare
from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import task_module
from stages.lib.declare.task import make_task
from stages.lib.graph.difference import MAX_DB, Difference
from stages.lib.samples.feeder import Sample
from stages.lib.scoring.decoding import Decoding, distance_of_values
from stages.lib.step.arrays import read_arrays
from stages.lib.step.files import read_json, sha256
from stages.lib.step.predictor import Arrays, Decoded

AS_EXPORTED = "known/manifest.json"
# The decoder is given the stored outputs, so only the last bits of its own arithmetic can differ.
DECODER_DISTANCE = 0.01


@dataclass(frozen=True)
class Finding:
    subject: str
    figures: str
    passed: bool
    sqnr_db: float | None = None
    """Of an output of the network."""

    def __str__(self) -> str:
        return f"{'ok  ' if self.passed else 'FAIL'}  {self.subject}: {self.figures}"


def check_files(folder: Path, manifest: Mapping[str, Any]) -> None:
    for name, digest in manifest["files"].items():
        if sha256(folder / name) != digest:
            raise UserError(f"{folder / name} is not the file that was exported. Copy the export again.")


def known_sample(model: Model) -> Sample:
    """The stored tensors, so that the network is checked apart from how this machine rounds a resized image."""
    known = model.manifest["known"]
    feeds = read_arrays(model.folder / known["tensors"]["inputs"]["file"])
    return replace(model.load_known(), feeds=feeds, pixels_by_input={})


def findings(model: Model) -> Iterator[Finding]:
    exported, sample = read_json(model.folder / AS_EXPORTED), known_sample(model)
    yield from _of_manifest(exported, model.manifest)
    body = model.network.run_body(sample.feeds, model.pixels(sample))
    given = {"inputs": model.load_known().feeds, "body_outputs": body}
    given["outputs"] = model.network.run_tail(sample.feeds, body)
    of_tensors = [
        finding
        for role, record in exported["known"]["tensors"].items()
        for finding in _of_tensors(model.folder, role, record, given[role])
    ]
    yield from of_tensors
    try:
        yield from _of_results(model, exported, sample, given["outputs"])
    except UserError as error:
        yield Finding("results", str(error), False, -MAX_DB)


def distance_between(expected: Mapping[str, Any], given: Mapping[str, Any], decoding: Decoding) -> float:
    """Of two results: 0 if they are the same, and about 1 if they have nothing in common."""
    distance = float(
        getattr(task_module(decoding.task.type, "results"), "distance", distance_of_values)(expected, given)
    )
    return distance if math.isfinite(distance) else 1.0


def _of_manifest(exported: Mapping[str, Any], manifest: Mapping[str, Any]) -> Iterator[Finding]:
    """The thresholds are the user's to change."""
    keys = make_task(exported["decoding"]["settings"]).scoring_keys
    for key in _changed(exported, {key: value for key, value in manifest.items() if key != "files"}, MANIFEST):
        if key.partition(": decoding.settings.")[2] in keys:
            yield Finding(key, "it was changed, and the scores are for the earlier value", True)
        else:
            yield Finding(key, f"it was changed, and {AS_EXPORTED} has the value that was scored", False)


def _changed(before: Any, now: Any, where: str) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before:
            yield from _changed(before[key], now.get(key), f"{where}{': ' if where == MANIFEST else '.'}{key}")
    elif before != now:
        yield where


def _of_tensors(folder: Path, role: str, record: Mapping[str, Any], given: Arrays) -> Iterator[Finding]:
    expected, limits = read_arrays(folder / record["file"]), record["min_sqnr_db"]
    what = role.replace("_", " ").removesuffix("s")
    if role == "inputs":
        for name, least in limits.items():
            fits = expected[name].shape == given[name].shape
            sqnr = round(Difference().add(expected[name], given[name]).sqnr_db if fits else -MAX_DB, 1)
            yield Finding(f"{what} {name}", f"SQNR {sqnr:g} dB, and it needs {least:g}", sqnr >= least)
    elif record["tolerance"]:
        exact = [read_arrays(folder / record["float"])] if record["float"] else None
        picked = list(expected) if record["sorted"] else []
        for each in compare([expected], [given], Tolerance(**record["tolerance"]), exact=exact, picked=picked):
            sqnr, least = round(-MAX_DB if each.fault else each.difference.sqnr_db, 1), limits.get(each.output)
            figures = f"SQNR {sqnr:g} dB" + ("" if least is None else f", and it needs {least:g}")
            passed = each.passed and (least is None or sqnr >= least)
            origin = "float" if exact else "the known one"
            part = f"{each.error:.3g} of its scale from {origin}, and the limit is {each.limit:.3g}"
            yield Finding(
                f"{what} {each.output}",
                f"{figures}; {each.output}{each.part} {each.fault or f'is {part}'}",
                passed,
                sqnr,
            )


def _of_results(model: Model, exported: Mapping[str, Any], sample: Sample, outputs: Arrays) -> Iterator[Finding]:
    record, tensors = exported["known"]["decoded"], exported["known"]["tensors"]["outputs"]
    decoding = model.processing.for_checking(exported["decoding"]["settings"])
    expected, stored = read_json(model.folder / record["file"]), read_arrays(model.folder / tensors["file"])
    for subject, arrays, limit in (
        ("decoder", Decoded(stored) if exported["decoding"]["in_artifact"] else stored, DECODER_DISTANCE),
        ("results", outputs, record["max_distance"]),
    ):
        distance = distance_between(expected, model.processing.results(sample, arrays, decoding), decoding)
        figures = f"{distance:.3g} from the known results, and the limit is {limit:g}"
        stands_for_outputs = subject == "results" and not tensors["tolerance"]
        sqnr = round(Difference(signal=1.0, noise=distance**2).sqnr_db, 1) if stands_for_outputs else None
        yield Finding(subject, figures, distance <= limit, sqnr)
