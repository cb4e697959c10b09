"""`reach`: the fewest float layers with which a draft meets the stated figures.

Regions are ordered by the price of noise at which each goes to float. A galloping search and a bisection find how many
of them it takes, and the costliest of those are then tried in integers again. Trials are simulations, and run on
calibration samples alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.declare.metrics import DIFFERENCES
from stages.lib.graph import layers
from stages.lib.graph.runtime import Arrays
from stages.lib.int8.calibration import Calibration, portable_session
from stages.lib.int8.draft import Draft
from stages.lib.int8.mixed_precision import HIGHEST_PRICE, Search, price_at
from stages.lib.int8.tradeoff import Choice, Tradeoff, causes_around, regions
from stages.lib.samples.samples import Sample
from stages.lib.scoring.comparison import Comparison
from stages.lib.step.console import say
from stages.lib.step.parallel import ordered_map

MOST_SAMPLES = 128
HELD_BYTES = 400_000_000
FEWEST_SAMPLES = 4
# How many of the regions that the search kept get a second chance in integers.
MOST_RETRIES = 3

Metrics = dict[str, float]


@dataclass(frozen=True)
class Reached:
    choice: Choice
    metrics: Metrics
    samples: int


def reach(draft: Draft, search: Search, goals: Mapping[str, float], calibration: Calibration) -> Reached:
    """Keeps the most sensitive regions first, finds by bisection how many it takes, then drops those it can spare."""
    trials, tradeoff = _Trials(draft, search, goals, calibration), search.tradeoff
    say(f"reach: tuning for {figures(goals)} on {len(trials.cases)} calibration samples")

    def keeping(some: Sequence[list[ir.Node]]) -> Choice:
        return tradeoff.keeping([*tradeoff.quickest.kept, *(node for region in some for node in region)])

    kept: list[list[ir.Node]] = []
    if not trials.passes(keeping(kept)):
        ranked = _ranked_regions(tradeoff, price_at(tradeoff.quickest.noise, search.limit) / 16)
        failing, passing = 0, 0
        while not trials.passes(keeping(ranked[:passing])):
            if passing >= len(ranked) - 1:
                raise trials.out_of_reach()
            failing, passing = passing, min(2 * passing or 1, len(ranked) - 1)
        while passing - failing > 1:
            middle = (failing + passing) // 2
            failing, passing = (failing, middle) if trials.passes(keeping(ranked[:middle])) else (middle, passing)
        kept = ranked[:passing]
        for region in sorted(kept[:-1], key=lambda nodes: -sum(map(tradeoff.costs.gain, nodes)))[:MOST_RETRIES]:
            if trials.passes(keeping(fewer := [other for other in kept if other is not region])):
                kept = fewer
    choice = keeping(kept)
    return Reached(choice, trials.results[frozenset(choice.kept)], len(trials.cases))


def _ranked_regions(tradeoff: Tradeoff, price: float) -> list[list[ir.Node]]:
    """In the order in which they go to float as the price of noise rises. The last is the last integer layer."""
    choice, ranked = tradeoff.quickest, []
    while price < HIGHEST_PRICE:
        stricter = tradeoff.keeping([*choice.kept, *tradeoff.at(price).kept])
        if not stricter.has_integer_layer:
            break
        new = regions([node for node in stricter.kept if node in choice.integer])
        ranked += sorted(new, key=lambda region: -sum(causes_around(region, choice, stricter).values()))
        choice, price = stricter, 2 * price
    nothing = tradeoff.keeping(tradeoff.everything.integer)
    rest = [[node] for node in nothing.kept if node in choice.integer and layers.has_weights(node)]
    return ranked + sorted(rest, key=lambda region: -sum(causes_around(region, choice, nothing).values()))


def figures(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in metrics.items())


class _Trials:
    def __init__(self, draft: Draft, search: Search, goals: Mapping[str, float], calibration: Calibration) -> None:
        self._draft, self._search, self._goals, self._calibration = draft, search, goals, calibration
        self._layers = set(filter(layers.has_weights, draft.integer_nodes()))
        declared = (*DIFFERENCES, *(calibration.task.metrics if calibration.task else ()))
        self._lower_is_better = {metric.name for metric in declared if metric.lower_is_better}
        self.results: dict[frozenset[ir.Node], Metrics] = {}
        self.cases = self._load_cases()

    def _load_cases(self) -> list[tuple[Sample, Arrays]]:
        """From the end of the samples, since the weights were rounded to fit those at the start."""
        samples, exact = self._calibration.samples, portable_session(self._draft.model)

        def load(position: int) -> tuple[Sample, Arrays]:
            sample = samples.load(len(samples) - 1 - position)
            return sample, self._calibration.chain.run(exact, sample.feeds)

        sample, outputs = load(0)
        size = sum(array.nbytes for array in (*sample.feeds.values(), *outputs.values()))
        most = min(MOST_SAMPLES, (len(samples) + 1) // 2, max(HELD_BYTES // size, FEWEST_SAMPLES))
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

    def passes(self, choice: Choice) -> bool:
        if (kept := frozenset(choice.kept)) not in self.results:
            metrics = self._score(self._draft.simulation(self._search.floats(choice)), self.cases)
            if missing := [name for name in self._goals if name not in metrics]:
                raise UserError(
                    f"reach: {missing[0]} cannot be measured, since the float model finds nothing in the calibration "
                    "samples. Check `preprocess` and `task`, or use `sqnr_db`."
                )
            self.results[kept] = found = {name: metrics[name] for name in self._goals}
            say(f"reach: {len(kept & self._layers)} of {len(self._layers)} layers in float: {figures(found)}")
        return self._shortfall(self.results[kept]) <= 0

    def _shortfall(self, metrics: Metrics) -> float:
        """Of the figure that is furthest from its goal, as a share of that goal."""
        return max(
            (goal - metrics[name]) * (-1 if name in self._lower_is_better else 1) / (abs(goal) or 1)
            for name, goal in self._goals.items()
        )

    def out_of_reach(self) -> UserError:
        kept, best = min(self.results.items(), key=lambda trial: (self._shortfall(trial[1]), len(trial[0])))
        return UserError(
            f"reach: {figures(self._goals)} cannot be reached with any layer left in integers. The best was "
            f"{figures(best)}, with {len(kept & self._layers)} of {len(self._layers)} layers in float. "
            "Ask for less, or use `mode: fp16`."
        )
