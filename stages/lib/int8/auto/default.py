"""The default INT8 recipe, from a float graph to a QDQ graph and the content of layers.json."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from stages.lib.core.console import say
from stages.lib.graph.editing import Editor
from stages.lib.graph.walk import name_of
from stages.lib.int8.auto.draft import Draft, Plan
from stages.lib.int8.auto.runtimes import ONNX_RUNTIME, Runtime
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.explain import explain, integer_nodes
from stages.lib.int8.layer_errors import layer_errors
from stages.lib.int8.reach import describe, reach
from stages.lib.int8.recipe import Recipe
from stages.lib.int8.repair.review import Review
from stages.lib.int8.repair.summary import summary
from stages.lib.int8.rewrites.fold import fold, lower_opset


@dataclass(frozen=True)
class Quantized:
    model: ir.Model
    """In QDQ form."""
    explanation: dict[str, Any]
    float_model: ir.Model
    """The rewritten float graph, whose nodes and tensors `plan` refers to."""
    plan: Plan
    reasons: dict[str, str]
    """Why nodes were kept in float, by name."""


def quantize(model: ir.Model, recipe: Recipe, calibration: Calibration, runtime: Runtime = ONNX_RUNTIME) -> Quantized:
    """`model` is rewritten in place, and stays a float graph that gives the same outputs."""
    lower_opset(model)
    fold(Editor(model, recipe.kept))
    draft = Draft(model, recipe, calibration, runtime)
    review = Review(draft, calibration)
    if recipe.reach:
        reached = reach(draft, review.tradeoff, recipe.reach, calibration)
        choice, outcome = reached.choice, review.run(reached.choice)
        needed = (name_of(node) for node in choice.kept if node in review.tradeoff.quickest.integer)
        reasons = review.reasons(choice) | dict.fromkeys(needed, f"needed to reach {describe(recipe.reach)}")
        tuning = {"reach": {"metrics": reached.metrics, "samples": reached.samples}}
    else:
        choice, outcome = review.settle()
        reasons, tuning = review.reasons(choice), {}
    findings, kept = review.findings(choice, outcome), choice.names
    for line in summary(findings):
        say(line)
    quantized, reasons = draft.write(kept, exact=review.too_fine_for_half(choice)), draft.reasons | reasons
    errors = layer_errors(model, draft.write(kept, simulation=True), calibration)
    explanation = explain(model, integer_nodes(quantized), reasons, errors) | findings | tuning
    return Quantized(quantized, explanation, model, draft.plan(kept), reasons)
