"""benchmark-litert@NAME

LiteRT's Python interface has no profiler, so each operator is timed as a model of its own.
That leaves out what XNNPACK saves by joining operators, so activation functions look a little slower than they are.
"""

import timeit
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from stages.lib.convert.benchmark import benchmark
from stages.lib.step.job import Job
from stages.targets.litert.parts import operator_name, part_of
from stages.targets.litert.ports import MODEL

_RUNS = 5


def main(job: Job) -> None:
    benchmark(job, lambda predictor, _: operator_times((predictor.folder / MODEL).read_bytes()))


def operator_times(content: bytes) -> list[tuple[str, float]]:
    """In seconds. An operator that only widens stored weights goes with its reader."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph, widening, found = model.subgraphs[0], dict[int, Any](), []
    for operator in graph.operators:
        name = operator_name(schema, model, operator)
        if name == "DEQUANTIZE" and graph.tensors[operator.inputs[0]].buffer:
            widening[operator.outputs[0]] = operator
            continue
        before = [widening[index] for index in dict.fromkeys(operator.inputs) if index in widening]
        interpreter = Interpreter(model_content=part_of(schema, model, [*before, operator]), num_threads=1)
        interpreter.allocate_tensors()
        for each in interpreter.get_input_details():
            # Zero is an index into anything, and one is a divisor of anything.
            is_index = name.startswith("GATHER")
            interpreter.set_tensor(each["index"], np.full(each["shape"], not is_index, each["dtype"]))
        found.append((name, min(timeit.repeat(interpreter.invoke, number=1, repeat=_RUNS))))
    return found
