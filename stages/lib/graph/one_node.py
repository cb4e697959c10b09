"""Runs a single ONNX operator in ONNX Runtime."""

import functools
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from stages.lib.graph.session import create_session, session_options

OPSET = 20


def run_node(op_type: str, *inputs: np.ndarray | None, **attributes: Any) -> np.ndarray:
    """The op's one output, which is float32 unless the op is a Cast."""
    feeds = {f"in{index}": np.asarray(array, order="C") for index, array in enumerate(inputs) if array is not None}
    types = tuple(None if array is None else array.dtype for array in inputs)
    frozen = tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in attributes.items())
    return _session(op_type, types, frozen).run(None, feeds)[0]


@functools.cache
def _session(op_type: str, types: tuple[np.dtype | None, ...], attributes: tuple[tuple[str, Any], ...]) -> Any:
    names = ["" if kind is None else f"in{index}" for index, kind in enumerate(types)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(kind), None)
        for name, kind in zip(names, types, strict=True)
        if kind is not None
    ]
    output = helper.make_tensor_value_info("out", dict(attributes).get("to", TensorProto.FLOAT), None)
    graph = helper.make_graph([helper.make_node(op_type, names, ["out"], **dict(attributes))], "op", inputs, [output])
    options = session_options(threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # An arena for each of many sessions would hold every layer's memory at once.
    options.enable_cpu_mem_arena = False
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    return create_session(model.SerializeToString(), options)
