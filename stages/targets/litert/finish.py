"""The last passes over a program before it is saved. Each gives a new program."""

from collections.abc import Collection
from dataclasses import replace

from stages.lib.declare.errors import listing
from stages.lib.int8.qdq import halved
from stages.lib.step.console import warn
from stages.targets.litert.axes import at_most_four_axes, full_rank_constants
from stages.targets.litert.program import FLOAT, Operator, Program, Tensor, reshape
from stages.targets.litert.versions import dense_layers_to_convs

FUSED_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_TAKES_AN_ACTIVATION = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL")


def fuse_activations(program: Program) -> Program:
    reads = program.reads()
    operators: list[Operator] = []
    open_results: dict[Tensor, Operator] = {}
    for operator in program.operators:
        x = operator.inputs[0]
        if operator.code in FUSED_ACTIVATIONS and x in open_results and reads[x] == 1:
            open_results[x].outputs = operator.outputs
            open_results[x].options = {**open_results[x].options, "fusedActivationFunction": operator.code}
            continue
        operators.append(replace(operator))
        if operator.code in _TAKES_AN_ACTIVATION:
            open_results[operator.outputs[0]] = operators[-1]
    return replace(program, operators=operators)


def copy_shared_outputs(program: Program) -> Program:
    """A tensor has one name, so an output that is also an input, another output or a constant is copied."""
    operators, outputs = list(program.operators), []
    named = {port.tensor for port in program.inputs}
    for port in program.outputs:
        tensor = port.tensor
        if tensor in named or tensor.data is not None:
            tensor = replace(tensor, data=None)
            operators.append(reshape(port.tensor, tensor, port.name))
        named.add(tensor)
        outputs.append(replace(port, tensor=tensor))
    return Program(program.inputs, outputs, operators)


def halve_weights(program: Program, nodes: Collection[str] | None = None) -> Program:
    """Stores weights in float16 behind DEQUANTIZE, unless they would overflow or vanish: all, or those of `nodes`."""
    unfit: list[str] = []
    operators: list[Operator] = []
    widened: dict[Tensor, Tensor] = {}
    for operator in program.operators:
        inputs = list(operator.inputs)
        weights = inputs[1] if operator.code in (*WEIGHTED, "BATCH_MATMUL") else None
        wanted = nodes is None or operator.node in nodes
        if wanted and weights is not None and weights.data is not None and weights.dtype == FLOAT:
            half = halved(weights.data, 3 if operator.code == "DEPTHWISE_CONV_2D" else 0)
            if half is None:
                unfit.append(operator.node)
            elif weights not in widened:
                widened[weights] = Tensor(weights.shape, FLOAT)
                operators.append(Operator("DEQUANTIZE", [Tensor.constant(half)], [widened[weights]], operator.node))
            inputs[1] = widened.get(weights, weights)
        operators.append(replace(operator, inputs=inputs))
    if unfit and nodes is None:
        warn(f"the weights of {listing(unfit)} do not fit float16, and are stored in float32.")
    return replace(program, operators=operators)


FINISHING = (fuse_activations, dense_layers_to_convs, at_most_four_axes, full_rank_constants, copy_shared_outputs)
