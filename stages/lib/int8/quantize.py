"""The default INT8 recipe: post-training static quantization in mixed precision, with no labels.

1. The back end's passes rewrite the float graph, and `equalization` evens out its channels.
2. `ranges` and `parameters` give each tensor a scale and a zero point, and `weights` rounds the layers.
3. `sensitivity` estimates the noise from each rounding, and `repairs` rescales where that is enough.
4. `mixed_precision`, or `reach`, chooses the nodes that stay float, and `check` simulates the choice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from stages.lib.graph.builder import Editor, Watch
from stages.lib.graph.nodes import name_of
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.draft import Draft
from stages.lib.int8.explain import explain, integer_nodes, layer_errors
from stages.lib.int8.mixed_precision import Search
from stages.lib.int8.qdq import Plan
from stages.lib.int8.reach import figures, reach
from stages.lib.int8.recipe import Backend, Drafting, Recipe
from stages.lib.int8.repairs import summary
from stages.lib.rewrite.fold import FOLDS, lower_opset
from stages.lib.rewrite.passes import run_passes
from stages.lib.step.console import say


@dataclass(frozen=True)
class Quantized:
    float_model: ir.Model
    """The rewritten float graph, whose nodes and tensors `plan` refers to."""
    plan: Plan
    simulation: ir.Model
    """The QDQ graph that the recipe chose by."""
    explanation: dict[str, Any]
    """The content of layers.json."""
    finished: Callable[[Watch | None], ir.Model]
    """Gives the simulation after the back end's last passes."""
    replay: Callable[[Watch], object]
    """Runs the recipe again, to show each change of the float graph."""


def quantize(
    source: ir.Model, recipe: Recipe, calibration: Calibration, backend: Backend, watch: Watch | None = None
) -> Quantized:
    """`watch` is shown the float graph, which must go on giving the source's outputs."""
    model = run_passes(Editor(source.clone(), recipe.kept, watch), [lower_opset, *FOLDS]).model
    reasons = run_passes(Drafting(model, recipe, calibration, watch), backend.passes).reasons
    draft = Draft(model, recipe, calibration, backend, reasons)
    search = Search(draft, calibration)
    if watch:
        watch("the repairs", model)
    if recipe.reach:
        reached = reach(draft, search.tradeoff, recipe.reach, calibration)
        choice, outcome = reached.choice, search.run(reached.choice)
        needed = (name_of(node) for node in choice.kept if node in search.tradeoff.quickest.integer)
        reasons = reasons | search.reasons(choice) | dict.fromkeys(needed, f"needed to reach {figures(recipe.reach)}")
        tuning = {"reach": {"metrics": reached.metrics, "samples": reached.samples}}
    else:
        choice, outcome = search.settle()
        reasons, tuning = reasons | search.reasons(choice), {}
    findings, simulation = search.findings(choice, outcome), draft.simulation(choice.names)
    for line in summary(findings):
        say(line)
    errors = layer_errors(model, simulation, calibration)
    explanation = explain(model, integer_nodes(simulation), reasons, errors) | findings | tuning
    finished = partial(draft.finished, choice.names, search.too_fine_for_half(choice))
    replay = partial(quantize, source, recipe, calibration, backend)
    return Quantized(model, draft.plan(choice.names), simulation, explanation, finished, replay)
