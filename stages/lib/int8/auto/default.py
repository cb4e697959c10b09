"""The default INT8 recipe, from a float graph to a QDQ graph and the content of layers.json."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from stages.lib.graph.editing import Editor
from stages.lib.int8.auto.draft import Draft, Plan
from stages.lib.int8.auto.runtimes import ONNX_RUNTIME, Runtime
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.explain import explain, integer_nodes
from stages.lib.int8.layer_errors import layer_errors
from stages.lib.int8.reach import describe, reach
from stages.lib.int8.recipe import Recipe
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
    kept, tuning = [], {}
    if recipe.reach:
        reached = reach(draft, recipe.reach, calibration)
        kept, tuning = reached.kept, {"reach": {"metrics": reached.metrics, "samples": reached.samples}}
    reasons = draft.reasons | dict.fromkeys(kept, f"needed to reach {describe(recipe.reach or {})}")
    quantized = draft.write(kept)
    errors = layer_errors(model, draft.write(kept, simulation=True), calibration)
    return Quantized(
        quantized, explain(model, integer_nodes(quantized), reasons, errors) | tuning, model, draft.plan(kept), reasons
    )
