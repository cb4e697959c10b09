"""`reach`: the fewest float layers with which a draft meets the stated figures.

Trials run on float kernels that imitate the integer ones, and on calibration samples alone.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.core.console import progress, say
from stages.lib.core.errors import UserError
from stages.lib.core.metrics import DIFFERENCES
from stages.lib.core.parallel import ordered_map
from stages.lib.graph import layers
from stages.lib.graph.runtime import Arrays
from stages.lib.graph.walk import name_of
from stages.lib.int8.auto.draft import Draft
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.portable import portable_session
from stages.lib.samples.samples import Sample
from stages.lib.scoring.comparison import Comparison

MOST_SAMPLES = 128
HELD_BYTES = 400_000_000
RANKING_SAMPLES = 4
# How many of the layers that the search kept get a second chance in integers.
MOST_RETRIES = 8

Metrics = dict[str, float]


@dataclass(frozen=True)
class Reached:
    kept: list[str]
    metrics: Metrics
    samples: int


def reach(draft: Draft, goals: Mapping[str, float], calibration: Calibration) -> Reached:
    """Keeps the most harmful layers first, finds by bisection how many it takes, then drops those it can spare."""
    trials = _Trials(draft, goals, calibration)
    say(f"reach: tuning for {describe(goals)} on {len(trials.cases)} calibration samples")
    kept: list[str] = []
    if not trials.passes(kept):
        ranked = trials.ranking()
        failing, passing = 0, 0
        while not trials.passes(ranked[:passing]):
            if passing >= len(ranked) - 1:
                raise trials.out_of_reach(len(ranked))
            failing, passing = passing, min(2 * passing or 1, len(ranked) - 1)
        while passing - failing > 1:
            middle = (failing + passing) // 2
            failing, passing = (failing, middle) if trials.passes(ranked[:middle]) else (middle, passing)
        kept = ranked[:passing]
        for name in sorted(kept[:-1], key=trials.work.__getitem__, reverse=True)[:MOST_RETRIES]:
            if trials.passes(fewer := [other for other in kept if other != name]):
                kept = fewer
    return Reached(kept, trials.results[frozenset(kept)], len(trials.cases))


def describe(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in metrics.items())


class _Trials:
    def __init__(self, draft: Draft, goals: Mapping[str, float], calibration: Calibration) -> None:
        self._draft, self._goals, self._calibration = draft, goals, calibration
        self.work = {name_of(node): layers.multiplications(node) for node in draft.rounded_layers}
        declared = (*DIFFERENCES, *(calibration.task.metrics if calibration.task else ()))
        self._lower_is_better = {metric.name for metric in declared if metric.lower_is_better}
        self.results: dict[frozenset[str], Metrics] = {}
        self.cases = self._load_cases()

    def _load_cases(self) -> list[tuple[Sample, Arrays]]:
        """From the end of the samples, since the weights were rounded to fit those at the start."""
        samples, exact = self._calibration.samples, portable_session(self._draft.model)

        def load(position: int) -> tuple[Sample, Arrays]:
            sample = samples.load(len(samples) - 1 - position)
            return sample, self._calibration.chain.run(exact, sample.feeds)

        sample, outputs = load(0)
        size = sum(array.nbytes for array in (*sample.feeds.values(), *outputs.values()))
        most = min(MOST_SAMPLES, (len(samples) + 1) // 2, max(HELD_BYTES // size, RANKING_SAMPLES))
        return list(ordered_map(load, range(self._calibration.affordable(self._draft.model, most))))

    def _score(self, model: ir.Model, cases: Sequence[tuple[Sample, Arrays]]) -> Metrics:
        calibration, session = self._calibration, portable_session(model)
        assert calibration.task is not None
        comparison = Comparison(calibration.task, calibration.samples, picks_rows=calibration.picks_rows)
        for measured in ordered_map(
            lambda case: comparison.measure(*case, calibration.chain.run(session, case[0].feeds)), cases
        ):
            comparison.record(measured)
        return comparison.metrics()

    def passes(self, kept: Collection[str]) -> bool:
        if frozenset(kept) not in self.results:
            metrics = self._score(self._draft.write(kept, simulation=True), self.cases)
            if missing := [name for name in self._goals if name not in metrics]:
                raise UserError(
                    f"reach: {missing[0]} cannot be measured, since the float model finds nothing in the calibration "
                    "samples. Check `preprocess` and `task`, or use `sqnr_db`."
                )
            self.results[frozenset(kept)] = found = {name: metrics[name] for name in self._goals}
            say(f"reach: {len(kept)} of {len(self.work)} layers in float: {describe(found)}")
        return self._shortfall(self.results[frozenset(kept)]) <= 0

    def _shortfall(self, metrics: Metrics) -> float:
        """Of the figure that is furthest from its goal, as a share of that goal."""
        return max(
            (goal - metrics[name]) * (-1 if name in self._lower_is_better else 1) / (abs(goal) or 1)
            for name, goal in self._goals.items()
        )

    def ranking(self) -> list[str]:
        """By the noise that a layer alone puts in the outputs, for the time that it would take in float."""
        overhead = sum(self.work.values()) / len(self.work)
        harm = {}
        for name in progress(self.work, len(self.work), "reach: ranking layers"):
            alone = self._draft.write(set(self.work) - {name}, simulation=True)
            sqnr_db = round(self._score(alone, self.cases[:RANKING_SAMPLES]).get("sqnr_db", 0.0))
            harm[name] = 10 ** (-sqnr_db / 10) / (self.work[name] + overhead)
        return sorted(harm, key=harm.__getitem__, reverse=True)

    def out_of_reach(self, total: int) -> UserError:
        kept, best = min(self.results.items(), key=lambda trial: (self._shortfall(trial[1]), len(trial[0])))
        return UserError(
            f"reach: {describe(self._goals)} cannot be reached with any layer left in integers. The best was "
            f"{describe(best)}, with {len(kept)} of {total} layers in float. Ask for less, or use `mode: fp16`."
        )
