"""Repairs that keep every node in integers: channels evened out across a gate, and ranges that clip too much."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import source
from stages.lib.graph.walk import name_of
from stages.lib.int8.auto.channels import measure_channels
from stages.lib.int8.auto.draft import Draft
from stages.lib.int8.auto.grids import Grid
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.harm.ledger import Cause, Ledger, coarse, describe
from stages.lib.int8.repair.tradeoff import Choice, Tradeoff
from stages.lib.int8.rewrites import equalize

# Measuring again takes a while, so a repair must take at least this share of the noise away.
LEAST_SHARE = 1 / 12


@dataclass(frozen=True)
class Repair:
    action: str
    causes: Mapping[Cause, float]
    nodes: list[str]

    def row(self, total: float) -> dict[str, Any]:
        """For `repairs` in layers.json."""
        worst = max(self.causes, key=self.causes.__getitem__)
        share = round(sum(self.causes.values()) / total, 3)
        return describe(worst) | {"share": share, "action": self.action, "nodes": self.nodes}


def rescale(draft: Draft, tradeoff: Tradeoff, rival: Choice, price: float, calibration: Calibration) -> list[Repair]:
    """Makes the repairs that do better than `rival`, which only keeps nodes in float, at this price of noise.

    If there are any, the draft has changed, and must be measured again.
    """
    repairs = _widen(draft, tradeoff, LEAST_SHARE * rival.noise) + _even_out(draft, tradeoff, rival, price, calibration)
    if repairs:
        draft.refresh()
    return repairs


def _among(values: list[ir.Value], choice: Choice) -> dict[Cause, float]:
    return {value: choice.causes[value] for value in values if value in choice.causes}


def _widen(draft: Draft, tradeoff: Tradeoff, least: float) -> list[Repair]:
    """Ranges are chosen for the least error in the tensor itself, but its rare large values may matter far more."""
    sharing: dict[int, list[ir.Value]] = {}
    grids, ledger, repairs = draft.plan().grids, tradeoff.ledger, []
    for value, grid in grids.items():
        sharing.setdefault(id(grid), []).append(value)
    for values in sharing.values() if draft.recipe.method == "auto" else ():
        own = _among(values, tradeoff.quickest)
        if (before := sum(own.values())) <= least:
            continue
        measured = list(dict.fromkeys(ledger.measured_at[value] for value in values if value in own))
        lows, highs = zip(*map(draft.whole_range, measured), strict=True)
        whole = (Grid.symmetric if draft.recipe.symmetric else Grid.over)(min(lows), max(highs))
        rounding = sum(ledger.harm.rounding[value].sum() for value in measured)
        after = coarse(rounding * (whole.scale / grids[values[0]].scale) ** 2)
        if after < before / 2 and before - after > least:
            draft.unclipped.update(measured)
            repairs.append(Repair("widened", own, []))
    return repairs


def _even_out(draft: Draft, tradeoff: Tradeoff, rival: Choice, price: float, calibration: Calibration) -> list[Repair]:
    editor, everything = Editor(draft.model, draft.reasons), tradeoff.quickest

    def most_worth_paying(span: equalize.Span) -> float:
        """In time, for an end to the span's noise. No more than keeping it in float costs."""
        noise = sum(_among(span.tensors, everything).values())
        if noise <= LEAST_SHARE * rival.noise or noise * price <= tradeoff.costs.of_unscaling(span.gates):
            return 0.0
        in_float = tradeoff.keeping([*everything.kept, *span.writers, *span.readers])
        possible = in_float.has_integer_layer and not draft.runtime.integer_only
        also_spared = everything.noise - in_float.noise - noise
        return min(noise * price, in_float.time - everything.time - also_spared * price if possible else math.inf)

    budgets = (
        (span, most_worth_paying(span) - tradeoff.costs.of_unscaling(span.gates))
        for span in equalize.gated_spans(editor)
    )
    hopeful = [(span, budget) for span, budget in budgets if budget > 0]
    watched = (source(node) for span, _ in hopeful for node in (*span.readers, *span.gates))
    channels, repairs = measure_channels(draft.model, watched, calibration), []
    for span, budget in hopeful:
        if (found := equalize.gated_factors(span, channels)) is None:
            continue
        own = _among(span.tensors, everything)
        left = coarse(sum(own[v] * _share_left(tradeoff.ledger, v, *found) for v in span.tensors if v in own))
        if left < min(sum(own.values()) / 2, rival.noise) and left * price < budget:
            repairs.append(Repair("rescaled", own, [*map(name_of, (*span.writers, *span.readers))]))
            draft.floors |= equalize.scale_across_gates(editor, span, found[0], channels)
    return repairs


def _share_left(ledger: Ledger, value: ir.Value, factors: np.ndarray, coarsening: float) -> float:
    by_channel = ledger.harm.rounding[ledger.measured_at[value]]
    return float(np.sum(by_channel * (coarsening / factors) ** 2) / (by_channel.sum() or 1))
