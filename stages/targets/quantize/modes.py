"""Builds a recipe in its mode: static or dynamic INT8, or fp16 behind float32 inputs and outputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime.transformers.float16 import convert_float_to_float16

from stages.lib.convert.conversion import integer_summary
from stages.lib.declare.errors import UserError, listing
from stages.lib.graph.builder import Editor
from stages.lib.graph.calibrator import Statistics, TensorStatistics
from stages.lib.graph.nodes import constant, is_activation, kind, name_of
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.explain import explain, integer_nodes, layer_errors
from stages.lib.int8.quantize import Quantized, quantize
from stages.lib.int8.ranges import range_of
from stages.lib.int8.recipe import Finishing, Recipe
from stages.lib.rewrite.fold import FOLDS, lower_opset
from stages.lib.rewrite.passes import run_passes
from stages.lib.step.console import warn
from stages.targets.quantize import stock
from stages.targets.quantize.backend import ONNX_RUNTIME
from stages.targets.quantize.finishing import shield_float_nodes

OVERFLOW_SAMPLES = 16
_DYNAMIC_CONV = "dynamic INT8 convolutions usually run slower than float. `mode: static` is the quick one."
_SIGNED_CONV = " Older releases of ONNX Runtime load ConvInteger only with `weights: uint8`."
LARGEST = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Result:
    model: ir.Model
    explanation: dict[str, Any]
    summary: str
    calibrated: bool
    chosen: Quantized | None = None
    """What the default recipe chose, if it built the model."""


def build(model: ir.Model, recipe: Recipe, calibration: Calibration) -> Result:
    """`model` may be rewritten in place."""
    if recipe.mode == "static" and recipe.automatic:
        result = quantize(model, recipe, calibration, ONNX_RUNTIME)
        return replace(_summarised(result.finished(None), result.explanation, calibrated=True), chosen=result)
    editor = run_passes(Editor(model, recipe.kept), FOLDS)
    reasons = recipe.exclusions(model)
    if recipe.mode == "fp16":
        return _half(model, recipe, calibration, reasons)
    run_passes(editor, [lower_opset])
    errors: dict[str, float] = {}
    if recipe.mode == "dynamic":
        if any(kind(node) == "Conv" and node.name not in reasons for node in model.graph.all_nodes()):
            warn(_DYNAMIC_CONV + (_SIGNED_CONV if recipe.weights == "int8" else ""))
        quantized = stock.quantize_dynamic(model, recipe, reasons)
    else:
        qdq, quantized = _listed(model, recipe, calibration, reasons)
        errors = layer_errors(model, qdq, calibration)
    explanation = explain(model, integer_nodes(quantized), reasons, errors)
    return _summarised(quantized, explanation, calibrated=recipe.mode == "static")


def _summarised(quantized: ir.Model, explanation: dict[str, Any], calibrated: bool) -> Result:
    rows = explanation["layers"]
    count = sum(row["precision"] == "int8" for row in rows)
    if not count and (rows or not integer_nodes(quantized)):
        raise _nothing_quantized(rows)
    if nested := [row["node"] for row in rows if row["reason"] == "inside If or Loop"]:
        warn(f"layers inside If or Loop stay float: {listing(nested)}. `mode: dynamic` reaches them.")
    return Result(quantized, explanation, integer_summary(explanation), calibrated)


def _listed(
    model: ir.Model, recipe: Recipe, calibration: Calibration, reasons: dict[str, str]
) -> tuple[ir.Model, ir.Model]:
    """The QDQ model, and the model in the recipe's format."""
    statistics = calibration.statistics
    touched = (value for node in model.graph if node.name not in reasons for value in (*node.inputs, *node.outputs))
    statistics.require_finite(name_of(value) for value in touched if value is not None)
    tensors = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    ranges = {
        name_of(value): range_of(value, statistics[name_of(value)], recipe.method)
        for value in tensors
        if is_activation(value) and value.name in statistics and not statistics[name_of(value)].fault
    }
    qdq = stock.quantize_static(model, replace(recipe, format="qdq"), ranges, reasons)
    quantized = qdq.clone() if recipe.format == "qdq" else stock.quantize_static(model, recipe, ranges, reasons)
    run_passes(Finishing(quantized, recipe, reasons), [shield_float_nodes])
    return qdq, quantized


def _half(model: ir.Model, recipe: Recipe, calibration: Calibration, reasons: dict[str, str]) -> Result:
    measured = not calibration.samples.synthetic
    statistics = calibration.gather(model, None, OVERFLOW_SAMPLES) if measured else Statistics()
    risky = overflowing(model, statistics)
    if recipe.automatic:
        reasons = risky | reasons
    elif unlisted := sorted(set(risky) - set(reasons)):
        warn(f"values come near fp16's limit of 65504 in {listing(unlisted)}. Add `auto` to `keep_float`.")
    nodes = [node.name for node in model.graph.all_nodes()]
    if set(nodes) <= set(reasons):
        raise UserError(f"nothing was converted to fp16: {listing(sorted(set(reasons.values())))}.")
    explanation = explain(model, set(), reasons, {})
    for row in explanation["layers"]:
        row["reason"] = reasons.get(row["node"], "mode is fp16")
    summary = f"{len(nodes) - len(reasons)} of {len(nodes)} nodes in fp16"
    return Result(to_half(model, reasons), explanation, summary, calibrated=measured and recipe.automatic)


def _nothing_quantized(rows: list[dict[str, Any]]) -> UserError:
    if not rows:
        return UserError("nothing was quantized: the graph has no Conv, Gemm or MatMul. Try `mode: fp16`.")
    causes = listing((f"{row['node']!r} ({row['reason']})" for row in rows), most=4)
    nested = any(row["reason"] == "inside If or Loop" for row in rows)
    advice = "`mode: dynamic` reaches into If and Loop." if nested else "Check `keep_float`, `op_types` and `cut`."
    return UserError(f"nothing was quantized. Every layer stayed float: {causes}. {advice}")


def overflowing(model: ir.Model, statistics: Mapping[str, TensorStatistics]) -> dict[str, str]:
    """The nodes whose constants pass fp16's limit, or whose activations come within half of it."""

    def overflows(value: ir.Value) -> bool:
        if (seen := statistics.get(name_of(value))) is not None:
            return max(-seen.low, seen.high) > LARGEST / 2
        array = constant(value)
        return array is not None and array.dtype == np.float32 and bool(np.any(np.abs(array) > LARGEST))

    return {
        name_of(node): "its values would overflow fp16"
        for node in model.graph
        if any(overflows(value) for value in (*node.inputs, *node.outputs) if value is not None)
    }


def to_half(model: ir.Model, excluded: Collection[str]) -> ir.Model:
    proto = convert_float_to_float16(
        ir.to_proto(model), keep_io_types=True, disable_shape_infer=True, node_block_list=sorted(excluded)
    )
    half = ir.from_proto(proto)
    _join_float_nodes(half.graph)
    half.graph.sort()
    return half


def _join_float_nodes(graph: ir.Graph) -> None:
    """The converter casts down and up again between two float nodes, which is where a large value overflows."""
    for up in list(graph):
        value = up.inputs[0] if _casts_to(up, ir.DataType.FLOAT) else None
        down = None if value is None else value.producer()
        if down is None or not _casts_to(down, ir.DataType.FLOAT16):
            continue
        original = down.inputs[0]
        if original is not None and original.dtype == ir.DataType.FLOAT:
            up.replace_input_with(0, original)
            up.op_type = "Identity"
            up.attributes.clear()


def _casts_to(node: ir.Node, dtype: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes["to"].value == dtype
