"""Runs coremltools' passes in two halves, so that the optimised fp32 program between them can be checked."""

from collections.abc import Collection
from typing import Any

import numpy as np

from stages.targets.coreml.features import CLASS_LABEL, PROBABILITIES, Feature, Features
from stages.targets.coreml.tools import Program, ct

FP16_PASS = "common::add_fp16_cast"
# This pass narrows computed integers to 16 bits whatever their size, so an index above 32767 would wrap.
INT16_PASS = "common::add_int16_cast"
# This pass turns 41 / 41 into 41 * (1 / 41), which is just under 1, and a Floor would then give 0.
RECIPROCAL_PASS = "common::divide_to_multiply"
GUARD_PASS = "common::guard_negative_gather_indices"
TIDYING_PASSES = ["common::const_elimination", "common::dead_code_elimination", "common::dedup_op_and_var_names"]
COLORS = {"rgb": ct.colorlayout.RGB, "bgr": ct.colorlayout.BGR, "gray": ct.colorlayout.GRAYSCALE}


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
