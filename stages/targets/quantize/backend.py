"""ONNX Runtime as a back end of the default recipe."""

from stages.lib.int8.draft import keep_output_layers_float, keep_small_layers_float, last_convs_to_gemms
from stages.lib.int8.equalization import equalize, smooth
from stages.lib.int8.recipe import Backend
from stages.lib.rewrite.integer_forms import (
    COMMON_FORMS,
    batch_norms_to_convs,
    matmuls_to_gemms,
    pools_to_convs,
    prelus_to_max,
)
from stages.lib.rewrite.passes import tidy
from stages.targets.quantize.costs import OnnxRuntimeCosts
from stages.targets.quantize.finishing import (
    lengthen_constants,
    lengthen_gates,
    lower_to_integer_operators,
    pin_layouts,
    shield_float_nodes,
    spell_out_softmaxes,
    store_in_half,
    unfold_stems,
)
from stages.targets.quantize.layout import fold_stems, pad_channels, resizes_to_gathers, shuffles_to_gathers

ONNX_RUNTIME = Backend(
    passes=[
        *COMMON_FORMS,
        shuffles_to_gathers,
        batch_norms_to_convs,
        keep_small_layers_float,  # Before `matmuls_to_gemms`, so that these stay as they are.
        matmuls_to_gemms,
        tidy,
        equalize,  # After the passes that make Convs and Gemms, and while PRelu and the pools are still whole.
        smooth,
        pad_channels,  # After the passes that measure channels, since the new ones are empty.
        last_convs_to_gemms,
        keep_output_layers_float,  # Those that did not become Gemms.
        prelus_to_max,
        pools_to_convs,
        fold_stems,
        resizes_to_gathers,  # Last, since it must know which nodes run in integers.
        tidy,
    ],
    finishing=[
        unfold_stems,  # Before their weights are halved.
        store_in_half,
        pin_layouts,
        shield_float_nodes,
        lengthen_constants,
        spell_out_softmaxes,
        lengthen_gates,
        lower_to_integer_operators,  # Last, since the others look for DequantizeLinear.
    ],
    costs=OnnxRuntimeCosts,
)
