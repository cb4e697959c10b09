"""Reads the operators of a saved file, and writes some of them as a model of their own.

`schema` is the module generated from TFLite's schema, of which each runtime has its own copy.
"""

import copy
from typing import Any

import flatbuffers


def operator_name(schema: Any, model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    builtin = next(name for name, each in vars(schema.BuiltinOperator).items() if name.isupper() and each == number)
    return code.customCode.decode() if code.customCode else builtin


def part_of(schema: Any, model: Any, operators: list[Any]) -> bytes:
    used = dict.fromkeys(
        index for operator in operators for index in (*operator.inputs, *operator.outputs) if index >= 0
    )
    position = {-1: -1} | {index: place for place, index in enumerate(used)}
    tensors, buffers = [copy.copy(model.subgraphs[0].tensors[index]) for index in used], [schema.BufferT()]
    for tensor in tensors:
        stored = model.buffers[tensor.buffer]
        tensor.buffer = 0 if stored.data is None or not len(stored.data) else len(buffers)
        buffers += [stored] if tensor.buffer else []
    operators = [*map(copy.copy, operators)]
    codes = [model.operatorCodes[operator.opcodeIndex] for operator in operators]
    for index, operator in enumerate(operators):
        operator.inputs, operator.outputs = (
            [position[i] for i in side] for side in (operator.inputs, operator.outputs)
        )
        operator.opcodeIndex = index
    written = {index for operator in operators for index in operator.outputs}
    inputs = [index for index, tensor in enumerate(tensors) if not tensor.buffer and index not in written]
    graph = schema.SubGraphT(tensors=tensors, operators=operators, inputs=inputs, outputs=operators[-1].outputs)
    part = schema.ModelT(version=model.version, subgraphs=[graph], operatorCodes=codes, buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(part.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
