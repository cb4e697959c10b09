"""Builds a recipe in its mode: static or dynamic INT8, or fp16 behind float32 inputs and outputs.

ONNX Runtime's own quantizer writes dynamic INT8, and static INT8 whose `keep_float` is only a list.
"""

import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization as ort
from onnxruntime.transformers.float16 import convert_float_to_float16

from stages.lib.convert.conversion import integer_summary
from stages.lib.declare.errors import UserError, listing
from stages.lib.graph import io, layers
from stages.lib.graph.builder import Editor
from stages.lib.graph.calibrator import Statistics, TensorStatistics
from stages.lib.graph.nodes import attribute, constant, is_activation, kind, name_of, operand
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.explain import explain, integer_nodes, layer_errors
from stages.lib.int8.quantize import Quantized, quantize
from stages.lib.int8.ranges import Range, range_of
from stages.lib.int8.recipe import Finishing, Recipe
from stages.lib.rewrite.fold import FOLDS, lower_opset
from stages.lib.rewrite.passes import run_passes
from stages.lib.step.console import warn
from stages.targets.quantize.backend import ONNX_RUNTIME
from stages.targets.quantize.finishing import shield_float_nodes

OVERFLOW_SAMPLES = 16
_DYNAMIC_CONV = "dynamic INT8 convolutions usually run slower than float. `mode: static` is the quick one."
_SIGNED_CONV = " Older releases of ONNX Runtime load ConvInteger only with `weights: uint8`."
LARGEST = float(np.finfo(np.float16).max)
TYPES = {"uint8": ort.QuantType.QUInt8, "int8": ort.QuantType.QInt8}
FORMATS = {"qdq": ort.QuantFormat.QDQ, "qoperator": ort.QuantFormat.QOperator}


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
        return replace(_summarised(result.finished(), result.explanation, calibrated=True), chosen=result)
    editor = run_passes(Editor(model, recipe.kept), FOLDS)
    reasons = recipe.exclusions(model)
    if recipe.mode == "fp16":
        return _half(model, recipe, calibration, reasons)
    run_passes(editor, [lower_opset])
    errors: dict[str, float] = {}
    if recipe.mode == "dynamic":
        if any(kind(node) == "Conv" and node.name not in reasons for node in model.graph.all_nodes()):
            warn(_DYNAMIC_CONV + (_SIGNED_CONV if recipe.weights == "int8" else ""))
        quantized = quantize_dynamic(model, recipe, reasons)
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
    qdq = quantize_static(model, replace(recipe, format="qdq"), ranges, reasons)
    quantized = qdq.clone() if recipe.format == "qdq" else quantize_static(model, recipe, ranges, reasons)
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


def quantize_static(
    model: ir.Model, recipe: Recipe, ranges: Mapping[str, Range], excluded: Collection[str]
) -> ir.Model:
    unranged = {
        name_of(node)
        for node in model.graph
        if any(is_activation(value) and value.name not in ranges for value in (*node.inputs, *node.outputs) if value)
    }
    bounds = {name: (np.array(low, np.float32), np.array(high, np.float32)) for name, (low, high) in ranges.items()}
    with _workspace(model) as (source, result, external):
        cache = source.with_name("ranges.json")
        ort.save_tensors_data(ort.TensorsData(ort.CalibrationMethod.MinMax, bounds), cache)
        ort.quantize_static(
            source,
            result,
            None,
            quant_format=FORMATS[recipe.format],
            per_channel=recipe.per_channel,
            reduce_range=recipe.reduce_range,
            activation_type=TYPES[recipe.activation_type],
            weight_type=TYPES[recipe.weights],
            nodes_to_exclude=sorted({*excluded, *unranged}),
            use_external_data_format=external,
            calibration_cache_path=cache,
            extra_options=_symmetric_options(recipe),
        )
        return _load(result)


def _symmetric_options(recipe: Recipe) -> dict[str, bool]:
    """TensorRT takes biases in float, and rounds them itself."""
    return {"ActivationSymmetric": True, "QuantizeBias": recipe.format != "qdq"} if recipe.symmetric else {}


def quantize_dynamic(model: ir.Model, recipe: Recipe, excluded: Collection[str]) -> ir.Model:
    with _workspace(model) as (source, result, external):
        ort.quantize_dynamic(
            source,
            result,
            per_channel=recipe.per_channel,
            reduce_range=recipe.reduce_range,
            weight_type=TYPES[recipe.weights],
            # It turns each Gemm into a MatMul of this name before it reads the exclusions.
            nodes_to_exclude=sorted({*excluded, *(f"{name}_MatMul" for name in excluded)}),
            use_external_data_format=external,
            extra_options={"EnableSubgraph": True},
        )
        return _load(result)


@contextmanager
def _workspace(model: ir.Model) -> Iterator[tuple[Path, Path, bool]]:
    """An empty folder, since the quantizer writes beside its input and appends to any data file that it finds."""
    editor = Editor(model.clone())
    _unshare(editor)
    with tempfile.TemporaryDirectory() as folder, _quiet():
        source = Path(folder, "float.onnx")
        io.save(editor.model, source)
        try:
            yield source, Path(folder, "model.onnx"), io.is_large(model)
        except (ValueError, RuntimeError, AssertionError, TypeError, KeyError, IndexError) as error:
            raise UserError(
                f"ONNX Runtime's quantizer failed on this graph: {error!r}. Use `mode: static` with "
                "`keep_float: auto`, or list the node in `keep_float`."
            ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Its warnings name its own arguments. Those that matter are given elsewhere, in the terms of params.yaml."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _unshare(editor: Editor) -> None:
    """The quantizer gives a shared constant the scale and the layout of its first reader."""
    for node in layers.layers(editor.graph):
        for index in (1, 2):
            value = operand(node, index)
            if value is None or (array := constant(value)) is None or array.dtype != np.float32:
                continue
            readers = value.consumers()
            alike = index == 1 and all(
                kind(other) == kind(node) and not attribute(other, "transB") for other in readers
            )
            if len(readers) > 1 and not alike:
                editor.set_input(node, index, array)


def _load(path: Path) -> ir.Model:
    model = io.load(path)
    model.graph.sort()
    used = {node.domain for node in model.graph.all_nodes()} | {""}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    return model
