"""The PyTorch route to MIL: onnx2torch, a trace, and coremltools' own frontend."""

import gc
import warnings
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from coremltools.converters.mil import register_torch_op

from stages.lib.convert.proof import SAME, Proof
from stages.targets.coreml.backend import tensor_type, to_program
from stages.targets.coreml.features import Arrays, Features
from stages.targets.coreml.handoff import Picks, following
from stages.targets.coreml.tools import Program, ct, mb
from stages.targets.coreml.torch_ops import Picking, to_module

# As in `tools`, now that PyTorch is loaded too.
gc.freeze()


@register_torch_op(override=True)
def clone(context: Any, node: Any) -> None:
    """Each output ends in one. If it were dropped, an output that is an input or another output would lose its name."""
    context.add(mb.identity(x=context[node.inputs[0]], name=node.name))


@register_torch_op
def prod(context: Any, node: Any) -> None:
    x, axis, keep = (context[name] for name in node.inputs[:3])
    context.add(mb.reduce_prod(x=x, axes=[axis.val], keep_dims=keep.val, name=node.name))


def convert(model: onnx.ModelProto, features: Features, target: str, proof: Proof) -> Program:
    torch.set_num_threads(1)
    module = to_module(model).eval()
    run = following(partial(run_module, module, features))
    proof.require("the PyTorch module", run, SAME, "Try the default, `toolchain: coreml`.")
    example = tuple(torch.from_numpy(np.ones(each.shape, each.dtype)) for each in features.inputs)
    with torch.no_grad(), warnings.catch_warnings():
        # Shapes are fixed, so what the tracer takes for constants are constants.
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(module, example, check_trace=False, strict=False)
    outputs = [ct.TensorType(name, dtype=np.dtype(kind).type) for name, kind in features.output_types.items()]
    inputs = [tensor_type(each) for each in features.inputs]
    return to_program(traced, target, proof.stepped, inputs=inputs, outputs=outputs)


def run_module(module: Any, features: Features, feeds: Arrays, picks: Picks) -> Arrays:
    hooks = [
        each.register_forward_hook(partial(_follow, picks)) for each in module.modules() if isinstance(each, Picking)
    ]
    with torch.no_grad():
        results = module(*(torch.from_numpy(feeds[each.name]) for each in features.inputs))
    for hook in hooks:
        hook.remove()
    tensors = [results] if isinstance(results, torch.Tensor) else results
    return {name: tensor.numpy() for name, tensor in zip(features.output_types, tensors, strict=True)}


def _follow(picks: Picks, module: Picking, inputs: tuple[torch.Tensor], result: Any) -> Any:
    alone = isinstance(result, torch.Tensor)
    indices = torch.from_numpy(picks.settle(inputs[0].numpy(), (result if alone else result[1]).numpy(), module.axis))
    return indices if alone else (result[0], indices)
