"""LiteRT as a back end of the default recipe."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from stages.lib.int8.costs import Costs
from stages.lib.int8.draft import (
    keep_cheap_ending_float,
    keep_functions_whole,
    keep_output_layers_float,
    last_convs_to_gemms,
)
from stages.lib.int8.equalization import equalize, smooth
from stages.lib.int8.qdq import write_qdq
from stages.lib.int8.recipe import Backend
from stages.lib.rewrite.convolutions import split_channel_multipliers, split_wide_depthwise, transposed_convs_to_convs
from stages.lib.rewrite.integer_forms import COMMON_FORMS, pools_to_convs, prelus_to_max
from stages.lib.rewrite.passes import tidy
from stages.lib.step.files import read_json

# XNNPACK runs a depthwise Conv with more taps as a dense one for each channel, about ten times slower.
_split_wide_depthwise = split_wide_depthwise(25)

XNNPACK = Backend(
    passes=[
        *COMMON_FORMS,
        keep_functions_whole,
        equalize,  # After the passes that make Convs and Gemms, and while PRelu and the pools are still whole.
        smooth,
        _split_wide_depthwise,  # After `equalize`, which would scale each part's result on its own.
        keep_cheap_ending_float,
        last_convs_to_gemms,
        keep_output_layers_float,  # Those that did not become Gemms.
        prelus_to_max,
        pools_to_convs,
        tidy,
    ],
    costs=partial(Costs, table=read_json(Path(__file__).with_name("costs.json"))),
    writer=write_qdq,
    adds_pairs=False,
    lowest_weight=-127,
)

_LEAVING_FLOATS = (keep_functions_whole, smooth, keep_cheap_ending_float, last_convs_to_gemms, keep_output_layers_float)
# A microcontroller or an NPU runs these layers whole, and may lack the operators that join their parts.
_SPLITTING = (split_channel_multipliers, transposed_convs_to_convs, _split_wide_depthwise)
INTEGER_ONLY = replace(
    XNNPACK, passes=[each for each in XNNPACK.passes if each not in (*_LEAVING_FLOATS, *_SPLITTING)], all_integer=True
)
