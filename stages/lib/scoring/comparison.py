"""An artifact against the float model, one sample at a time. Memory does not grow with the samples."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import onnx_ir as ir

from stages.lib.declare.errors import UserError, listing
from stages.lib.declare.plugins import task_module
from stages.lib.declare.task import Task
from stages.lib.graph.difference import Difference, padded_alike
from stages.lib.samples.functions import load_function
from stages.lib.samples.samples import Sample, Samples
from stages.lib.scoring.collapse import CollapseWatch, Mixups
from stages.lib.scoring.decoding import Arrays, check_names, first_row
from stages.lib.scoring.scorer import Scorer, Setup
from stages.lib.step.predictor import Decoded

ROW_PICKERS = {"TopK", "NonMaxSuppression"}


@dataclass(frozen=True)
class Measurement:
    sample: Sample
    reference: Arrays
    candidate: Arrays
    differences: dict[str, Difference]
    by_task: Any

    @property
    def sqnr_db(self) -> float | None:
        return min((each.sqnr_db for each in self.differences.values()), default=None)


def has_row_picker(model: ir.Model) -> bool:
    return any(node.op_type in ROW_PICKERS for node in model.graph)


def make_scorer(task: Task, samples: Samples, labelled: bool, picks_rows: bool = False) -> Scorer[Any]:
    check_names(task, [output["name"] for output in samples.interface["outputs"]])
    image, labels = samples.interface["image"], samples.plan.get("labels") if labelled else None
    setup = Setup(
        task=task,
        size=image and tuple(image["size"]),
        function=load_function(task.function, samples.plan["functions"]) if task.function else None,
        class_names={int(index): name for index, name in (labels["names"] if labels else {}).items()},
        color=samples.preprocess.color,
        samples=samples,
        labels=labels,
        picks_rows=picks_rows,
    )
    return task_module(task.type, "scorer").SCORER(setup)


class Comparison:
    """`add` is `measure`, which is safe in any thread, and then `record`, which must see the samples in order."""

    def __init__(self, task: Task, samples: Samples, labelled: bool = False, *, picks_rows: bool = False) -> None:
        self._batch = samples.interface["batch"]
        self._names = [output["name"] for output in samples.interface["outputs"]]
        self.scorer = make_scorer(task, samples, labelled, picks_rows)
        self.watch = CollapseWatch(by_channel=self.scorer.watches_channels and not picks_rows)
        self._mixups = None if picks_rows else Mixups()
        self.count = 0
        self._differences: dict[str, Difference] = {}

    def add(self, sample: Sample, reference: Arrays, candidate: Arrays) -> None:
        self.record(self.measure(sample, reference, candidate))

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Measurement:
        """The candidate is the source's outputs or, from an artifact that decodes for itself, its results."""
        reference = first_row(reference, self._batch)
        if isinstance(candidate, Decoded):
            return Measurement(sample, {}, {}, {}, self.scorer.measure_decoded(sample, reference, candidate))
        if absent := [name for name in self._names if name not in candidate]:
            raise UserError(f"The artifact lacks the model's outputs {listing(absent)}; it has {listing(candidate)}.")
        candidate = first_row({name: candidate[name] for name in self._names}, self._batch)
        by_task = self.scorer.measure(sample, reference, candidate)
        expected, given = self.scorer.aligned(reference, candidate)
        differences = {name: _difference(name, value, given[name]) for name, value in expected.items()}
        return Measurement(sample, reference, candidate, differences, by_task)

    def record(self, measured: Measurement) -> None:
        self.count += 1
        (by_sample := self.scorer.by_sample).begin(measured.sample.entry)
        self.scorer.record(measured.by_task)
        self.watch.add(measured.reference, measured.candidate)
        if self._mixups:
            self._mixups.add(measured.reference, measured.candidate)
        for name, difference in measured.differences.items():
            self._differences.setdefault(name, Difference()).merge(difference)
            signal, product = (0, 0) if difference.broken else (difference.signal, difference.product)
            by_sample.add("sqnr_db", signal, difference.noise + difference.broken, part=name, kind="sqnr")
            by_sample.add("cosine", product, difference.signal, difference.candidate_energy, part=name, kind="cosine")

    def outputs(self) -> list[dict[str, Any]]:
        return [
            {
                "output": name,
                "sqnr_db": round(each.sqnr_db, 2),
                "cosine": round(each.cosine, 6),
                "max_abs_diff": float(f"{each.max_abs_diff:.4g}"),
            }
            for name, each in self._differences.items()
        ]

    def metrics(self) -> dict[str, float]:
        rows = self.outputs()
        worst = {"sqnr_db": min, "cosine": min, "max_abs_diff": max} if rows else {}
        return self.scorer.metrics() | {key: pick(row[key] for row in rows) for key, pick in worst.items()}

    def margin(self) -> float | None:
        """The half-width of a 95% interval on the headline metric's drop from float."""
        margin = self.scorer.margin()
        return None if margin is None else round(margin, 2)

    def unscored(self) -> str | None:
        """Why there is no `agreement`. Nothing is expected of a model that is fed noise."""
        return None if self.scorer.setup.samples.synthetic else self.scorer.unscored()

    def collapse(self) -> str | None:
        return self.watch.verdict() or self.scorer.collapse() or (self._mixups.found() if self._mixups else None)


def _difference(name: str, reference: np.ndarray, candidate: np.ndarray) -> Difference:
    reference, candidate = padded_alike(name, reference, candidate)
    return _close_difference(reference, candidate) or Difference().add(reference, candidate)


def _close_difference(reference: np.ndarray, candidate: np.ndarray) -> Difference | None:
    """Five times quicker, for want of float64 copies. Only for tensors so alike that their product follows soundly."""
    if not (reference.dtype == candidate.dtype == np.float32 and 0 < reference.size < 1 << 29):
        return None
    expected, given = reference.reshape(1, -1), candidate.reshape(1, -1)
    signal, noise = cv2.norm(expected, cv2.NORM_L2SQR), cv2.norm(expected, given, cv2.NORM_L2SQR)
    if not noise <= signal / 4 < math.inf:
        return None
    energy, largest = cv2.norm(given, cv2.NORM_L2SQR), cv2.norm(expected, given, cv2.NORM_INF)
    return Difference(signal, noise, (signal + energy - noise) / 2, energy, largest)
