"""The MIL ops that slide a window over an image or resample it. ONNX Runtime does the heavy ones."""

import math
from typing import Any

import numpy as np

from stages.lib.graph.one_node import run_node
from stages.targets.coreml.sampling import linear_weights

Array = np.ndarray


def _padding(pad_type: str, pad: Array | None) -> dict[str, Any]:
    if pad_type == "custom":
        assert pad is not None
        return {"pads": [*pad[0::2].tolist(), *pad[1::2].tolist()]}
    return {"auto_pad": {"valid": "VALID", "same": "SAME_UPPER", "same_lower": "SAME_LOWER"}[pad_type]}


def conv(
    x: Array,
    weight: Array,
    strides: Array,
    dilations: Array,
    groups: int,
    pad_type: str,
    pad: Array | None = None,
    bias: Array | None = None,
    op_type: str = "Conv",
) -> Array:
    settings = {"strides": strides.tolist(), "dilations": dilations.tolist(), "group": int(groups)}
    return run_node(op_type, x, weight, bias, **settings, **_padding(pad_type, pad))


def conv_transpose(output_shape: Array | None = None, **rest: Any) -> Array:
    result = conv(op_type="ConvTranspose", **rest)
    if rest["pad_type"] not in ("custom", "valid") or (
        output_shape is not None and (output_shape != result.shape).any()
    ):
        raise NotImplementedError("padding that follows from the output's shape")
    return result


def pool(
    op_type: str,
    x: Array,
    kernel_sizes: Array,
    strides: Array,
    pad_type: str,
    pad: Array | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Array:
    settings = {"kernel_shape": kernel_sizes.tolist(), "strides": strides.tolist(), "ceil_mode": int(ceil_mode)}
    if op_type == "AveragePool":
        settings["count_include_pad"] = int(not exclude_padding_from_average)
    return run_node(op_type, x, **settings, **_padding(pad_type, pad))


def resample(
    x: Array,
    coordinates: Array,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Array:
    # ONNX mirrors about the corner pixels' centres if those are aligned, and about their edges if not.
    paddings = {"constant": "zeros", "border": "border", "reflection" if align_corners else "symmetric": "reflection"}
    if padding_mode not in paddings or padding_value or coordinates_mode != "normalized_minus_one_to_one":
        raise NotImplementedError(f"{coordinates_mode} coordinates with {padding_mode} padding")
    mode = {"bilinear": "linear", "nearest": "nearest"}[sampling_mode]
    settings = {"mode": mode, "padding_mode": paddings[padding_mode], "align_corners": int(align_corners)}
    return run_node("GridSample", x, coordinates, **settings)


def upsample_nearest_neighbor(x: Array, scale_factor_height: float, scale_factor_width: float) -> Array:
    if scale_factor_height % 1 or scale_factor_width % 1:
        raise NotImplementedError("a factor that is not whole")
    return x.repeat(int(scale_factor_height), -2).repeat(int(scale_factor_width), -1)


def resize_bilinear(x: Array, target_size_height: int, target_size_width: int, sampling_mode: str) -> Array:
    if sampling_mode not in ("STRICT_ALIGN_CORNERS", "UNALIGN_CORNERS"):
        raise NotImplementedError(f"the sampling mode {sampling_mode}")
    rows, columns = (
        linear_weights(source, int(result), sampling_mode == "STRICT_ALIGN_CORNERS")
        for source, result in zip(x.shape[-2:], (target_size_height, target_size_width), strict=True)
    )
    return rows @ x @ columns.T


def upsample_bilinear(
    x: Array,
    scale_factor_height: float,
    scale_factor_width: float,
    align_corners: bool,
    half_pixel_centers: bool | None = None,
) -> Array:
    if half_pixel_centers is not None and half_pixel_centers == align_corners:
        raise NotImplementedError("`half_pixel_centers` equal to `align_corners`")
    height, width = math.floor(x.shape[-2] * scale_factor_height), math.floor(x.shape[-1] * scale_factor_width)
    return resize_bilinear(x, height, width, "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS")


def pixel_shuffle(x: Array, upscale_factor: int) -> Array:
    return run_node("DepthToSpace", x, blocksize=int(upscale_factor), mode="CRD")
