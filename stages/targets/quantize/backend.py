"""ONNX Runtime as a back end of the default recipe."""

from stages.lib.int8.draft import (
    keep_cheap_ending_float,
    keep_functions_whole,
    keep_output_layers_float,
    last_convs_to_gemms,
)
from stages.lib.int8.equalization import equalize, smooth
from stages.lib.int8.qdq import store_in_half, write_qdq
from stages.lib.int8.recipe import Backend
from stages.lib.rewrite.integer_forms import COMMON_FORMS, pools_to_convs, prelus_to_max
from stages.lib.rewrite.passes import tidy
from stages.targets.quantize.costs import FOLDED, OnnxRuntimeCosts
from stages.targets.quantize.finishing import (
    add_leaks,
    compute_silus_in_float,
    dequantize_once,
    give_scalars_full_rank,
    lengthen_constants,
    lengthen_gates,
    lower_to_integer_operators,
    part_products_from_rounding,
    pin_layouts,
    pool_before_rounding,
    shield_float_nodes,
    spell_out_softmaxes,
    unfold_stems,
)
from stages.targets.quantize.layout import (
    DOUBLED,
    enlarge_channels_last,
    fold_stems,
    pad_channels,
    shuffles_to_gathers,
    unpad_channels,
)
from stages.targets.quantize.transposes import interpolate_channels_last, join_transposes

ONNX_RUNTIME = Backend(
    passes=[
        *COMMON_FORMS,
        shuffles_to_gathers,
        keep_functions_whole,
        equalize,  # After the passes that make Convs and Gemms, and while PRelu and the pools are still whole.
        smooth,
        pad_channels,  # After the passes that measure channels, since the new ones are empty.
        keep_cheap_ending_float,
        last_convs_to_gemms,
        keep_output_layers_float,  # Those that did not become Gemms.
        prelus_to_max,
        pools_to_convs,
        fold_stems,
        enlarge_channels_last,  # Last, since it must know which nodes run in integers.
        tidy,
    ],
    finishing=[
        unfold_stems,  # Before their weights are halved.
        unpad_channels,  # The same.
        store_in_half,
        interpolate_channels_last,
        join_transposes,  # After the pass that makes some, and before the shields, which it does not see through.
        pin_layouts,
        dequantize_once,  # Before the shields, which it makes needless.
        part_products_from_rounding,
        shield_float_nodes,
        pool_before_rounding,
        lengthen_constants,
        spell_out_softmaxes,
        lengthen_gates,
        give_scalars_full_rank,
        add_leaks,
        compute_silus_in_float,  # After the shields, which would part its nodes.
        lower_to_integer_operators,  # Last, since the others look for DequantizeLinear.
    ],
    costs=OnnxRuntimeCosts,
    writer=write_qdq,
    takes_unsigned_weights=True,
    # `unfold_stems` and `unpad_channels` need the weights.
    stores_8_bits=lambda node: FOLDED.of(node) is None and DOUBLED.of(node) is None,
)
