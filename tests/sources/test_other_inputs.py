"""Inputs that are no image: a range, a state that is fed back, a fixed value, and a constant that is none of these."""

import runpy

import numpy as np
import onnx
import pytest
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.graph.difference import Difference
from stages.lib.graph.runtime import Session
from tests.export.building import exported, manifest, results, run_py
from tests.support.converted import SECTIONS, build, tiny_project
from tests.support.models import parse

pytestmark = pytest.mark.pipeline

PADDED = "Conv <pads = [1, 1, 1, 1]>"


def with_strength():
    text = f"""g (float[1, 3, 16, 16] image, float[1] strength) => (float[1, 3, 16, 16] y) {{
        a = {PADDED} (image, w1)  b = Relu(a)  c = Mul(b, strength)  d = {PADDED} (c, w2)  e = Relu(d)
        y = {PADDED} (e, w3) }}"""
    return parse(text, w1=(32, 3, 3, 3), w2=(32, 32, 3, 3), w3=(3, 32, 3, 3))


def with_state():
    """The state grows for several frames."""
    text = f"""g (float[1, 3, 16, 16] image, float[1, 32, 16, 16] state_in)
        => (float[1, 3, 16, 16] y, float[1, 32, 16, 16] state_out) {{
        a = {PADDED} (image, w1)  b = Relu(a)  c = Mul(state_in, kept)  state_out = Add(b, c)
        d = {PADDED} (state_out, w2)  e = Relu(d)  y = {PADDED} (e, w3) }}"""
    return parse(text, w1=(32, 3, 3, 3), w2=(32, 32, 3, 3), w3=(3, 32, 3, 3), kept=np.float32(0.8))


def built(project, model, section="quantize", **inputs):
    holdout = project.add_images("data/val", 12, (16, 16), seed=1)
    tiny_project(project, section, {"t": {}}, model, inputs=inputs, holdout=holdout)
    build(project, section, stages=("{}", SECTIONS[section]))
    return project.metrics("t")


def failures(project):
    return [each.message for each in project.verdict("t").notices if each.fails]


def frames(project):
    for file in sorted((project.root / "data/val").iterdir()):
        yield np.asarray(Image.open(file), "f4").transpose(2, 0, 1)[None] / 255


def sessions(project):
    return Session(project.root / "data/m.onnx"), Session(project.root / "artifacts/t/model.onnx")


@pytest.mark.parametrize("section", SECTIONS)
def test_a_constant_that_reaches_rounded_tensors_fails_and_a_range_passes(project, section):
    built(project, with_strength(), section, strength=1)
    assert any("inputs.strength" in message for message in failures(project))
    assert built(project, with_strength(), section, strength={"range": [0.5, 4]})["sqnr_db"] > 28
    assert not failures(project)


def test_the_artifact_holds_at_both_ends_of_a_range_and_the_export_takes_values_in_it(project):
    built(project, with_strength(), strength={"range": [0.5, 4]})
    for strength in (0.5, 4):
        difference = Difference()
        for frame in frames(project):
            feeds = {"image": frame, "strength": np.array([strength], "f4")}
            difference.add(*(each.run(feeds)["y"] for each in sessions(project)))
        assert difference.sqnr_db > 20
    folder, photo = exported(project, "t", forced=False), project.root / "data/val/0000.png"
    assert results(folder, photo, "--input", "strength=1") != results(folder, photo, "--input", "strength=4")
    assert "from 0.5 to 4" in run_py(folder, photo, "--input", "strength=5", status=1).stderr


def test_a_fixed_input_is_built_in(project):
    assert built(project, with_strength(), strength={"fixed": 3})["sqnr_db"] > 28 and not failures(project)
    assert [each.name for each in onnx.load(project.root / "artifacts/t/model.onnx").graph.input] == ["image"]
    frame, (source, artifact), difference = next(frames(project)), sessions(project), Difference()
    difference.add(
        source.run({"image": frame, "strength": np.array([3], "f4")})["y"], artifact.run({"image": frame})["y"]
    )
    assert difference.sqnr_db > 25


@pytest.mark.parametrize("section", ["litert", "openvino"])
def test_a_state_is_calibrated_as_it_grows(project, section):
    assert built(project, with_state(), section, state_in={"from": "state_out"})["sqnr_db"] > 25
    assert not failures(project)


def test_a_state_is_scored_as_an_application_feeds_it_back_and_the_export_keeps_it(project):
    reported = built(project, with_state(), state_in={"from": "state_out"})["sqnr_db"]
    models, differences = sessions(project), {"y": Difference(), "state_out": Difference()}
    outputs = [{"state_out": np.zeros((1, 32, 16, 16), "f4")}] * 2
    for frame in frames(project):
        outputs = [
            m.run({"image": frame, "state_in": last["state_out"]}) for m, last in zip(models, outputs, strict=True)
        ]
        for name, difference in differences.items():
            difference.add(*(each[name] for each in outputs))
    assert reported == pytest.approx(min(each.sqnr_db for each in differences.values()), abs=0.1) and reported > 25

    folder, photo = exported(project, "t", forced=False), project.root / "data/val/0000.png"
    run_py(folder, "--check")
    assert any("state_out" in step for step in manifest(folder)["preprocess"]["steps"])
    model = runpy.run_path(str(folder / "run.py"))["load"]()
    first, second = model(photo), model(photo)
    model.reset()
    assert model(photo) == first != second


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"from": "state_ot"}, "Did you mean 'state_out'"),
        ({"from": "y"}, "state_in"),
        ({"range": [2, 1]}, "a lowest value and then a higher one"),
        ({"range": 1}, r"expected \{range: \[LOW, HIGH\]\}"),
        ({"fixed": [1, 2, 3]}, "does not fit"),
    ],
)
def test_a_mistake_is_named(project, setting, message):
    with pytest.raises(UserError, match=message):
        built(project, with_state(), state_in=setting)
