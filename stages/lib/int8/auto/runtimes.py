"""What the default recipe must know about the runtime that will run its result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Runtime:
    is_onnx_runtime: bool = True
    """Whether to apply the rewrites that only suit ONNX Runtime's kernels. Without them the result is plain QDQ."""
    integer_only: bool = False
    """Whether every layer that has an integer form must take it. Repairs then only rescale."""
    has_float_gemm_results: bool = True
    """Whether an integer Gemm can give floats, so that a last 1x1 Conv is better written as one."""
    can_saturate: bool = True
    """Whether its x86 kernels add pairs of products in 16 bits, so that pairs of weights must be limited."""
    pairs_across_window: bool = True
    """Whether those pairs run on through a Conv's window. If not, a Conv with an odd count of inputs gets 7 bits."""
    has_float_conv_results: bool = False
    """Whether an integer Conv can give floats and apply any activation, so that only what layers read is rounded."""
    spare_time: float = 0
    """The share of the time that integers save which may be given back for a margin of accuracy."""


ONNX_RUNTIME = Runtime()
