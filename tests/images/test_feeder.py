import hashlib
import io
from typing import get_args, get_type_hints

import numpy as np
import pytest
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.declare.preprocess import Preprocess
from stages.lib.samples.decode import BadSample
from stages.lib.samples.feeder import Feeder
from stages.lib.samples.functions import load_function
from stages.lib.samples.preprocessing import fit

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)
WEIGHT = {"name": "w", "dtype": "float64", "shape": [1]}


def preprocess(**keys):
    return Preprocess(**keys)


def interface(layout="nchw", dtype="float32", batch=1, channels=3, more=()):
    sides = {"n": batch, "c": channels, "h": 20, "w": 40}
    image = {"name": "x", "layout": layout, "size": [20, 40], "channels": channels, "dtype": dtype}
    inputs = [{"name": "x", "dtype": dtype, "shape": [sides[axis] for axis in layout]}, *more]
    return {"inputs": inputs, "batch": batch, "images": [image]}


def npz(**arrays):
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def test_colour_order_and_normalisation():
    feeder = Feeder(interface(), preprocess(color="bgr", mean=[1, 2, 3], std=[4, 5, 6]))
    expected = ((PIXELS[..., ::-1] - np.array([1, 2, 3])) / [4, 5, 6]).transpose(2, 0, 1)[None]
    np.testing.assert_allclose(feeder.from_pixels({"x": PIXELS}).feeds["x"], expected, rtol=1e-6)


def test_gray_is_luma():
    found = Feeder(interface(channels=1), preprocess(color="gray", std=1)).from_pixels({"x": PIXELS}).feeds["x"]
    np.testing.assert_allclose(found[0, 0], PIXELS @ [0.299, 0.587, 0.114], atol=0.51)


def test_an_integer_input_takes_the_pixels_and_a_fixed_batch_is_filled():
    feeder = Feeder(interface("nhwc", "uint8", batch=3, more=[WEIGHT | {"value": [0.5]}]), preprocess())
    feeds = feeder.from_pixels({"x": PIXELS}).feeds
    np.testing.assert_array_equal(feeds["x"], [PIXELS] * 3, strict=True)
    np.testing.assert_array_equal(feeds["w"], [0.5], strict=True)


@pytest.mark.parametrize(("align", "top"), [("center", 10), ("top-left", 0)])
def test_letterbox_pads_and_maps_boxes_back(align, top):
    large = PIXELS.repeat(2, 0).repeat(2, 1)
    fitted, geometry = fit(large, [40, 40], preprocess(resize="letterbox", align=align, pad=7, interpolation="area"))
    np.testing.assert_array_equal(fitted[top : top + 20], PIXELS)
    assert (np.delete(fitted, slice(top, top + 20), axis=0) == 7).all()
    assert geometry.to_source(np.array([[5.0, top + 5, 50, top + 10]])).tolist() == [[10, 10, 80, 20]]
    assert geometry.to_input(np.array([[10.0, 10, 80, 20]])).tolist() == [[5, top + 5, 40, top + 10]]


@pytest.mark.parametrize(
    ("size", "scaled", "corner"),
    [((375, 500), (256, 341), (16, 58)), ((500, 334), (383, 256), (80, 16)), ((301, 300), (256, 256), (16, 16))],
)
def test_crop_rounds_as_torchvision_does(size, scaled, corner):
    """The figures are those of its Resize(256) and CenterCrop(224)."""
    _, geometry = fit(np.zeros((*size, 3), np.uint8), [224, 224], preprocess(resize="crop", short_side=256))
    assert np.multiply(size, geometry.scale[::-1]) == pytest.approx(scaled)
    assert geometry.offset == (-corner[1], -corner[0])


def test_crop_scales_the_short_side_and_takes_the_middle():
    fitted, _ = fit(PIXELS, [8, 8], preprocess(resize="crop", short_side=10, interpolation="pil-bicubic"))
    expected = Image.fromarray(PIXELS).resize((20, 10), Image.Resampling.BICUBIC).crop((6, 1, 14, 9))
    np.testing.assert_array_equal(fitted, expected)
    assert fit(PIXELS, [30, 8], preprocess(resize="crop"))[0].shape == (30, 8, 3)
    with pytest.raises(UserError, match="Make it at least 12"):
        fit(PIXELS, [12, 12], preprocess(resize="crop", short_side=10))


def test_each_interpolation_is_a_filter_of_its_own():
    names = get_args(get_type_hints(Preprocess)["interpolation"])
    assert len({fit(PIXELS, [7, 9], preprocess(interpolation=name))[0].tobytes() for name in names}) == len(names) == 8


@pytest.mark.parametrize(
    ("graph", "keys", "expected"),
    [
        (interface(more=[WEIGHT]), {}, r"the input 'w' \(float64 \[1\]\) has no value"),
        (interface(channels=1), {}, "`color: gray`"),
        (interface(dtype="uint8"), {"mean": 114}, "Remove `mean` and `std`"),
        (interface() | {"images": []}, {}, "no single input takes an image"),
    ],
)
def test_settings_that_do_not_fit_the_graph_are_named(graph, keys, expected):
    with pytest.raises(UserError, match=expected):
        Feeder(graph, preprocess(**keys)).from_pixels({"x" if graph["images"] else "": PIXELS})


def test_arrays_serve_inputs_by_name():
    feeder = Feeder(interface(more=[WEIGHT]), preprocess())
    feeds = feeder.from_arrays(npz(x=np.ones((3, 20, 40)), w=2)).feeds
    assert (feeds["x"].shape, feeds["x"].dtype, feeds["w"].tolist()) == ((1, 3, 20, 40), np.float32, [2])
    with pytest.raises(BadSample, match="no array for the input 'w'"):
        feeder.from_arrays(npz(x=np.ones((3, 20, 40))))
    with pytest.raises(BadSample, match=r"shape \[20, 40, 3\], and the input 'x' takes \[1, 3, 20, 40\]"):
        feeder.from_arrays(npz(x=PIXELS, w=2))


def users_feeder(folder, code):
    (folder / "mine.py").write_text(code)
    planned = {"mine.py": {"path": str(folder / "mine.py"), "sha256": hashlib.sha256(code.encode()).hexdigest()}}
    return Feeder(interface(), preprocess(function="data/mine.py:feed"), load_function("mine.py:feed", planned))


def test_a_users_function_does_the_preprocessing(tmp_path):
    feeder = users_feeder(tmp_path, "def feed(image):\n    return image.transpose(2, 0, 1) * 2.0\n")
    np.testing.assert_array_equal(feeder.from_pixels({"x": PIXELS}).feeds["x"][0], PIXELS.transpose(2, 0, 1) * 2.0)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("def feed(image):\n    return 1 / 0\n", r"mine\.py:2: ZeroDivisionError"),
        ("def feed(image):\n    return image\n", "returns does not fit: it has the shape"),
        ("def feed(image):\n    pass\n", "not an array"),
        ("def fed(image): pass\n", "Did you mean 'fed'"),
        ("import torchvisionn\n", r"mine\.py:1: .*the packages of the toolchain"),
    ],
)
def test_a_fault_in_a_users_function_is_one_message(tmp_path, code, expected):
    with pytest.raises(UserError, match=expected):
        users_feeder(tmp_path, code).from_pixels({"x": PIXELS})
