"""Chooses the nodes that stay float: the least `time + WORTH * error`, by Lagrangian relaxation.

The error is the square root of the noise, which sensitivity estimates for any choice. `Tradeoff` gives the best choice
at a fixed price of noise, so the search is over that one number:

1. Start from the quickest choice. Set the price to the slope of the error at the present noise, choose again, and
   repeat until the price stops rising.
2. While the noise is above `TOLERATED_NOISE`, double the price, for as long as the model stays quicker than float.
3. Keep in float any few layers that cause most of what is left, and spend the back end's spare time on less noise.
4. Check the choice by simulation. If that shows far more noise than was estimated, or a poor agreement, choose again
   with a lower limit.

Before the first step, the repairs that only rescale are made wherever they beat this search's own result.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.declare.metrics import Metric, headline
from stages.lib.graph import layers
from stages.lib.graph.nodes import kind, name_of, source
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.check import Check, Outcome
from stages.lib.int8.draft import SLOWER, Draft
from stages.lib.int8.parameters import MOVING
from stages.lib.int8.repairs import Repair, named, rescale
from stages.lib.int8.sensitivity import Ledger, coarse, decibels, estimate_sensitivity, ranking, worth_measuring
from stages.lib.int8.tradeoff import Choice, Tradeoff, causes_around, regions
from stages.lib.int8.weights import Rounded

# The time is a share of float's, and the error a share of the endpoints' spread.
WORTH = 1.0
# Above this noise, which is about 8 dB, it pays more, for as long as the model stays under this share of float's time.
TOLERATED_NOISE, SLOWEST = 1 / 6, 0.9
# Noise above this, 3 dB, is worth any time.
RUINOUS_NOISE = 0.5
# A check that finds this many times the noise that the tensors add up to shows that the sum cannot be trusted.
SURPRISE = 4
MOST_CHECKS = 3
# Layers stand out if there are few, each adds this many times the others' noise, and the noise is above 30 dB.
FEW_LAYERS, STANDOUT, FAINT_NOISE = 3, 6, 0.001
# Weights in fp16 add at most about this share of the noise that rounding the layer's input does.
HALF_NOISE = 0.01
HIGHEST_PRICE = 2.0**24


def price_at(noise: float) -> float:
    """What a unit of noise is worth in time, as a power of two."""
    return 2.0 ** round(math.log2(WORTH / 2 / math.sqrt(max(noise, 1e-8))))


class Search:
    def __init__(self, draft: Draft, calibration: Calibration) -> None:
        """Ranks the draft's tensors and rescales where that helps."""
        self._draft, self._calibration = draft, calibration
        indices = calibration.held_back(draft.model)
        self._ranked_on = indices[: max(3, len(indices) * 3 // 8)]
        self.check = Check(draft.model, calibration, indices, len(self._ranked_on))
        self.tradeoff = self._measure()
        self._first_noise = self.tradeoff.everything.noise
        rival = self._choose(TOLERATED_NOISE, RUINOUS_NOISE)
        price = price_at(rival.noise)
        repairs = rescale(draft, self.tradeoff, rival, price, calibration)
        self._rescaled = [repair.row(self._first_noise) for repair in repairs]
        if repairs:
            self.tradeoff = self._measure()

    def _measure(self) -> Tradeoff:
        model, plan = self._draft.model, self._draft.plan()
        errors = {node: partial(_weight_errors, node, plan.weights[node]) for node in plan.weights}
        params_of = worth_measuring(plan.params_of)
        if not self._draft.backend.rounds_results:
            rounding = {*layers.LAYER_KINDS, *MOVING, "Concat"}
            params_of = {
                value: params for value, params in params_of.items() if rounding & set(map(kind, value.consumers()))
            }
        sensitivity = estimate_sensitivity(
            model, self.check.spreads, params_of, errors, self._calibration, self._ranked_on
        )
        return Tradeoff(self._draft, Ledger(model.graph, sensitivity, plan.params_of))

    def settle(self) -> tuple[Choice, Outcome]:
        """The nodes to keep in float, and how the result compares with the float model."""
        choice = self._with_margin(self._choose(TOLERATED_NOISE, RUINOUS_NOISE))
        outcome = self.run(choice)
        for _ in range(MOST_CHECKS - 1):
            # Quantized runs differ with the last bit of a kernel, so only a gross finding may change the choice.
            excess = outcome.noise / max(choice.noise, 1e-12)
            if excess > SURPRISE and outcome.noise > TOLERATED_NOISE / SURPRISE:
                factor = SURPRISE ** math.floor(math.log(excess, SURPRISE))
                stricter = self._choose(min(TOLERATED_NOISE / factor, choice.noise / 2), RUINOUS_NOISE / factor)
            elif self._is_poor(outcome):
                stricter = self._choose(choice.noise / SURPRISE, RUINOUS_NOISE)
            else:
                break
            if stricter.noise >= choice.noise:
                break
            second = self.run(stricter)
            if second.noise > outcome.noise / math.sqrt(2):
                break
            choice, outcome = stricter, second
        return choice, outcome

    def run(self, choice: Choice) -> Outcome:
        return self.check.run(self._draft.simulation(choice.names))

    def _choose(self, tolerated: float, ruinous: float) -> Choice:
        if self._draft.backend.all_integer:
            return self.tradeoff.everything
        choice, price = self.tradeoff.quickest, 0.0
        while choice.noise and price < HIGHEST_PRICE:
            worth_it = price_at(choice.noise) > price
            if not worth_it and coarse(choice.noise) <= tolerated:
                break
            price = price_at(choice.noise) if worth_it else 2 * price
            other = self.tradeoff.at(price)
            too_slow = other.time > max(SLOWEST, choice.time) and coarse(choice.noise) <= ruinous
            if not other.has_integer_layer or (too_slow and not (worth_it and other.noise < choice.noise / 2)):
                break
            choice = other
        return self._without_standouts(choice, price)

    def _without_standouts(self, choice: Choice, price: float) -> Choice:
        """A few layers that cause most of the noise are a fault, even where they are a large share of the time."""
        for step in range(1, 7):
            if coarse(choice.noise) <= FAINT_NOISE:
                break
            other = self.tradeoff.at(price * 2**step)
            before, after = (sum(map(layers.has_weights, each.integer)) for each in (choice, other))
            slow = self.tradeoff.costs.knows_kernels and other.time > max(SLOWEST, choice.time)
            if not after or before - after > FEW_LAYERS or slow:
                break
            spared = choice.noise - other.noise
            if spared > 2 * other.noise and spared * after > STANDOUT * other.noise * (before - after):
                return other
        return choice

    def _with_margin(self, choice: Choice) -> Choice:
        """Noise predicts a score only roughly, so the back end's spare time goes to less of it."""
        backend = self._draft.backend
        if backend.all_integer or not backend.spare_time or coarse(choice.noise) <= FAINT_NOISE:
            return choice
        longest = choice.time + backend.spare_time * (1 - choice.time)
        for factor in (4, 2):
            other = self.tradeoff.at(price_at(choice.noise) * factor)
            if other.has_integer_layer and other.time <= longest and other.noise < choice.noise:
                return other
        return choice

    def _judged_by(self, outcome: Outcome) -> Metric | None:
        task = self._calibration.task
        return headline((each for each in task.metrics if not each.needs_labels), outcome.metrics) if task else None

    def _is_poor(self, outcome: Outcome) -> bool:
        metric = self._judged_by(outcome)
        return bool(metric and metric.poor_below is not None and outcome.metrics[metric.name] < metric.poor_below)

    def too_fine_for_half(self, choice: Choice) -> list[str]:
        """The float layers in which fp16 weights would add a tenth or more to the noise."""
        ledger = self.tradeoff.ledger
        return [
            name_of(node)
            for node in filter(layers.has_weights, choice.kept)
            if ledger.of_tensor(source(node)) * HALF_NOISE > choice.noise / 10
        ]

    def reasons(self, choice: Choice) -> dict[str, str]:
        """Why each node that could run in integers does not."""
        found = dict.fromkeys(choice.names, SLOWER)
        for region, repair in self._kept_for_accuracy(choice):
            row = repair.row(self.tradeoff.everything.noise)
            found |= dict.fromkeys(map(name_of, region), f"rounding {named(row)} harms the outputs")
        return found

    def _kept_for_accuracy(self, choice: Choice) -> list[tuple[list[ir.Node], Repair]]:
        quickest = self.tradeoff.quickest
        return [
            (region, Repair("kept float", causes, [name_of(node) for node in region if layers.has_weights(node)]))
            for region in regions([node for node in choice.kept if node in quickest.integer])
            if (causes := causes_around(region, quickest, choice))
        ]

    def findings(self, choice: Choice, outcome: Outcome) -> dict[str, Any]:
        """For layers.json."""
        kept = [repair.row(self.tradeoff.everything.noise) for _, repair in self._kept_for_accuracy(choice)]
        metric = self._judged_by(outcome)
        check = {
            "samples": len(self.check.indices),
            "unrepaired_sqnr_db": round(decibels(self._first_noise), 1),
            "expected_sqnr_db": round(decibels(choice.noise), 1),
            "sqnr_db": round(decibels(outcome.noise)),
            "metrics": {metric.name: round(outcome.metrics[metric.name])} if metric else {},
        }
        repairs = sorted(self._rescaled + kept, key=lambda row: -row["share"])
        return {"check": check, "repairs": repairs, "tensors": ranking(choice.causes)}


def _weight_errors(node: ir.Node, rounded: Rounded) -> Sequence[np.ndarray]:
    errors = rounded.levels * layers.by_row(rounded.scales, rounded.levels) - layers.weights(node)
    errors = errors.T if layers.output_axis(node) else errors
    return [errors] if kind(node) == "MatMul" else [errors, (rounded.bias - layers.bias(node)).astype(np.float32)]
