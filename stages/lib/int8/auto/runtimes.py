"""What the default recipe must know about the runtime that will run its result."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Runtime:
    is_onnx_runtime: bool = True
    """Whether to apply the rewrites that only suit ONNX Runtime's kernels. Without them the result is plain QDQ."""
    integer_only: bool = False
    """Whether every layer that has an integer form must take it. Repairs then only rescale."""


ONNX_RUNTIME = Runtime()
