"""`open_axes`: an ONNX artifact takes sizes that it was not built at, and is as accurate there."""

import numpy as np
import onnx
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph.difference import Difference
from stages.lib.graph.runtime import Session
from stages.lib.graph.session import Chain
from stages.targets.quantize import build as quantize_stage
from tests.support.models import classifier, parse

ALL = ["batch", "height", "width"]


def detector():
    """With all that tempts a recipe to fix a shape: a strided stem, a Resize, and shapes that the graph computes."""
    return parse(
        """g (float[n, 3, h, w] image) => (float[n, cells, 16] rows, float[n, 16] pooled) {
            a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (image, w1)
            b = Relu(a)
            c = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (b, w2)
            d = Resize(c, "", scales)
            e = Add(b, d)
            [head] f = Conv(e, w3)
            batch = Shape <end = 1> (f)
            target = Concat <axis = 0> (batch, rest)
            g = Reshape(f, target)
            i = Transpose <perm = [0, 2, 1]> (g)
            sizes = Shape <start = 3> (image)
            width = Cast <to = 1> (sizes)
            rows = Mul(i, width)
            pooled = ReduceMean <axes = [2, 3], keepdims = 0> (f)
        }""",
        w1=(16, 3, 3, 3),
        w2=(16, 16, 3, 3),
        w3=(16, 16, 1, 1),
        scales=np.float32([1, 1, 2, 2]),
        rest=np.int64([16, -1]),
    )


def set_up(project, axes, model=None, section="quantize", **target):
    entry = {"onnx": project.add_model("data/m.onnx", model or detector()), "open_axes": axes}
    entry |= {"images": project.add_images("data/images", 10), "preprocess": {"size": [16, 16]}}
    project.write_params({"models": {"m": entry}, section: {"t": {"model": "m"} | target}})


def input_dims(project, file="model.onnx"):
    dims = onnx.load(project.root / "artifacts/t" / file).graph.input[0].type.tensor_type.shape.dim
    return [dim.dim_param or dim.dim_value for dim in dims]


@pytest.mark.parametrize(
    ("section", "target"),
    [
        ("quantize", {}),
        ("quantize", {"method": "minmax", "keep_float": []}),
        ("quantize", {"mode": "fp16"}),
        ("quantize", {"cut": {"outputs": ["head"]}}),
        ("cut", {"cut": {"inputs": ["b"], "outputs": ["head"]}}),
    ],
)
def test_an_artifact_is_accurate_at_another_batch_and_size(project, section, target):
    set_up(project, ALL, section=section, **target)
    project.build()

    folder = project.root / "artifacts/t"
    feeds = {"image": np.random.default_rng(0).uniform(0.1, 0.5, (3, 3, 24, 40)).astype("f4")}
    outputs = Chain.load(folder).run(Session(folder / "model.onnx"), feeds)
    for name, expected in Session(project.root / "data/m.onnx").run(feeds).items():
        assert Difference().add(expected, outputs[name]).sqnr_db > 20
    assert input_dims(project, "head.onnx" if section == "cut" else "model.onnx") == ["n", 3, "h", "w"]
    assert not any(b"typically" in file.read_bytes() for file in folder.iterdir())
    assert project.read_json("artifacts/t/provenance.json")["open_axes"] == ALL


def test_the_automatic_cut_is_the_same_with_open_axes(project):
    text = "g (float[n, 3, h, w] image) => (float[n, 4, h, w] y) { scaled = Mul(image, two)  y = Conv(scaled, w) }"
    set_up(project, ALL, parse(text, two=np.float32(2), w=(4, 3, 1, 1)), "cut", cut={"inputs": "auto"})
    project.build()
    assert project.read_json("artifacts/t/provenance.json")["cut"]["inputs"] == ["scaled"]


def test_the_work_is_counted_at_the_size_of_the_samples(project):
    counts = []
    for axes in ([], ALL):
        set_up(project, axes, method="minmax", keep_float=[])
        project.build()
        counts.append([row["multiplications"] for row in project.read_json("artifacts/t/layers.json")["layers"]])
    assert sorted(counts[0]) == sorted(counts[1])


@pytest.mark.parametrize(
    ("axes", "dims", "fixed"),
    [([], [1, 3, 16, 16], "batch, height, width"), (["batch"], ["n", 3, 16, 16], "height, width")],
)
def test_the_build_says_which_axes_it_fixes(project, capsys, axes, dims, fixed):
    set_up(project, axes, section="cut")
    project.build()
    assert input_dims(project) == dims
    assert f"({fixed}) are now fixed" in capsys.readouterr().err


def test_a_target_that_cannot_keep_them_open_says_so(project, capsys):
    set_up(project, ALL, section="coreml")
    project.run_stages()
    assert "`open_axes` is for ONNX artifacts, so t gets fixed shapes" in capsys.readouterr().err


def test_an_axis_that_the_source_fixes_cannot_be_opened(project):
    set_up(project, ["batch"], classifier())
    with pytest.raises(UserError, match=r"the batch is already fixed in data/m\.onnx"):
        project.build()


def test_a_source_that_only_claims_an_open_axis_is_refused(project):
    text = "g (float[n, 3, 16, 16] image) => (float[n, 768] y) { y = Reshape(image, flat) }"
    set_up(project, ["batch"], parse(text, flat=np.int64([1, 768])), section="cut")
    with pytest.raises(UserError, match="ran at no other size"):
        project.build()


def test_a_recipe_that_fixes_a_shape_is_caught(project, monkeypatch):
    def fixing(model, interface):
        model.graph.inputs[0].shape = type(model.graph.inputs[0].shape)([1, 3, 16, 16])

    monkeypatch.setattr(quantize_stage, "restore_axis_names", fixing)
    set_up(project, ALL)
    with pytest.raises(UserError, match="does not keep `open_axes` open"):
        project.build()
