"""Chooses the nodes that stay float: the quickest choice whose expected loss of score is within the budget.

The yardstick turns the budget into a limit on noise, and sensitivity estimates the noise of any choice. `Tradeoff`
gives the best choice at a fixed price of noise, so the search is over that one number (Lagrangian relaxation):

1. Raise the price until the noise is under the limit, and for as long as less noise is cheap by `WORTH`.
2. Make the repairs that keep nodes in integers wherever that choice takes them up, and measure again.
3. Simulate the choice. The estimate is of first order, so correct it by what the simulation shows, and choose again.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.declare.metrics import headline
from stages.lib.graph import layers
from stages.lib.graph.nodes import kind, name_of
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.check import Check, Outcome
from stages.lib.int8.draft import SLOWER, Draft, Floats
from stages.lib.int8.parameters import MOVING, Rounded
from stages.lib.int8.repairs import Repair, even_out, named, offers, widen
from stages.lib.int8.sensitivity import Ledger, coarse, decibels, estimate_sensitivity, ranking, worth_measuring
from stages.lib.int8.tradeoff import Choice, Tradeoff, causes_around, regions

# The share of float's time that it is worth to go from the whole budget to no noise. Error counts, and not its power.
WORTH = 0.05
# So many simulations look for a quicker choice, and twice as many for one that is within the budget at all.
MOST_CHECKS = 3
# The price is searched in octaves, and the last octave is halved this often.
HIGHEST_PRICE, HALVINGS = 2.0**24, 3
# The stored weights of float layers may add this share to the noise.
STORAGE_SHARE = 1 / 4
# Weights in fp16 have at most about this share of the noise that they have in 8 bits.
HALF_NOISE = 1 / 128


def price_at(noise: float, limit: float) -> float:
    """What a unit of noise is worth in time, as a power of two."""
    return 2.0 ** round(math.log2(WORTH / 2 / math.sqrt(max(noise / limit, 1e-6)) / limit))


class Search:
    def __init__(self, draft: Draft, calibration: Calibration) -> None:
        """Ranks the draft's tensors, and makes the repairs that keep nodes in integers."""
        self._draft, self._calibration = draft, calibration
        indices = calibration.held_back(draft.model)
        self._ranked_on = indices[: max(3, len(indices) * 3 // 8)]
        self.check = Check(draft.model, calibration, indices)
        self.limit = coarse(draft.recipe.loss_budget / self.check.yardstick.loss_per_noise)
        self.tradeoff = self._measure()
        self._first_noise = self.tradeoff.everything.noise
        rival = self._choose(self.limit)
        repairs = widen(draft, self.tradeoff, rival)
        if found := offers(draft, self.tradeoff, rival, calibration):
            self.tradeoff = Tradeoff(draft, self.tradeoff.ledger, found)
            repairs += even_out(draft, self.tradeoff, self._choose(self.limit))
        self._repaired = [repair.row(self._first_noise) for repair in repairs]
        if repairs:
            draft.refresh()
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
            model, self.check.yardstick, params_of, errors, self._calibration, self._ranked_on
        )
        ledger = Ledger(model.graph, sensitivity, plan.params_of, self._draft.backend.rounds_results)
        return Tradeoff(self._draft, ledger)

    def settle(self) -> tuple[Choice, Outcome]:
        """The quickest choice that was simulated within the limit, or else the one that came nearest."""
        tried: list[tuple[Choice, Outcome]] = []
        choice, most = self._choose(self.limit), 2 * MOST_CHECKS
        while len(tried) < most and all(choice.kept != other.kept for other, _ in tried):
            tried.append((choice, outcome := self.run(choice)))
            share = coarse(outcome.noise) / self.limit
            most = MOST_CHECKS if share <= 1 else most
            # A choice that is a little too strict is not worth another simulation.
            if share > 1 or (share < 0.7 and choice.price > price_at(choice.noise, self.limit)):
                choice = self._choose(coarse(choice.noise) / max(share, 1 / 4) * 0.9)
        return min(tried, key=lambda each: (max(coarse(each[1].noise), self.limit), each[0].time))

    def run(self, choice: Choice) -> Outcome:
        return self.check.run(self._draft.simulation(self.floats(choice)))

    def _choose(self, limit: float) -> Choice:
        """`limit` is for the estimated noise."""
        at, choice = self.tradeoff.at, self.tradeoff.quickest
        while choice.noise and (price := price_at(choice.noise, self.limit)) > choice.price:
            choice = at(price)
        failing = choice
        while choice.noise > limit and choice.price < HIGHEST_PRICE:
            failing, choice = choice, at(2 * choice.price)
        for _ in range(HALVINGS if choice.noise <= limit < failing.noise else 0):
            middle = at(math.sqrt(failing.price * choice.price))
            failing, choice = (middle, choice) if middle.noise > limit else (failing, middle)
        steps = self.tradeoff.between(failing, choice) if choice.noise <= limit < failing.noise else []
        return min([choice, *(each for each in steps if each.noise <= limit)], key=lambda each: each.time)

    def floats(self, choice: Choice) -> Floats:
        """Float layers store their weights in 8 bits as far as that adds little noise, the cheapest bytes first."""
        noise_of, spare = self.tradeoff.ledger.of_weights, min(self.limit, choice.noise) * STORAGE_SHARE
        weighted = [node for node in choice.kept if layers.has_weights(node)]
        narrow = sorted(
            filter(self._draft.backend.stores_8_bits, weighted), key=lambda n: noise_of(n) / layers.weights(n).size
        )
        totals = itertools.accumulate(map(noise_of, narrow))
        compact = (node for node, total in zip(narrow, totals, strict=True) if total <= spare)
        exact = (node for node in weighted if noise_of(node) * HALF_NOISE > spare)
        return Floats(*(frozenset(map(name_of, each)) for each in (choice.kept, compact, exact)))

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
        task, quickest = self._calibration.task, self.tradeoff.quickest
        metric = task and headline((each for each in task.metrics if not each.needs_labels), outcome.metrics)
        check = {
            "samples": len(self.check.indices),
            "unrepaired_sqnr_db": round(decibels(self._first_noise), 1),
            "expected_sqnr_db": round(decibels(choice.noise), 1),
            "sqnr_db": round(decibels(outcome.plain_noise)),
            "metrics": {metric.name: round(outcome.metrics[metric.name])} if metric else {},
        }
        loss = coarse(outcome.noise) / self.limit * self._draft.recipe.loss_budget
        budget = {
            "loss_budget": self._draft.recipe.loss_budget,
            "expected_loss": _percent(loss),
            "quickest_loss": _percent(loss * quickest.noise / choice.noise if choice.noise else loss),
            "extra_time": round(max(100 * (choice.time / quickest.time - 1), 0)),
        }
        repairs = sorted(self._repaired + kept, key=lambda row: -row["share"])
        return {"check": check, "budget": budget, "repairs": repairs, "tensors": ranking(choice.causes)}


def _percent(loss: float) -> float:
    return float(f"{min(loss, 100):.2g}")


def _weight_errors(node: ir.Node, rounded: Rounded) -> Sequence[np.ndarray]:
    errors = rounded.levels * layers.by_row(rounded.scales, rounded.levels) - layers.weights(node)
    errors = errors.T if layers.output_axis(node) else errors
    return [errors] if kind(node) == "MatMul" else [errors, (rounded.bias - layers.bias(node)).astype(np.float32)]
