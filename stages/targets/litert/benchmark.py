"""benchmark-litert@NAME

LiteRT's Python interface has no profiler, so each operator is timed as a model of its own.
That leaves out what XNNPACK saves by joining operators, so activation functions look a little slower than they are.
"""

import copy
import timeit
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from stages.lib.convert.benchmark import benchmark
from stages.lib.step.job import Job
from stages.targets.litert.predictor import MODEL

_RUNS = 5
_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def main(job: Job) -> None:
    benchmark(job, lambda predictor, _: operator_times((predictor.folder / MODEL).read_bytes()))


def operator_times(content: bytes) -> list[tuple[str, float]]:
    """In seconds. An operator that only widens stored weights goes with its reader."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph, widening, found = model.subgraphs[0], dict[int, Any](), []
    for operator in graph.operators:
        name = _NAMES[model.operatorCodes[operator.opcodeIndex].builtinCode]
        if name == "DEQUANTIZE" and graph.tensors[operator.inputs[0]].buffer:
            widening[operator.outputs[0]] = operator
            continue
        before = [widening[index] for index in dict.fromkeys(operator.inputs) if index in widening]
        interpreter = Interpreter(model_content=_part(model, [*before, operator]), num_threads=1)
        interpreter.allocate_tensors()
        for each in interpreter.get_input_details():
            # Zero is an index into anything, and one is a divisor of anything.
            is_index = name.startswith("GATHER")
            interpreter.set_tensor(each["index"], np.full(each["shape"], not is_index, each["dtype"]))
        found.append((name, min(timeit.repeat(interpreter.invoke, number=1, repeat=_RUNS))))
    return found


def _part(model: Any, operators: list[Any]) -> bytes:
    used = dict.fromkeys(index for operator in operators for index in (*operator.inputs, *operator.outputs))
    position = {index: place for place, index in enumerate(used)}
    tensors, buffers = [copy.copy(model.subgraphs[0].tensors[index]) for index in used], [schema.BufferT()]
    for tensor in (tensor for tensor in tensors if tensor.buffer):
        buffers.append(model.buffers[tensor.buffer])
        tensor.buffer = len(buffers) - 1
    operators = [*map(copy.copy, operators)]
    for operator in operators:
        operator.inputs, operator.outputs = (
            [position[i] for i in side] for side in (operator.inputs, operator.outputs)
        )
    written = {index for operator in operators for index in operator.outputs}
    inputs = [index for index, tensor in enumerate(tensors) if not tensor.buffer and index not in written]
    graph = schema.SubGraphT(tensors=tensors, operators=operators, inputs=inputs, outputs=operators[-1].outputs)
    part = schema.ModelT(version=model.version, subgraphs=[graph], operatorCodes=model.operatorCodes, buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(part.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
