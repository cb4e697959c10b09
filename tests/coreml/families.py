"""Every op that is converted, over its attributes and versions."""

import itertools

import numpy as np
from onnx import TensorProto

from tests.coreml.sketch import Sketch

# The newest that ONNX Runtime runs for every op here.
NEWEST = 25


def floats(*values):
    return np.array(values, np.float32)


def resize(opset):
    g = Sketch(opset)
    x = g.input(1, 2, 5, 6)
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    coordinates += ["half_pixel_symmetric"] * (opset >= 19)
    kinds = [{"mode": "nearest", "nearest_mode": each} for each in ("round_prefer_floor", "floor")]
    kinds += [{"mode": "linear"}, {"mode": "cubic"}]
    requests = [(floats(1, 1, 2, 2),), (floats(1, 1, 1.5, 0.6),), (None, [1, 2, 8, 7])]
    for coordinate, kind, request in itertools.product(
        coordinates if opset != 18 else coordinates[:1], kinds, requests
    ):
        if opset >= 19 or kind["mode"] != "cubic":
            g.out("Resize", x, None, *request, coordinate_transformation_mode=coordinate, **kind)
    for rounding in ("round_prefer_ceil", "ceil"):
        g.out("Resize", x, None, floats(1, 1, 2, 3), nearest_mode=rounding)
    g.out("Resize", x, None, None, [1, 2, 1, 1], mode="linear", coordinate_transformation_mode="pytorch_half_pixel")
    g.out("Resize", x, None, None, [1, 2, 9, 4], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5)
    g.out("Resize", x, None, floats(1, 2, 2, 1), mode="linear")
    g.out("Resize", x, None, floats(1, 1, 1, 1))
    g.out("Resize", g.input(1, 2, 3, 4, 4), None, floats(1, 1, 2, 2, 2), mode="linear")
    if opset >= 18:
        for mode in ("linear", "cubic"):
            g.out("Resize", x, None, None, [1, 2, 2, 3], mode=mode, antialias=1)
        g.out("Resize", x, None, floats(3, 2), axes=[3, 2], mode="linear")
        for policy in ("stretch", "not_larger", "not_smaller"):
            g.out("Resize", x, None, None, [8, 8], axes=[2, 3], mode="linear", keep_aspect_ratio_policy=policy)
    return g


def grid_sample(opset):
    g = Sketch(opset)
    x, grid = g.input(2, 3, 5, 6), g.input(2, 4, 7, 2)
    modes = ("linear" if opset >= 20 else "bilinear", "nearest")
    for mode, padding, aligned in itertools.product(modes, ("zeros", "border", "reflection"), (0, 1)):
        g.out("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=aligned)
    g.out("GridSample", x, grid)
    return g


def pad_split_reshape(opset):
    g = Sketch(opset)
    x = g.input(2, 3, 5, 7)
    for mode in ["constant", "reflect", "edge"] + ["wrap"] * (opset >= 19):
        g.out("Pad", x, [0, 0, 1, 2, 0, 0, 3, 0], mode=mode)
        g.out("Pad", x, [0, 1, 0, 0, 0, 2, 0, 1], mode=mode)
        if opset >= 18:
            g.out("Pad", x, [1, 2, 0, 1], None, [-1, 2], mode=mode)
    g.out("Pad", x, [1, 0, -1, 2, 0, -1, 1, -3], 2.5)
    g.out("Pad", x, [0] * 8)
    g.out("Pad", g.input(1, 2, 3, 4, 4), [0, 0, 0, 1, 1, 0, 0, 0, 2, 0], mode="reflect")
    g.out("Pad", g.input(values=np.arange(6).reshape(2, 3)), [0, 1, 1, 0], np.int64(7))
    g.out("Split", x, [1, 4, 2], axis=-1, count=3)
    g.out("Split", x, count=2, **({"num_outputs": 2} if opset >= 18 else {}))
    if opset >= 18:
        g.out("Split", x, axis=3, num_outputs=3, count=3)
    for dims in ([0, -1], [0, 0, 35], [-1], [6, 5, 7]):
        g.out("Reshape", x, dims)
    if opset >= 14:
        g.out("Reshape", x, [3, -1, 2], allowzero=1)
    g.out("Squeeze", g("Unsqueeze", g("Flatten", x, axis=2), [0, -1]), [0])
    return g


def reductions(opset):
    g = Sketch(opset)
    x = g("Abs", g.input(2, 3, 4))
    for name in ("Mean", "Max", "Min", "Sum", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"):
        as_input = opset >= 18 or name == "Sum"
        for axes, keep in (([1], 1), ([-1, 0], 0), (None, 1), (None, 0)) if name in ("Mean", "Max") else (([0, 2], 0),):
            g.out(f"Reduce{name}", x, *[axes] * as_input, keepdims=keep, **({} if as_input else {"axes": axes}))
        if as_input and name in ("Mean", "Max", "Sum"):
            g.out(f"Reduce{name}", x, noop_with_empty_axes=1)
    ties = [g.input(values=floats([1, 3, 3], [2, 2, 0], [1, 1, 1])[:rows]) for rows in (2, 3)]
    for name, last in itertools.product(("ArgMax", "ArgMin"), (0, 1)):
        g.out(name, ties[last], axis=-1, keepdims=last, select_last_index=last)
    g.out("TopK", x, [2], count=2)
    g.out("TopK", x, [2], axis=1, largest=0, count=2)
    for exclusive, reverse in itertools.product((0, 1), repeat=2):
        g.out("CumSum", x, np.int64(1), exclusive=exclusive, reverse=reverse)
    return g


def windows(opset):
    g = Sketch(opset)
    x, weight, bias = g.input(1, 4, 9, 8), g.normal(4, 2, 3, 3), g.normal(4)
    paddings = [{"auto_pad": each} for each in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    paddings += [{"pads": [1, 1, 1, 1]}, {"pads": [0, 2, 1, 0]}]
    for padding in paddings:
        g.out("Conv", x, weight, bias, group=2, strides=[2, 2], **padding)
        g.out("ConvTranspose", x, weight, bias, group=2, strides=[2, 2], **padding)
        for ceil in (0, 1) if "pads" in padding else (0,):
            window = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": ceil, **padding}
            g.out("MaxPool", x, **window)
            g.out("AveragePool", x, **window)
            g.out("AveragePool", x, count_include_pad=1, **window)
    g.out("Conv", x, weight, None, group=2, dilations=[2, 1], pads=[2, 1, 2, 1])
    g.out("ConvTranspose", x, weight, bias, group=2, strides=[2, 2], output_padding=[1, 1], pads=[1, 1, 1, 1])
    g.out("ConvTranspose", x, weight, bias, group=2, strides=[2, 2], output_padding=[1, 0])
    g.out("ConvTranspose", x, weight, strides=[2, 2], output_shape=[18, 16])
    g.out("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    g.out("MaxPool", x, kernel_shape=[3, 2], strides=[1, 2], dilations=[2, 3], pads=[1, 1, 2, 0])
    g.out("GlobalAveragePool", x)
    g.out("GlobalMaxPool", x)
    g.out("Conv", g.input(1, 2, 9), g.normal(3, 2, 3), pads=[1, 1])
    volume = g.input(1, 2, 4, 4, 4)
    g.out("Conv", volume, g.normal(3, 2, 3, 3, 3), pads=[1] * 6)
    g.out("MaxPool", volume, kernel_shape=[2, 2, 2], strides=[2, 2, 2])
    return g


def elementwise(opset):
    g = Sketch(opset)
    x, y = g.input(1, 3, 4, 5), g.input(3, 1, 5)
    small, positive = g("Mul", g("Tanh", x), 0.9), g("Add", g("Abs", x), 0.001)
    names = "Abs Atan Ceil Cos Elu Erf Exp Floor HardSigmoid LeakyRelu Neg Relu Round Selu Sigmoid Sign Sin Softplus"
    newer = {"Celu": 12, "HardSwish": 14, "Mish": 18, "Gelu": 20, "Swish": 24}
    for name in [*names.split(), "Softsign", "ThresholdedRelu", *(each for each in newer if newer[each] <= opset)]:
        g.out(name, x)
    for name in ("Acos", "Asin", "Tan"):
        g.out(name, small)
    for name in ("Log", "Reciprocal", "Sqrt"):
        g.out(name, positive)
    for name in ("Add", "Sub", "Mul", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"):
        g.out(name, x, y)
    for name in ("Sum", "Mean", "Max"):
        g.out(name, x, y, positive)
    if opset >= 20:
        g.out("Gelu", x, approximate="tanh")
    above, below = g("Greater", x, 0.0), g("Less", y, 0.0)
    for name in ("And", "Or", "Xor"):
        g.out("Where", g(name, above, g("Not", below)), x, y)
    g.out("Where", above, 1.0, -1.0)
    g.out("Where", above, -1.0, y)
    g.out("IsNaN", g("Sqrt", x))
    for bounds in (
        (0.0, 6.0),
        (-0.5, 0.5),
        (0.1, None),
        (None, 0.2),
        (0.0, 3.4028235e38),
        (g("ReduceMin", y, keepdims=0),),
    ):
        g.out("Clip", x, *bounds)
    for slope in (floats(0.1), g.normal(3, 1, 1), g.normal(5), y):
        g.out("PRelu", x, slope)
    g.out("HardSigmoid", x, alpha=1 / 6, beta=0.4)
    g.out("Pow", x, np.int64(2))
    g.out("Pow", positive, y)
    g.out("Mod", x, 0.7, fmod=1)
    g.out("Softmax", x, axis=1)
    g.out("LogSoftmax", g("Mul", x, 100.0))
    g.out("Dropout", g("Identity", x))
    g.out("Cast", g("Cast", x, to=TensorProto.DOUBLE), to=TensorProto.FLOAT)
    return g


def integers():
    g = Sketch()
    x = g.input(values=np.array([[-7, 49, 98, 40001], [7, -49, 0, 23999]]))
    for divisor in (np.int64(49), np.array([80, -3, 7, 80])):
        g.out("Div", x, divisor)
        g.out("Mod", x, divisor)
        g.out("Mod", x, divisor, fmod=1)
    g.out("Floor", g("Div", g.input(values=floats(41, 82, 164)), 41.0))
    g.out("Clip", x, np.int64(0), np.int64(50))
    g.out("Gather", g("Add", x, np.int64(1)), [1, -1], axis=1)
    g.out("Cast", g("Mul", g.input(2, 3), 4.0), to=TensorProto.INT64)
    g.out("Cast", g.input(values=np.array([0, 7, 255], np.uint8)), to=TensorProto.FLOAT)
    g.out("Where", g.input(values=np.array([True, False])), g.input(2), g.input(values=np.float32(2)))
    return g


def layout(opset):
    g = Sketch(opset)
    x, rows = g.input(2, 8, 4, 6), g.input(values=np.array([[3, 0], [-1, 2]]))
    g.out("Slice", x, [1, -3], [2**62, -1], [1, -1], [2, 1])
    g.out("Slice", x, [-1], [-(2**62)], [2], [-1])
    g.out("Slice", x, [6, 0], [1, 1], [1, 0], [-2, 1])
    for indices in (np.int64(-1), [2, 0, 0], np.array([[0, 1], [-2, 3]]), rows):
        g.out("Gather", x, indices, axis=2)
    g.out("Gather", g.normal(5, 3), rows)
    g.out("GatherElements", x, g("TopK", x, [2], axis=1, count=2)[1], axis=1)
    for mode in ("DCR", "CRD"):
        g.out("DepthToSpace", x, blocksize=2, mode=mode)
    g.out("SpaceToDepth", x, blocksize=2)
    g.out("Transpose", x)
    g.out("Tile", x, [1, 2, 1, 2])
    g.out("Expand", g.input(3, 1), [2, 1, 4])
    g.out("Concat", x, g("Slice", x, [0], [0], [1]), g.normal(2, 1, 4, 6), axis=1)
    g.out("Trilu", x, np.int64(1), upper=0)
    g.out("OneHot", rows, np.int64(4), floats(0.1, 0.9), axis=1)
    g.out("OneHot", rows, np.int64(5), [0, 1])
    box = np.stack(np.meshgrid([0, 1], [2, 3, 4], [0, 1], indexing="ij"), -1)
    g.out("ScatterND", x, box, g.input(2, 3, 2, 6))
    g.out("ScatterND", x, np.array([[1, -1], [0, 2], [1, 3]]), g.input(3, 4, 6))
    return g


def algebra(opset):
    g = Sketch(opset)
    x, y, image = g.input(2, 4, 6), g.input(2, 6, 3), g.input(2, 4, 3, 5)
    for left, right in ((x, y), (x, g.normal(6)), (g.normal(4), x), (x, g.normal(6, 5)), (g.input(6), y)):
        g.out("MatMul", left, right)
    matrix = g.input(3, 4)
    g.out("Gemm", matrix, g.normal(5, 4), g.normal(5), transB=1)
    g.out("Gemm", matrix, g.normal(3, 2), g.normal(4, 1), transA=1, alpha=0.5, beta=2.0)
    for equation in ("bij,bjk->bik", "bij,cjk->kcb", "...ij,...jk", "bij,bjk->b"):
        g.out("Einsum", x, y, equation=equation)
    g.out("Einsum", x, image, equation="bcq,bchw->bqhw")
    g.out("Einsum", x, equation="bij->jb")
    g.out("Einsum", x, y, g.normal(3), equation="bij,bjk,k->bi")
    four = [g.normal(4) for _ in range(3)]
    g.out("BatchNormalization", image, *four, np.abs(four[0]) * 1e5)
    for each in (x, image, g.input(1, 4, 2, 3, 2)):
        g.out("InstanceNormalization", each, *four[:2])
    g.out("LayerNormalization", x, g.normal(6), g.normal(6))
    g.out("LayerNormalization", x, g.normal(4, 6), axis=1)
    g.out("LayerNormalization", x, g.input(6), g.normal(6))
    g.out("LRN", image, size=3, alpha=0.3)
    for order in (1, 2):
        g.out("LpNormalization", x, p=order, axis=1)
    if opset >= 23:
        g.shaped(g.out("GroupNormalization", image, *four[:2], num_groups=2), image)
        g.out("RMSNormalization", x, g.normal(6))
    return g


def recurrent():
    g = Sketch()
    x = g.input(2, 3, 5)
    for name, gates, states in (("LSTM", 4, 2), ("GRU", 3, 1)):
        for direction, count in (("reverse", 1), ("bidirectional", 2)):
            given = [g.normal(count, gates * 4, 5), g.normal(count, gates * 4, 4)]
            extra = {"linear_before_reset": count - 1} if name == "GRU" else {}
            if count == 2:
                given += [g.normal(2, gates * 8), None, *(g.input(2, 3, 4) for _ in range(states))]
            g.out(name, x, *given, hidden_size=4, direction=direction, count=1 + states, **extra)
    return g


def regions(opset):
    g = Sketch(opset)
    x, boxes = g.input(1, 3, 6, 7), g.input(values=floats([1, 2, 9, 7], [-5, -3, 20, 15], [4, 4, 4.5, 4.2]))
    for mode in ("half_pixel", "output_half_pixel", None):
        settings = {"output_height": 2, "output_width": 3, "sampling_ratio": 2, "spatial_scale": 0.5}
        g.out("RoiAlign", x, boxes, [0, 0, 0], coordinate_transformation_mode=mode, **settings)
    return g


def many_axes():
    """As windowed and deformable attention have them."""
    g = Sketch()
    x = g("Reshape", g.input(2, 72, 4), [2, 3, 2, 4, 3, 4])
    results = [
        g("Transpose", x, perm=[0, 1, 3, 2, 4, 5]),
        g("Transpose", x, perm=[5, 3, 1, 4, 2, 0]),
        g("Add", g("Mul", x, g.normal(3, 1, 1, 1, 4)), g("Sigmoid", x)),
        g("Gather", x, np.int64(1), axis=3),
        g("Slice", x, [1, 0], [3, 2], [1, -1]),
        g("Concat", *g("Split", x, axis=3, num_outputs=2, count=2)[::-1], axis=1),
        g("ReduceSum", g("Softmax", x, axis=2), [1, 4], keepdims=0),
        g("MatMul", x, g.normal(4, 2)),
        g("Expand", g("Unsqueeze", x, [3]), [2, 3, 2, 2, 4, 3, 4]),
    ]
    for result in results:
        g.out("Flatten", result)
    return g


def direct_only():
    g = Sketch()
    x = g.input(3, 4)
    for name in ("Cosh", "Sinh"):
        g.out(name, x)
    g.out("Atanh", g("Tanh", x))
    g.out("GatherND", x, np.array([[0, 1], [2, 3]]))
    g.out("GatherND", x, np.array([[0], [2], [1]]), batch_dims=1)
    for reduction in ("none", "add"):
        g.out("ScatterND", x, np.array([[2], [0]]), g.input(2, 4), reduction=reduction)
        g.out("ScatterElements", x, np.array([[1], [0], [3]]), g.input(3, 1), axis=1, reduction=reduction)
    g.out("Conv", g.input(1, 2, 5, 5), g.input(3, 2, 3, 3))
    return g


def odd_ends():
    """An output that is an input, one that is another's twin, a constant one, and an input that nothing reads."""
    g = Sketch()
    x, _ = g.input(2, 3), g.input(2)
    g.out("Identity", x)
    g.out("Identity", g.out("Relu", x))
    g.out("Identity", g.normal(4))
    return g


def inverses():
    """Pools with their indices, and the operators that undo a pool, an unfolding or a warp."""
    g = Sketch(20)
    x, columns = g("Relu", g.input(2, 3, 7, 6)), g.input(2, 12, 12)
    g.out("MaxPool", x, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1], dilations=[1, 2], count=2)
    pooled, places = g.out("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], count=2)
    unpooled = g.out("MaxUnpool", g("Add", pooled, 1.0), places, [2, 3, 7, 6], kernel_shape=[2, 2], strides=[2, 2])
    g.shaped(unpooled, "in0")
    g.out("Col2Im", columns, [3, 4], [3, 1], pads=[1, 0, 1, 0])
    g.out("Col2Im", columns, [6, 9], [2, 2], strides=[2, 2], dilations=[1, 3], pads=[0, 1, 1, 1])
    for aligned in (0, 1):
        g.out("AffineGrid", g.input(2, 2, 3), [2, 3, 4, 5], align_corners=aligned)
    return g


VERSIONS = {
    resize: (13, 18, 19),
    grid_sample: (16, 20),
    pad_split_reshape: (13, 18, 19, NEWEST),
    reductions: (13, 18, 20),
    windows: (13, NEWEST),
    elementwise: (13, 24),
    layout: (14, NEWEST),
    regions: (16,),
    algebra: (17, NEWEST),
}
FAMILIES = {f"{family.__name__}-{opset}": family(opset) for family, opsets in VERSIONS.items() for opset in opsets}
FAMILIES |= {family.__name__: family() for family in (integers, recurrent, inverses, many_axes, odd_ends, direct_only)}
