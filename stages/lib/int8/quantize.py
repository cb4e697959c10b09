"""The default INT8 recipe: post-training static quantization in mixed precision, with no labels.

1. The back end's passes rewrite the float graph, and `equalization` evens out its channels.
2. `ranges` and `parameters` give each tensor a scale and a zero point, and `weights` rounds the layers.
3. `sensitivity` estimates the noise from each rounding by the `yardstick`, and `repairs` rescales where that is enough.
4. `mixed_precision`, or `reach`, chooses the nodes that stay float, and `check` simulates the choice.

A source that is quantized already goes through `carrying` in place of all four.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from stages.lib.graph.builder import Editor, Watch
from stages.lib.graph.nodes import name_of
from stages.lib.int8 import carrying
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.draft import Draft, Floats
from stages.lib.int8.explain import explain, integer_nodes, layer_errors
from stages.lib.int8.mixed_precision import Search
from stages.lib.int8.reach import figures, reach
from stages.lib.int8.recipe import Backend, Drafting, Recipe
from stages.lib.int8.repairs import summary
from stages.lib.rewrite.fold import FOLDS, lower_opset
from stages.lib.rewrite.passes import run_passes
from stages.lib.step.console import say, warn

Chosen = tuple[Floats, dict[str, str], dict[str, Any]]
"""The nodes that stay float, the reasons by name, and further entries for layers.json."""


@dataclass(frozen=True)
class Quantized:
    draft: Draft
    floats: Floats
    explanation: dict[str, Any]
    """The content of layers.json."""
    replay: Callable[[Watch], object]
    """Runs the recipe again, to show each change of the float graph."""

    @property
    def float_model(self) -> ir.Model:
        """The rewritten float graph, whose nodes and tensors the plan refers to."""
        return self.draft.model

    @property
    def simulation(self) -> ir.Model:
        """The QDQ graph that the recipe chose by."""
        return self.draft.simulation(self.floats)

    def finished(self, watch: Watch | None = None) -> ir.Model:
        return self.draft.finished(self.floats, watch)


def drafted(
    source: ir.Model, recipe: Recipe, calibration: Calibration, backend: Backend, watch: Watch | None = None
) -> Draft:
    model = run_passes(Editor(source.clone(), recipe.kept, watch), [lower_opset, *FOLDS]).model
    kind, backend = (
        (carrying.Carried, carrying.for_carrying(backend)) if calibration.source_scales else (Draft, backend)
    )
    reasons = run_passes(Drafting(model, recipe, calibration, backend, watch), backend.passes).reasons
    return kind(model, recipe, calibration, backend, reasons)


def quantize(
    source: ir.Model, recipe: Recipe, calibration: Calibration, backend: Backend, watch: Watch | None = None
) -> Quantized:
    """`watch` is shown the float graph, which must go on giving the source's outputs."""
    draft = drafted(source, recipe, calibration, backend, watch)
    floats, reasons, findings = _carry(draft) if isinstance(draft, carrying.Carried) else _search(draft, calibration)
    if watch:
        watch("the repairs", draft.model)
    simulation = draft.simulation(floats)
    errors = layer_errors(draft.model, simulation, calibration)
    explanation = explain(draft.model, integer_nodes(simulation), draft.reasons | reasons, errors) | findings
    return Quantized(draft, floats, explanation, partial(quantize, source, recipe, calibration, backend))


def _carry(draft: carrying.Carried) -> Chosen:
    for key in draft.recipe.changed("loss_budget", "reach"):
        warn(f"`{key}` has no effect, since the source says which layers run in integers. `keep_float` takes more out.")
    say("\n".join(carrying.summary(found := draft.findings())))
    return draft.floats, dict.fromkeys(draft.floats.kept, carrying.OVERFLOWS), {"source": found}


def _search(draft: Draft, calibration: Calibration) -> Chosen:
    search, goals = Search(draft, calibration), draft.recipe.reach
    if goals:
        reached = reach(draft, search, goals, calibration)
        choice, outcome = reached.choice, search.run(reached.choice)
        needed = (name_of(node) for node in choice.kept if node in search.tradeoff.quickest.integer)
        reasons = search.reasons(choice) | dict.fromkeys(needed, f"needed to reach {figures(goals)}")
        findings = search.findings(choice, outcome) | {
            "reach": {"metrics": reached.metrics, "samples": reached.samples}
        }
        del findings["budget"]
    else:
        choice, outcome = search.settle()
        reasons, findings = search.reasons(choice), search.findings(choice, outcome)
    say("\n".join(summary(findings)))
    return search.floats(choice), reasons, findings
