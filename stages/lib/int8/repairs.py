"""Repairs that keep every node in integers, and how any repair is described.

A range is widened where its clipping is found to do more damage than coarser rounding would. Channels are equalized
across a SiLU or a hard-swish, at the price of a depthwise Conv, where that costs less than keeping the layers in float.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Editor
from stages.lib.graph.nodes import name_of, source
from stages.lib.int8.calibration import Calibration, measure_channels
from stages.lib.int8.draft import Draft
from stages.lib.int8.equalization import Span, gated_factors, gated_spans, scale_across_gates
from stages.lib.int8.parameters import QuantParams
from stages.lib.int8.sensitivity import Cause, Ledger, coarse, describe
from stages.lib.int8.tradeoff import Choice, Tradeoff

# Measuring again takes a while, so a repair must take at least this share of the noise away.
LEAST_SHARE = 1 / 12
MOST_LINES = 5
_DONE = {"rescaled": "evened out the channels", "widened": "widened the range", "kept float": "kept it in float"}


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
    params_of, ledger, repairs = draft.plan().params_of, tradeoff.ledger, []
    for value, params in params_of.items():
        sharing.setdefault(id(params), []).append(value)
    for values in sharing.values() if draft.recipe.method == "auto" else ():
        own = _among(values, tradeoff.quickest)
        if (before := sum(own.values())) <= least:
            continue
        measured = list(dict.fromkeys(ledger.measured_at[value] for value in values if value in own))
        lows, highs = zip(*map(draft.whole_range, measured), strict=True)
        whole = (QuantParams.symmetric if draft.recipe.symmetric else QuantParams.over)(min(lows), max(highs))
        rounding = sum(ledger.sensitivity.rounding[value].sum() for value in measured)
        after = coarse(rounding * (whole.scale / params_of[values[0]].scale) ** 2)
        if after < before / 2 and before - after > least:
            draft.unclipped.update(measured)
            repairs.append(Repair("widened", own, []))
    return repairs


def _even_out(draft: Draft, tradeoff: Tradeoff, rival: Choice, price: float, calibration: Calibration) -> list[Repair]:
    editor, everything = Editor(draft.model, draft.reasons), tradeoff.quickest

    def most_worth_paying(span: Span) -> float:
        """In time, for an end to the span's noise. No more than keeping it in float costs."""
        noise = sum(_among(span.tensors, everything).values())
        if noise <= LEAST_SHARE * rival.noise or noise * price <= tradeoff.costs.of_unscaling(span.gates):
            return 0.0
        in_float = tradeoff.keeping([*everything.kept, *span.writers, *span.readers])
        possible = in_float.has_integer_layer and not draft.backend.all_integer
        also_spared = everything.noise - in_float.noise - noise
        return min(noise * price, in_float.time - everything.time - also_spared * price if possible else math.inf)

    budgets = (
        (span, most_worth_paying(span) - tradeoff.costs.of_unscaling(span.gates)) for span in gated_spans(editor)
    )
    hopeful = [(span, budget) for span, budget in budgets if budget > 0]
    watched = (source(node) for span, _ in hopeful for node in (*span.readers, *span.gates))
    channels, repairs = measure_channels(draft.model, watched, calibration), []
    for span, budget in hopeful:
        if (found := gated_factors(span, channels)) is None:
            continue
        own = _among(span.tensors, everything)
        left = coarse(sum(own[v] * _share_left(tradeoff.ledger, v, *found) for v in span.tensors if v in own))
        if left < min(sum(own.values()) / 2, rival.noise) and left * price < budget:
            repairs.append(Repair("rescaled", own, [*map(name_of, (*span.writers, *span.readers))]))
            draft.floors |= scale_across_gates(editor, span, found[0], channels)
    return repairs


def _share_left(ledger: Ledger, value: ir.Value, factors: np.ndarray, coarsening: float) -> float:
    by_channel = ledger.sensitivity.rounding[ledger.measured_at[value]]
    return float(np.sum(by_channel * (coarsening / factors) ** 2) / (by_channel.sum() or 1))


def named(row: dict[str, Any]) -> str:
    return f"the weights of {row['node']!r}" if row["kind"] == "weights" else repr(row["tensor"])


def summary(findings: dict[str, Any]) -> list[str]:
    """The lines that the build prints. Its figures of accuracy come from the saved file, and not from here."""
    repairs = findings["repairs"]
    rest = [f"repair: layers.json lists {len(repairs) - MOST_LINES} more"] if len(repairs) > MOST_LINES else []
    return [*map(_repair_line, repairs[:MOST_LINES]), *rest] or ["repair: nothing to repair"]


def _repair_line(row: dict[str, Any]) -> str:
    share = f"{row['share']:.0%}" if row["share"] >= 0.01 else "under 1%"
    done = _DONE[row["action"]]
    if row["action"] == "kept float" and row["nodes"]:
        done = f"kept {len(row['nodes'])} layer(s) in float"
    return f"repair: rounding at and around {named(row)} caused {share} of the estimated noise; {done}"
