"""Runs a MIL program op by op, where there is no Core ML. An op in fp16 is computed in fp32, and then rounded."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from stages.lib.declare.errors import UserError, listing
from stages.lib.graph.one_node import run_node
from stages.targets.coreml.features import Arrays
from stages.targets.coreml.handoff import Picks
from stages.targets.coreml.kernels import KERNELS, MOVES
from stages.targets.coreml.package import read_program
from stages.targets.coreml.tools import Operation, Program, Var, types

Values = dict[Var, Any]
NO_PICKS = Picks()
# From this size on, ONNX Runtime rounds to fp16 several times as fast as numpy.
LARGE = 16_000


class Interpreter:
    """Safe to run from several threads."""

    def __init__(self, program: Program) -> None:
        function = program.functions["main"]
        self._inputs, self._outputs = function.inputs, list(function.outputs)
        self.constants: Values = {op.outputs[0]: _constant(op) for op in function.operations if _is_constant(op)}
        self.ops = [op for op in function.operations if not _is_constant(op)]
        if unknown := sorted({op.op_type for op in self.ops} - KERNELS.keys()):
            raise UserError(
                f"the package cannot be checked on Linux, since the MIL interpreter lacks {listing(unknown)}. "
                "Try the other `toolchain`, or `cut` before these ops."
            )
        self._last_reader = {var: op for op in self.ops for var in reads(op)}

    @classmethod
    def of_package(cls, package: Path) -> "Interpreter":
        return cls(read_program(package))

    def run(self, feeds: Mapping[str, np.ndarray], picks: Picks = NO_PICKS) -> Arrays:
        values = self.start(feeds)
        for _ in self.steps(values, picks):
            pass
        return {var.name: values[var] for var in self._outputs}

    def start(self, feeds: Mapping[str, np.ndarray]) -> Values:
        return self.constants | {var: _as_declared(feeds[name], var) for name, var in self._inputs.items()}

    def steps(self, values: Values, picks: Picks = NO_PICKS) -> Iterator[Operation]:
        """Yields each op when `values` holds its inputs and its results, and then drops what is no longer needed."""
        for op in self.ops:
            values.update(zip(op.outputs, compute(op, values.__getitem__, picks), strict=True))
            yield op
            for var in reads(op):
                if self._last_reader[var] is op and var not in self._outputs:
                    del values[var]


def reads(op: Operation) -> list[Var]:
    return list(dict.fromkeys(op.get_flattened_inputs()))


def compute(op: Operation, value_of: Callable[[Var], Any], picks: Picks = NO_PICKS) -> list[Any]:
    arguments: dict[str, Any] = {
        name: [value_of(each) for each in var] if isinstance(var, list | tuple) else value_of(var)
        for name, var in op.inputs.items()
    }
    try:
        with np.errstate(all="ignore"):
            result = KERNELS[op.op_type](**arguments)
            results = result if isinstance(result, list) else [result]
            if picks.indices and op.op_type in ("topk", "reduce_argmax", "reduce_argmin"):
                results[-1] = picks.settle(arguments["x"], np.asarray(results[-1]), int(arguments["axis"]))
    except NotImplementedError as form:
        raise UserError(f"the MIL interpreter lacks {op.op_type} with {form}, which the op {op.name!r} has.") from None
    except IndexError as error:
        raise UserError(f"the package's op {op.name!r} ({op.op_type}) reads outside its input: {error}.") from None
    if op.op_type == "classify":
        return results
    for each, var in zip(results, op.outputs, strict=True):
        assert np.shape(each) == tuple(var.shape), f"{op.name} ({op.op_type}): {np.shape(each)}, not {var.shape}"
    return [_as_declared(each, var, op.op_type in MOVES) for each, var in zip(results, op.outputs, strict=True)]


def to_fp16(array: np.ndarray) -> np.ndarray:
    """Rounded, and still held as float32."""
    if np.size(array) > LARGE and array.dtype == np.float32:
        return run_node("Cast", run_node("Cast", array, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    with np.errstate(over="ignore"):
        return np.asarray(array, np.float16).astype(np.float32)


def _as_declared(array: np.ndarray, var: Var, exact: bool = False) -> np.ndarray:
    if var.dtype == types.fp16:
        return np.asarray(array, np.float32) if exact else to_fp16(array)
    with np.errstate(invalid="ignore"):
        return np.asarray(array, types.nptype_from_builtin(var.dtype))


def _is_constant(op: Operation) -> bool:
    return op.op_type == "const" or op.op_type.startswith("constexpr_")


def _constant(op: Operation) -> Any:
    var = op.outputs[0]
    if types.is_list(var.sym_type):
        return list(op.val.val.ls) if hasattr(op.val.val, "ls") else list(op.val.val)
    value = var.val if op.op_type == "const" else op.materialized_val_inference()
    return value if isinstance(value, str) else _as_declared(value, var)
