"""Weight compression."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from coremltools._deps import _kmeans1d
from coremltools.converters.mil.converter import mil_convert

from stages.lib.declare.errors import UserError
from stages.targets.coreml.package import read_program, read_spec
from stages.targets.coreml.tools import Operation, ct, types

# Below this, a scale or a palette is about as large as what it saves.
MIN_WEIGHTS = 2048
BINS = 2048
WEIGHT_PARAMETERS = {
    ("conv", "weight"),
    ("conv_transpose", "weight"),
    ("linear", "weight"),
    ("matmul", "x"),
    ("matmul", "y"),
}


def compress(package: Path, method: str) -> Any:
    """Runs only the compression pass, since coremltools' own functions reorder ops, which breaks a classifier."""
    optimize, spec, program = ct.optimize.coreml, read_spec(package), read_program(package)
    names = [op.name for op in program.functions["main"].operations if op.op_type == "const" and _is_learned(op)]
    if not names:
        raise UserError(f"`compress: {method}`: no layer has over {MIN_WEIGHTS} weights, so nothing would shrink.")
    if method == "int8":
        config = optimize.OpLinearQuantizerConfig(mode="linear_symmetric", weight_threshold=MIN_WEIGHTS)
        step = "compression::linear_quantize_weights"
    else:
        choose = partial(palette, bits=int(method.removeprefix("palette")))
        config = optimize.OpPalettizerConfig(mode="custom", lut_function=choose, weight_threshold=MIN_WEIGHTS)
        step = "compression::palettize_weights"
    passes = ct.PassPipeline([step, "common::dead_code_elimination"])
    passes.set_options(step, {"config": optimize.OptimizationConfig(op_name_configs=dict.fromkeys(names, config))})
    return mil_convert(
        program,
        convert_from="milinternal",
        convert_to="mlprogram",
        compute_units=ct.ComputeUnit.ALL,
        pass_pipeline=passes,
        specification_version=spec.specificationVersion,
        model_description=spec.description,
        skip_model_load=True,
    )


def _is_learned(const: Operation) -> bool:
    """Anchors, grids, position tables, biases and the matrices of a resize are left exact."""
    var = const.outputs[0]
    uses = {(op.op_type, key) for op in var.child_ops for key, given in op.inputs.items() if given is var}
    if not uses or not uses <= WEIGHT_PARAMETERS or var.val.size <= MIN_WEIGHTS or not types.is_float(var.dtype):
        return False
    return var.rank != 2 or not any(np.allclose(var.val.sum(axis, np.float32), 1, atol=5e-3) for axis in (0, 1))


def palette(weights: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The palette, and each weight's place in it. Exact k-means of a fine histogram needs no seed and no threads."""
    flat = weights.astype(np.float64).ravel()
    bins = ((flat - flat.min()) * ((BINS - 1) / (np.ptp(flat) or 1))).astype(np.intp)
    counts, sums = np.bincount(bins), np.bincount(bins, flat)
    used = counts > 0
    found = _kmeans1d.cluster(sums[used] / counts[used], min(2**bits, int(used.sum())), weights=counts[used])
    centres = np.array(found.centroids).astype(weights.dtype)
    places = np.searchsorted((centres[1:].astype(np.float64) + centres[:-1]) / 2, flat)
    return np.pad(centres, (0, 2**bits - len(centres))), places.astype(np.uint8)
