"""Repairs that keep every node in integers, and how any repair is described.

A range is widened where its clipping is found to do more damage than coarser rounding would. Channels are equalized
by their measured noise, also across a SiLU or a hard-swish. That takes time, so the search weighs each such offer.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Editor
from stages.lib.graph.nodes import name_of, producer
from stages.lib.int8.calibration import Calibration, Channels, measure_channels
from stages.lib.int8.draft import Draft
from stages.lib.int8.equalization import scale
from stages.lib.int8.factors import Noise, best_factors, noise_after, watched
from stages.lib.int8.parameters import QuantParams
from stages.lib.int8.sensitivity import Cause, Ledger, coarse, describe
from stages.lib.int8.spans import Span, find_spans
from stages.lib.int8.tradeoff import Choice, Offer, Tradeoff

# Measuring again takes a while, so a repair must take at least this share of the noise away.
LEAST_SHARE = 1 / 12
# For the same reason, a rescaling that costs no time is charged this share of float's.
LEAST_TIME = 1 / 1000
MOST_LINES, NOTICEABLE_PERCENT = 5, 3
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


def _among(values: Iterable[ir.Value], choice: Choice) -> dict[Cause, float]:
    return {value: choice.causes[value] for value in values if value in choice.causes}


def widen(draft: Draft, tradeoff: Tradeoff, rival: Choice) -> list[Repair]:
    """Ranges are chosen for the least error in the tensor itself, but its rare large values may matter far more."""
    sharing: dict[int, list[ir.Value]] = {}
    least = LEAST_SHARE * rival.noise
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


@dataclass(frozen=True, eq=False)
class Rescaling(Offer):
    span: Span
    factors: np.ndarray
    channels: dict[ir.Value, Channels]


def offers(draft: Draft, tradeoff: Tradeoff, rival: Choice, calibration: Calibration) -> list[Rescaling]:
    """For the spans where it could pay at the price of `rival`, which only keeps nodes in float."""
    costs, hopeful = tradeoff.costs, {}
    for span in find_spans(Editor(draft.model, draft.reasons), draft.backend.scales_anywhere):
        time = max(costs.of_unscaling(span.gates), round(LEAST_TIME * costs.float_time))
        if sum(_among(span.tensors, tradeoff.everything).values()) * rival.price * costs.float_time > time:
            hopeful[span] = time
    channels, found = measure_channels(draft.model, watched(hopeful), calibration), []
    for span in (span for span in hopeful if all(value in channels for value in watched([span]))):
        noise, nodes = _measured_noise(span, tradeoff.ledger), [*map(producer, span.starts), *span.readers]
        if (factors := best_factors(span, noise, channels)) is not None:
            left = noise_after(span, noise, factors, channels).tensors
            shares = {value: _coarse_share(left[value].sum() / each.sum()) for value, each in noise.tensors.items()}
            found.append(Rescaling(nodes, hopeful[span], shares, span, factors, channels))
    return found


def _measured_noise(span: Span, ledger: Ledger) -> Noise:
    found = {value: ledger.sensitivity.rounding.get(ledger.measured_at.get(value, value)) for value in span.tensors}
    tensors = {
        v: each for v, each in found.items() if each is not None and each.shape == span.tensors[v].shape and each.any()
    }
    return Noise(tensors, {node: ledger.of_weights(node) for node in span.readers})


def _coarse_share(share: float) -> float:
    """Near 1 it is what is taken away that counts."""
    return coarse(share) if share < 0.5 else round(share * 32) / 32


def even_out(draft: Draft, tradeoff: Tradeoff, choice: Choice) -> list[Repair]:
    """Makes the repairs that `choice` has taken up. The draft must then be measured again."""
    editor, repairs = Editor(draft.model, draft.reasons), []
    for offer in choice.taken:
        assert isinstance(offer, Rescaling)
        nodes = [*map(name_of, offer.nodes)]
        repairs.append(Repair("rescaled", _among(offer.span.tensors, tradeoff.everything), nodes))
        draft.floors |= scale(editor, offer.span, offer.factors, offer.channels)
    return repairs


def named(row: dict[str, Any]) -> str:
    return f"the weights of {row['node']!r}" if row["kind"] == "weights" else repr(row["tensor"])


def summary(findings: dict[str, Any]) -> list[str]:
    """The lines that the build prints. Its figures of accuracy come from the saved file, and not from here."""
    repairs = findings["repairs"]
    rest = [f"repair: layers.json lists {len(repairs) - MOST_LINES} more"] if len(repairs) > MOST_LINES else []
    lines = [*map(_repair_line, repairs[:MOST_LINES]), *rest] or ["repair: nothing to repair"]
    return lines + ([_budget_line(**findings["budget"])] if "budget" in findings else [])


def _budget_line(loss_budget: float, expected_loss: float, quickest_loss: float, extra_time: int) -> str:
    line = f"budget: the expected loss is {expected_loss:g}% of the score, and `loss_budget` is {loss_budget:g}%"
    if extra_time < NOTICEABLE_PERCENT or quickest_loss <= loss_budget:
        return line
    return (
        f"{line}. What stays float for that adds about {extra_time}% to the time. A larger `loss_budget` trades it "
        f"back, and the quickest model would lose about {quickest_loss:g}%"
    )


def _repair_line(row: dict[str, Any]) -> str:
    share = f"{row['share']:.0%}" if row["share"] >= 0.01 else "under 1%"
    done = _DONE[row["action"]]
    if row["action"] == "kept float" and row["nodes"]:
        done = f"kept {len(row['nodes'])} layer(s) in float"
    return f"repair: rounding at and around {named(row)} caused {share} of the estimated noise; {done}"
