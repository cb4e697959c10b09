"""A model that is fitted to another size gives what the same model gives when it is exported at that size."""

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph import io
from stages.lib.graph.interface import probe_feeds
from stages.lib.graph.runtime import Session
from stages.prepare.canonical import prepare
from stages.prepare.settings import PrepareSettings
from tests.support.models import parse, prepared
from tests.support.zoo import model_path

STEM = "a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)  b = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(a, v)"


def network(height, width, body, **constants):
    whole = {name: np.array(value) if isinstance(value, list) else value for name, value in constants.items()}
    return parse(
        f"g (float[1, 3, {height}, {width}] x) => (float y) {{ {STEM} {body} }}",
        w=(12, 3, 3, 3),
        v=(12, 12, 3, 3),
        **whole,
    )


def grid(height, width):
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).astype("f4")


def anchors_in_each_map(h, w):
    body = "r = Reshape(b, s)  t = Transpose<perm = [0, 1, 3, 4, 2]>(r)  m = Add(t, g)  y = Reshape(m, f)"
    cells = np.tile(grid(h // 4, w // 4) - 0.5, (1, 6, 1, 1, 1))
    return network(h, w, body, s=[1, 6, 2, h // 4, w // 4], g=cells, f=[1, -1, 2])


def levels_joined_first(h, w):
    body = "p = Reshape(a, s)  q = Reshape(b, s)  c = Concat<axis = -1>(p, q)  d = Add(c, g)  y = Mul(d, k)"
    cells = [grid(h // stride, w // stride).reshape(-1, 2).T + 0.5 for stride in (2, 4)]
    strides = np.repeat(np.float32([2, 4]), [each.shape[1] for each in cells])
    return network(h, w, body, s=[1, 6, 2, -1], g=np.hstack(cells), k=strides)


def pooled(h, w):
    body = f"p = AveragePool<kernel_shape = [{h // 4}, {w // 4}]>(b)  f = Reshape(p, s)  y = MatMul(f, d)"
    return network(h, w, body, s=[1, -1], d=(12, 5))


def pyramid(h, w):
    body = """p = GlobalAveragePool(b)  q = Resize(p, , k)  e = Expand(p, n)  c = Sum(b, q, e)
        u = Resize<mode = "linear">(c, , , s)  y = Concat<axis = 1>(a, u)"""
    return network(
        h, w, body, k=np.float32([1, 1, h // 4, w // 4]), s=[1, 12, h // 2, w // 2], n=[1, 12, h // 4, w // 4]
    )


def shuffled(h, w):
    body = "r = Reshape(b, s)  t = Transpose<perm = [0, 2, 1, 3, 4]>(r)  y = Reshape(t, f)"
    return network(h, w, body, s=[1, 2, 6, h // 4, w // 4], f=[1, -1, h // 4, w // 4])


def attending(h, w):
    body = """r = Reshape(b, s)  t = Transpose<perm = [0, 1, 3, 2]>(r)  m = MatMul(t, r)  n = Softmax(m)
        o = MatMul(r, n)  y = Reshape(o, f)"""
    return network(h, w, body, s=[1, 2, 6, h * w // 16], f=[1, 12, h // 4, w // 4])


def enlarged(h, w):
    body = f"t = ConvTranspose<strides = [2, 2], output_shape = [{h // 2}, {w // 2}]>(b, u)  y = Slice(t, s, e, n, k)"
    return network(h, w, body, u=(12, 2, 2, 2), s=[1, 0], e=[h // 2, w // 2], n=[2, 3], k=[2, 2])


@pytest.mark.parametrize("size", [[48, 48], [16, 40], [32, 24]])
@pytest.mark.parametrize(
    "make", [anchors_in_each_map, levels_joined_first, pooled, pyramid, shuffled, attending, enlarged]
)
def test_it_equals_an_export_at_that_size(make, size):
    fitted, native = prepared(make(32, 32), size=size), prepared(make(*size))
    assert fitted.interface == native.interface
    feeds = probe_feeds(native.interface)
    np.testing.assert_allclose(
        *(Session(each.model).run(feeds)["y"] for each in (fitted, native)), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize(
    ("body", "constants", "reason"),
    [
        ("f = Flatten(b)  y = MatMul(f, d)", {"d": (768, 4)}, "a dense layer with a weight for each place"),
        ("y = Add(b, p)", {"p": (1, 12, 8, 8)}, "position embedding"),
        ("y = Add(b, p)", {"p": grid(8, 8)[..., 0] / 8}, "normalised priors"),
        ("y = Conv(b, k)", {"k": (4, 12, 8, 8)}, "covers a whole map"),
        ("y = Div(b, n)", {"n": np.float32(32)}, "looks like the exported size"),
        ("y = ReduceSum(b, n)", {"n": [2, 3]}, "adds up a whole map"),
        ("y = Reshape(b, s)", {"s": [1, 12, 2, 4, 2, 4]}, "splits a map"),
        ("y = Slice(b, s, e, n)", {"s": [2], "e": [6], "n": [3]}, "takes the places from 2 to 6"),
        ("y = Gather<axis = 3>(b, i)", {"i": [7, 0]}, "picks fixed places"),
        ("y, i = TopK(b, k)", {"k": [3]}, "may hold the exported size"),
        ("u = Resize(b, , k)  y = Add(a, u)", {"k": np.float32([1, 1, 2, 2])}, "Try a multiple of 4"),
    ],
)
def test_what_holds_the_size_is_named(body, constants, reason):
    with pytest.raises(UserError, match=rf"exported at \[32, 32\].*{reason}.*Remove `size`"):
        prepared(network(32, 32, body, **constants), size=[42, 42])


@pytest.mark.zoo
def test_a_real_detector_fits_another_size_with_its_decoder():
    def run(name):
        settings = PrepareSettings(size=[416, 416], layout=None, channels=3, inputs={}, image_inputs=[], open_axes=[])
        found = prepare(io.load(model_path(name)), settings, name)
        return list(Session(found.model).run(probe_feeds(found.interface)).values())

    [rows], maps = run("yolov5n_320"), run("yolov5n_raw_416")
    raw = 1 / (1 + np.exp(-maps[0].reshape(3, 85, 52, 52).transpose(0, 2, 3, 1)))
    centres = (2 * raw[..., :2] - 0.5 + grid(52, 52)) * 8
    np.testing.assert_allclose(rows[0, : 3 * 52 * 52, :2], centres.reshape(-1, 2), atol=0.1)
