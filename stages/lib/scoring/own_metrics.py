"""The user's `task.metric`: figures for each image, which are averaged over the holdout."""

import copy
import math
import numbers
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.metrics import TIMINGS
from stages.lib.declare.plugins import task_module
from stages.lib.samples.functions import load_function
from stages.lib.samples.samples import Sample
from stages.lib.scoring.by_sample import OWN, BySample
from stages.lib.scoring.decoding import Arrays, first_row
from stages.lib.scoring.margins import Mean
from stages.lib.scoring.scorer import Setup
from stages.lib.step.console import warn

Figures = dict[str, float]
# The keys of a metrics file that say what was scored, and how it went.
RESERVED = ("samples", "labelled", "margin", "collapsed", "unscored", "doubts", "calibrated_on", "cpu")
RESERVED_ENDS = ("_id", "_warning")


class OwnMetrics:
    """`measure` is safe in any thread. With no `task.metric`, there are no figures."""

    def __init__(self, setup: Setup, by_sample: BySample) -> None:
        self._by_sample = by_sample
        self._setup, self._spec = setup, setup.task.metric or ""
        self._function = load_function(self._spec, setup.samples.plan["functions"]) if self._spec else None
        self._means: dict[str, Mean] = defaultdict(Mean)

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Figures:
        """The float model is also measured against itself, for the `float_` twins."""
        if self._function is None:
            return {}
        twins = self._figures(sample, reference, reference)
        return self._figures(sample, reference, candidate) | {f"float_{name}": value for name, value in twins.items()}

    def _figures(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Figures:
        assert self._function is not None

        def copied(outputs: Arrays) -> Arrays:
            rows = first_row(outputs, self._setup.samples.interface["batch"])
            return type(outputs)({name: np.array(value) for name, value in rows.items()})

        def decode(outputs: Arrays) -> dict[str, Any]:
            return task_module(self._setup.task.type, "results").results(outputs, sample.geometry, self._setup)

        result = self._function(copied(candidate), copied(reference), {**copy.deepcopy(sample.entry), "decode": decode})
        figures = result if isinstance(result, Mapping) else {self._spec.rpartition(":")[2]: result}
        for name, value in figures.items():
            if not (isinstance(name, str) and name.isidentifier() and not name.startswith("float_")):
                raise UserError(f"{self._spec} returned a figure named {name!r}. Use a plain name, such as `miscount`.")
            if not (value is None or isinstance(value, numbers.Real | np.bool_)):
                raise UserError(
                    f"{self._spec} must return a number or a dict of numbers, not a {type(value).__name__}."
                )
        return {name: float(value) for name, value in figures.items() if value is not None}

    def record(self, figures: Figures) -> None:
        for name, value in figures.items():
            self._means[name].add(value)
            if math.isfinite(value):
                self._by_sample.add(OWN + name, value, 1)

    def metrics(self, taken: Collection[str]) -> Figures:
        """A figure that was NaN or infinite on any image is left out, so that a gate on it fails."""
        reserved = {*taken, *RESERVED, "scored_objects", "unscored_objects", *(timing.name for timing in TIMINGS)}
        for name, mean in self._means.items():
            if name in reserved or name.endswith(RESERVED_ENDS):
                raise UserError(
                    f"{self._spec} returned a figure named {name!r}, which edgekiln uses itself. Rename it."
                )
            if not math.isfinite(mean.value) and not name.startswith("float_"):
                warn(
                    f"{self._spec} gave NaN or infinity for {name!r}, so it is left out. Return None to skip an image."
                )
        return {name: float(f"{mean.value:.6g}") for name, mean in self._means.items() if math.isfinite(mean.value)}
