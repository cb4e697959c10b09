"""The known tensors and results, and how closely a device must reproduce each.

Each limit is measured: from how far the artifact is from float, and how far it strays on noisy copies of the input.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from stages.export.device.check import distance_between
from stages.export.device.model import Processing
from stages.export.known import write_arrays
from stages.export.tolerance import tolerance as result_tolerance
from stages.lib.convert.compare import AS_ACCURATE, FLOAT, Finding, Tolerance, compare
from stages.lib.graph import io
from stages.lib.graph.runtime import Session
from stages.lib.samples.feeder import Sample
from stages.lib.scoring.comparison import has_row_picker
from stages.lib.scoring.decoding import Decoding
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays, Decoded

# A resize that rounds the other way on some pixels stays well above this.
INPUT_DB = 40.0
# What is asked of an artifact that computes in float32, and at most of any other.
FLOAT_DB, ROUNDED_DB = 50.0, 30.0
# A device may be this many times as far off as the furthest run that was seen, which is 6 dB.
MARGIN, MARGIN_DB = 2.0, 6.0
# An artifact counts as float32 if it uses no more than this share of the tolerance for float32.
FLOAT_SHARE = 0.05
# An artifact that is further than this from float rounds to 8 bits, and a device's float kernels add little to that.
BESIDE_INT8 = replace(AS_ACCURATE, share=0.005)


@dataclass(frozen=True)
class Run:
    sample: Sample
    body_outputs: Arrays
    outputs: Arrays


class Expected:
    """Writes into the export's `folder`. The first of `runs` is the known input's. No limit is above `highest_db`."""

    def __init__(self, job: Job, folder: Path, runs: Sequence[Run], highest_db: float) -> None:
        self._job, self._folder, self._runs, self._highest_db = job, folder, runs, highest_db
        self._float, self._picks_rows = _float_tensors(job, runs[0].sample.feeds, runs[0].body_outputs)
        self._least_share = 10 ** (-min(highest_db, ROUNDED_DB) / 20)

    def tensors(self, pixels: Arrays) -> dict[str, Any]:
        """The manifest's `known.tensors`. `pixels` holds the inputs that the artifact takes as such."""
        known = self._runs[0]
        records = {"inputs": self._record("inputs", known.sample.feeds, False)}
        records["inputs"]["min_sqnr_db"] = dict.fromkeys(known.sample.feeds, INPUT_DB)
        records["inputs"]["raw_pixels"] = self._raw("pixels", pixels)
        if isinstance(known.outputs, Decoded):
            # These are results, and a box near the threshold comes and goes, so they are compared as results.
            return records | {"outputs": self._record("outputs", known.outputs, True)}
        if known.body_outputs.keys() != known.outputs.keys():
            picks_rows = self._picks_rows and not has_row_picker(io.load(self._job.artifact_folder / "tail.onnx"))
            records["body_outputs"] = self._of_network("body_outputs", picks_rows)
        return records | {"outputs": self._of_network("outputs", self._picks_rows)}

    def decoded(self, processing: Processing) -> dict[str, Any]:
        """The manifest's `known.decoded`."""
        expected, *others = self._results(processing, decoding := processing.for_checking())
        file = "known/results.json" if decoding == processing.decoding else "known/candidates.json"
        write_json(self._folder / file, expected)
        furthest = max(distance_between(expected, each, decoding) for each in others)
        # Results with nothing in common are 1 apart, and must fail however far the sound ones stray.
        limit = self._least_share + min(MARGIN * furthest, (1 + furthest) / 2)
        return {"file": file, "max_distance": round(limit, 3)}

    def tolerance(self, processing: Processing) -> dict[str, Any]:
        """The manifest's `known.tolerance`."""
        expected, *others = self._results(processing, processing.decoding)
        return result_tolerance(expected, others)

    def _results(self, processing: Processing, decoding: Decoding) -> list[dict[str, Any]]:
        # An emulator may be as far from the device as from float.
        runs = [*self._runs, *([replace(self._runs[0], outputs=self._float)] if self._highest_db < FLOAT_DB else [])]
        return [processing.results(run.sample, run.outputs, decoding) for run in runs]

    def _raw(self, role: str, arrays: Arrays) -> list[dict[str, Any]]:
        """Files are numbered, since a tensor's name may be no file's."""
        found = []
        for index, (name, array) in enumerate(arrays.items()):
            file = f"known/{role}.{index}.bin"
            (self._folder / file).write_bytes(array.astype(array.dtype.newbyteorder("<")).tobytes())
            found.append({"name": name, "file": file, "dtype": array.dtype.name, "shape": list(array.shape)})
        return found

    def _record(self, role: str, arrays: Arrays, picks_rows: bool) -> dict[str, Any]:
        write_arrays(self._folder / f"known/{role}.npz", arrays)
        files = {"file": f"known/{role}.npz", "raw": self._raw(role, arrays)}
        return files | {"sorted": picks_rows, "min_sqnr_db": {}, "tolerance": None, "float": None}

    def _of_network(self, role: str, picks_rows: bool) -> dict[str, Any]:
        known, *noisy = (getattr(run, role) for run in self._runs)
        exact, picked = {name: self._float.get(name, known[name]) for name in known}, list(known) if picks_rows else []
        record = self._record(role, known, picks_rows)
        as_float = compare([exact], [known], FLOAT, picked=picked)
        if self._highest_db >= FLOAT_DB and all(_used(each) <= FLOAT_SHARE for each in as_float):
            # Where a graph rounds or compares floats, the last bit moves a few values by a whole step.
            tolerance = replace(FLOAT, stray_values=1e-3, stray_rows=AS_ACCURATE.stray_rows)
            limits = dict.fromkeys(known, FLOAT_DB)
        else:
            is_coarse = not all(each.passed for each in compare([exact], [known], BESIDE_INT8, picked=picked))
            is_known = is_coarse and self._highest_db >= FLOAT_DB
            tolerance = BESIDE_INT8 if is_known else replace(AS_ACCURATE, share=self._least_share)
            seen = [each for run in noisy for each in compare([known], [run], tolerance, exact=[exact], picked=picked)]
            if any(each.fault for each in seen):
                # Even the number of its rows is a matter of rounding, so only the results can be compared.
                return record
            tolerance = _widened(tolerance, max(map(_used, seen)))
            limits = dict.fromkeys(known, min(self._highest_db, ROUNDED_DB))
            for each in (*seen, *as_float):
                limits[each.output] = min(limits[each.output], float(round(each.difference.sqnr_db - MARGIN_DB)))
            record["float"] = f"known/float_{role}.npz"
            write_arrays(self._folder / record["float"], exact)
        limits = {name: least for name, least in limits.items() if known[name].dtype.kind == "f" and not picks_rows}
        return record | {"min_sqnr_db": limits, "tolerance": asdict(tolerance)}


def _used(finding: Finding) -> float:
    """How much of its limit an error takes up."""
    return float("inf") if finding.fault else finding.error and finding.error / (finding.limit or 1e-30)


def _widened(tolerance: Tolerance, used: float) -> Tolerance:
    """Until the runs that were seen leave a third of it unused."""
    factor = max(1.0, 1.5 * used)
    return replace(tolerance, share=round(tolerance.share * factor, 4), rounding=round(tolerance.rounding * factor, 2))


def _float_tensors(job: Job, feeds: Arrays, inner: Collection[str]) -> tuple[Arrays, bool]:
    """The float model's outputs with its values of the `inner` tensors, and whether it picks rows by their scores."""
    model = io.load(job.graph_folder / "model.onnx")
    values = [value for node in model.graph for value in node.outputs if value.name in inner]
    model.graph.outputs.extend(value for value in values if not value.is_graph_output())
    return Session(model).run(feeds), has_row_picker(model)
