"""The recipes that ONNX Runtime's quantizer writes: static with listed exclusions, and dynamic."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization as ort

from stages.lib.declare.errors import UserError
from stages.lib.graph import io, layers
from stages.lib.graph.builder import Editor
from stages.lib.graph.nodes import attribute, constant, is_activation, kind, name_of, operand
from stages.lib.int8.ranges import Range
from stages.lib.int8.recipe import Recipe

TYPES = {"uint8": ort.QuantType.QUInt8, "int8": ort.QuantType.QInt8}
FORMATS = {"qdq": ort.QuantFormat.QDQ, "qoperator": ort.QuantFormat.QOperator}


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
