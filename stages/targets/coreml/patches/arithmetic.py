"""Arithmetic that a converter lacks, or reads differently from ONNX."""

import numpy as np
import onnx_ir as ir

from stages.lib.graph.builder import Builder, Patch
from stages.lib.graph.decompose.arithmetic import clip_by_max_and_min
from stages.lib.graph.nodes import (
    constant,
    dtype,
    operand,
    source,
)

FP16_MAX = float(np.finfo(np.float16).max)


def clip(node: ir.Node, build: Builder) -> ir.Value | None:
    """Core ML's clip takes floats, and two constant bounds, which must fit in fp16."""
    x, low, high = source(node), operand(node, 1), operand(node, 2)
    bounds = [constant(low), constant(high)]
    if dtype(x).kind == "f" and all(bound is not None and abs(bound) <= FP16_MAX for bound in bounds):
        return None
    return clip_by_max_and_min(node, build)


PATCHES: dict[str, Patch] = {"Clip": clip}
