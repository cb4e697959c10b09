"""coremltools' passes: those that optimise a program and lower it to fp16, and those that compress its weights.

The first run in two halves, so that the optimised fp32 program between them can be checked.
"""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.targets.coreml.features import CLASS_LABEL, PROBABILITIES, Feature, Features
from stages.targets.coreml.package import read_program, read_spec
from stages.targets.coreml.tools import Operation, Program, ct, kmeans1d, mil_convert, types

FP16_PASS = "common::add_fp16_cast"
# This pass narrows computed integers to 16 bits whatever their size, so an index above 32767 would wrap.
INT16_PASS = "common::add_int16_cast"
# This pass turns 41 / 41 into 41 * (1 / 41), which is just under 1, and a Floor would then give 0.
RECIPROCAL_PASS = "common::divide_to_multiply"
GUARD_PASS = "common::guard_negative_gather_indices"
TIDYING_PASSES = ["common::const_elimination", "common::dead_code_elimination", "common::dedup_op_and_var_names"]
COLORS = {"rgb": ct.colorlayout.RGB, "bgr": ct.colorlayout.BGR, "gray": ct.colorlayout.GRAYSCALE}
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


def to_program(model: Any, target: str, stepped: bool, **arguments: Any) -> Program:
    """The first half, from a traced module or a MIL program. `stepped` means the graph rounds or compares floats."""
    passes = _passes(early=True)
    if stepped:
        passes.remove_passes([RECIPROCAL_PASS])
    program = ct.convert(
        model,
        convert_to="milinternal",
        minimum_deployment_target=ct.target[target],
        pass_pipeline=passes,
        **arguments,
    )
    # The output types have been applied, and would not fit the further outputs of a classifier.
    program.functions["main"].set_output_types(None)
    return program


def to_model(program: Program, features: Features, target: str, keep_fp32: Collection[str] | None) -> Any:
    """The second half. `keep_fp32` names the ops to keep, and None keeps all. Inputs and outputs stay 32-bit."""
    precision = ct.precision.FLOAT32
    if keep_fp32 is not None:
        precision = ct.transform.FP16ComputePrecision(op_selector=lambda op: op.name not in keep_fp32)
    return ct.convert(
        program,
        convert_to="mlprogram",
        inputs=[_image_type(each) if each.color else tensor_type(each) for each in features.inputs],
        classifier_config=ct.ClassifierConfig(features.classes, CLASS_LABEL, PROBABILITIES)
        if features.scores
        else None,
        compute_precision=precision,
        minimum_deployment_target=ct.target[target],
        pass_pipeline=_passes(early=False),
        skip_model_load=True,
    )


def tensor_type(feature: Feature) -> Any:
    return ct.TensorType(feature.name, feature.shape, np.dtype(feature.dtype).type)


def _image_type(feature: Feature) -> Any:
    return ct.ImageType(feature.name, feature.shape, color_layout=COLORS[str(feature.color)])


def _passes(early: bool) -> Any:
    names = [name for name in ct.PassPipeline.DEFAULT.passes if name != INT16_PASS]
    middle = names.index(FP16_PASS)
    # The guard comes early, so that the program that is checked is valid. Ops are then chosen by name.
    first = [*names[:middle], GUARD_PASS, *TIDYING_PASSES]
    return ct.PassPipeline(first if early else [name for name in names[middle:] if name != GUARD_PASS])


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
    found = kmeans1d.cluster(sums[used] / counts[used], min(2**bits, int(used.sum())), weights=counts[used])
    centres = np.array(found.centroids).astype(weights.dtype)
    places = np.searchsorted((centres[1:].astype(np.float64) + centres[:-1]) / 2, flat)
    return np.pad(centres, (0, 2**bits - len(centres))), places.astype(np.uint8)
