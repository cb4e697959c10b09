"""LiteRT as a back end of the default recipe."""

from dataclasses import replace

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

XNNPACK = Backend(
    passes=[
        *COMMON_FORMS,
        batch_norms_to_convs,
        keep_small_layers_float,  # Before `matmuls_to_gemms`, so that these stay as they are.
        matmuls_to_gemms,
        tidy,
        equalize,  # After the passes that make Convs and Gemms, and while PRelu and the pools are still whole.
        smooth,
        last_convs_to_gemms,
        keep_output_layers_float,  # Those that did not become Gemms.
        prelus_to_max,
        pools_to_convs,
        tidy,
    ],
    adds_pairs=False,
    # It gains more from integers than ONNX Runtime does, and so has time to spare.
    spare_time=1 / 8,
)

# These leave a node in float.
_WITH_FLOATS = (keep_small_layers_float, smooth, last_convs_to_gemms, keep_output_layers_float)
INTEGER_ONLY = replace(XNNPACK, passes=[each for each in XNNPACK.passes if each not in _WITH_FLOATS], all_integer=True)
