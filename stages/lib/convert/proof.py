"""The one proof: a graph, or a saved file in its own runtime, must give the outputs that it was meant to give.

A float file is held to the source. An INT8 file is held to the simulation that the recipe chose by. The proof only ever
refuses, so no artifact depends on it. It needs only numpy, so that it also runs in a converter's toolchain.
"""

import math
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stages.lib.convert.compare import AS_ACCURATE, FLOAT, ROUNDED, Finding, Tolerance, compare
from stages.lib.declare.errors import UserError
from stages.lib.declare.target import PrecisionSettings
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import say, warn
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays, P

Run = Callable[[Arrays], Mapping[str, np.ndarray]]

# Float arithmetic is all but exact, so a few samples show a fault.
FLOAT_SAMPLES = 3
# After a threshold or a rounding, a last bit moves a few elements by a whole step.
# Where it decides what is a peak, as in CenterNet, it also replaces a whole row of those that are picked.
_STEPPED_VALUES, _STEPPED_ROWS = 1e-3, 0.02
_FACTS, _STORED = ("picked", "stepped", "synthetic", "untied", "checks"), ("inputs", "expected", "simulated")
Form = Literal["float", "rewritten", "artifact"]
"""The body in float32; the graph that was quantized, still in float32; and what ships."""
IsRight = Callable[[Run], bool]

UNDECODED = "the artifact without its decoder"
_CONVERTER = "Please report this. A `cut` before the operator at fault gets past it."


@dataclass(frozen=True)
class Standard:
    """What a run is held to."""

    tolerance: Tolerance
    least_db: float = -math.inf
    doubtful_db: float = -math.inf
    """An output's SQNR against the source, under which it is refused or warned of."""
    simulated: bool = False
    """Whether it must be as accurate as the simulation, in place of being close to the source."""
    lossy: bool = False
    """Whether it may be beyond the tolerance. NaN, infinity and a wrong shape are always refused."""


SAME = Standard(FLOAT)
"""For other float32 kernels."""
UNCHANGED = Standard(FLOAT, least_db=80)
"""For the same kernels."""
HALF = Standard(replace(ROUNDED, negligible=1e-3), least_db=15, doubtful_db=30)
AS_SIMULATED = Standard(AS_ACCURATE, doubtful_db=10, simulated=True)
LOSSY = Standard(ROUNDED, lossy=True)
"""For a loss that the user has asked for, and that only the holdout can judge."""


@dataclass
class Proof:
    """Samples with the source's outputs, and the record of each run that was compared with them."""

    inputs: list[Arrays]
    expected: list[Arrays]
    simulated: list[Arrays] = field(default_factory=list)
    picked: list[str] = field(default_factory=list)
    """The outputs whose rows a TopK or an NMS chooses."""
    stepped: bool = False
    """Whether the graph rounds or compares floats."""
    synthetic: bool = False
    untied: int = FLOAT_SAMPLES
    """In this many samples, which come first, no TopK meets a tie at its last place. A last bit would decide that."""
    checks: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)

    def findings(self, run: Run, standard: Standard) -> tuple[list[Finding], list[Finding]]:
        """Those that the standard judges, and those against the source."""
        tolerance, count = standard.tolerance, len(self.inputs)
        if tolerance.each_value:
            count = min(count, self.untied or count, FLOAT_SAMPLES)
            stepped = replace(tolerance, stray_values=_STEPPED_VALUES, stray_rows=_STEPPED_ROWS)
            tolerance = ROUNDED if not self.untied else stepped if self.stepped else tolerance
        expected, actual = self.expected[:count], [run(feeds) for feeds in self.inputs[:count]]
        against_source = compare(expected, actual, tolerance, picked=self.picked)
        if not standard.simulated:
            return against_source, against_source
        return compare(self.simulated, actual, tolerance, exact=expected, picked=self.picked), against_source

    def passes(self, run: Run, standard: Standard) -> bool:
        return not any(self._fault(finding, standard) for finding in self.findings(run, standard)[0])

    def require(
        self,
        label: str,
        run: Run,
        standard: Standard = SAME,
        advice: str = "",
        blame: Callable[[], str] | None = None,
        source: str = "the source",
    ) -> list[Finding]:
        """Raises UserError unless `run` meets the standard. Only then is `blame` asked where the fault arose."""
        judged, measured = self.findings(run, standard)
        self.checks[label] = {
            each.output: _row(each, other, self.expected) for each, other in zip(judged, measured, strict=True)
        }
        meant = "the simulation that the recipe chose by" if standard.simulated else source
        for finding in judged:
            if not (fault := self._fault(finding, standard)):
                continue
            message = f"{label} computes something else than {meant}: its output {fault}."
            unusable = finding.difference.broken or (finding.fault and finding.output not in self.picked)
            if unusable or not standard.lossy:
                raise UserError(" ".join(filter(None, (message, blame and blame(), "Nothing was built.", advice))))
        for finding in filter(self._has_decibels, measured):
            if (decibels := finding.difference.sqnr_db) < standard.doubtful_db:
                warn(f"in {label}, {finding.output!r} has an SQNR of only {decibels:.0f} dB. {advice}")
        return measured

    def _fault(self, finding: Finding, standard: Standard) -> str:
        if not finding.passed:
            return str(finding)
        if self._has_decibels(finding) and (decibels := finding.difference.sqnr_db) < standard.least_db:
            return f"{finding.output!r} has an SQNR of {decibels:.0f} dB, and the limit is {standard.least_db:g}"
        return ""

    def _has_decibels(self, finding: Finding) -> bool:
        """An SQNR says nothing of class numbers, of rows that were replaced, or of errors that are all negligible."""
        is_float = self.expected[0][finding.output].dtype.kind == "f"
        return is_float and finding.error > 0 and finding.output not in self.picked and self.untied > 0

    def publish(self, label: str, folder: Path) -> None:
        """Prints the figure of the saved file, which `label` names, and writes all figures to parity.json."""
        name, row = min(self.checks[label].items(), key=lambda item: item[1]["sqnr_db"])
        kind = "synthetic inputs" if self.synthetic else "calibration samples"
        say(
            f"parity: {label} was run on {kind}, and has an SQNR of {row['sqnr_db']:g} dB in its worst output, {name!r}"
        )
        write_json(folder / "parity.json", {"samples": len(self.inputs), **{key: getattr(self, key) for key in _FACTS}})

    def save(self, work: Path) -> None:
        """For the job's next step."""
        store = SampleStore(work / "proof")
        store.folder.mkdir(exist_ok=True)
        write_json(store.folder / "facts.json", {key: getattr(self, key) for key in _FACTS})
        for kind in _STORED:
            for index, arrays in enumerate(getattr(self, kind)):
                store.write(kind, index, arrays)

    @classmethod
    def load(cls, work: Path) -> "Proof":
        store = SampleStore(work / "proof")
        inputs, expected, simulated = ([store.read(kind, index) for index in store.indices(kind)] for kind in _STORED)
        return cls(inputs, expected, simulated, **read_json(store.folder / "facts.json"))


def _row(judged: Finding, measured: Finding, expected: Sequence[Arrays]) -> dict[str, Any]:
    figures = {
        "range": max(value_range(sample[judged.output]) for sample in expected),
        "max_abs_diff": measured.difference.max_abs_diff,
        "error": min(judged.error, 1e38),
        "limit": judged.limit,
    }
    rounded = {key: float(f"{figure:.3g}") for key, figure in figures.items()}
    return {"sqnr_db": round(measured.difference.sqnr_db, 1), "part": judged.part, **rounded}


def value_range(array: np.ndarray) -> float:
    """The range of the finite values, or their size if they are few or all the same."""
    finite = array[np.abs(array.astype(np.float32)) < 1e38].astype(np.float64)
    if not finite.size:
        return 1.0
    largest = np.abs(finite).max()
    return float((np.ptp(finite) if finite.size > 4 else 0) or largest or 1)


@dataclass(frozen=True)
class DecodedRuns:
    """With `nms`: what saved files gave for the proof's samples, until `stages.lib.convert.decoder` compares it."""

    work: Path

    def add(self, label: str, outputs: Iterable[Arrays], is_rounded: bool = False) -> None:
        """`is_rounded` says that it rounds otherwise than the run `UNDECODED` did."""
        with (self.work / "decoded.pickle").open("ab") as file:
            pickle.dump((label, (list(outputs), is_rounded)), file)

    def read(self) -> dict[str, tuple[list[Arrays], bool]]:
        with (self.work / "decoded.pickle").open("rb") as file:
            return dict(pickle.load(file) for _ in iter(file.peek, b""))


def checks_folder(job: Job) -> Path:
    """It holds parity.json, and the float file and the sample that the artifact is timed with."""
    return Path("build", job.section, job.name)


def undecoded_folder(job: Job, form: Form = "artifact") -> Path:
    """With `nms`, it holds that form without the decoder, until the job ends."""
    (folder := job.work / f"undecoded-{form}").mkdir(exist_ok=True)
    return folder


def save_and_prove(
    job: Job,
    settings: PrecisionSettings,
    proof: Proof,
    save: Callable[[Form, Path, bool], P],
    blame: Callable[[Form, IsRight], str],
) -> P:
    """Returns the artifact, loaded.

    `save` writes one form into a folder, with or without the decoder of `nms`, and loads it from there. If that is
    wrong, `blame` says where the fault arose.
    """

    def proven(form: Form, folder: Path, label: str = "", standard: Standard = SAME) -> P:
        loaded = save(form, undecoded_folder(job, form) if settings.nms else folder, False)
        culprit = partial(blame, form, partial(proof.passes, standard=standard))
        advice = _CONVERTER if standard is SAME else settings.advice
        proof.require(label or loaded.files[0], loaded.predict, standard, advice, culprit)
        if not settings.nms or form == "rewritten":
            return loaded
        write_json(loaded.folder / "provenance.json", loaded.provenance)
        whole = save(form, folder, True)
        if form == "artifact":
            for name, each in ((UNDECODED, loaded), (whole.files[0], whole)):
                DecodedRuns(job.work).add(name, map(each.predict, proof.inputs))
        return whole

    checks = job.out_folder(checks_folder(job))
    if settings.precision != "fp32":
        folder = job.out_folder(checks_folder(job) / "float")
        write_json(folder / "provenance.json", proven("float", folder, "the float32 conversion").provenance)
    if settings.precision == "int8":
        proven("rewritten", job.work, "the conversion of the graph that was quantized")
    standard = {"fp32": SAME, "fp16": HALF, "int8": AS_SIMULATED}[settings.precision]
    artifact = proven("artifact", job.out_folder(job.artifact_folder), standard=standard)
    proof.publish(artifact.files[0], checks)
    SampleStore(checks).write("inputs", 0, proof.inputs[0])
    return artifact
