"""What cannot be converted is listed at once, with a way past it."""

import re

import numpy as np
import pytest
from ruamel.yaml import YAML

from stages.lib.declare.errors import UserError
from stages.lib.step.job import Job
from stages.targets.coreml import stage_in
from tests.coreml.building import tiny_project
from tests.support.models import parse

START = "g (float[1, 3, 8, 8] image) => ({outputs}) {{ [conv] a = Conv(image, w) \n {body} }}"


def first_step(project, outputs, body, target=None, **weights):
    model = parse(START.format(outputs=outputs, body=body), w=(4, 3, 1, 1), **weights)
    tiny_project(project, {"a": target or {}}, model).run_stages("plan@m", "prepare@m")
    with project.scratch() as scratch:
        stage_in.main(Job.load(project.root / "build/config/coreml/a.json", scratch))


def refusal(project, *model, **settings):
    with pytest.raises(UserError) as raised:
        first_step(project, *model, **settings)
    return str(raised.value)


def advised_cut(message):
    return YAML(typ="safe").load(re.search(r"`(cut: .*?)` leaves", message)[1])


def test_every_op_is_listed_with_its_nodes_and_the_advised_cut_works(project):
    model = (
        "float[1, 4] y, float[1, 4] z, int64[4, ?] places",
        "b = Relu(a) \n c = Sigmoid(b) \n [one] y = Det(c) \n [two] z = Det(b) \n [find] places = NonZero(c)",
    )
    message = refusal(project, *model)
    assert "Det (edgekiln has no conversion for it): one, two" in message
    assert "NonZero (its output's shape depends on the data): find" in message
    first_step(project, *model, advised_cut(message))


def test_control_flow_is_named_and_cut_off(project):
    branches = "then_branch = t () => (float[1, 4, 8, 8] p) { p = Relu(a) }, "
    branches += "else_branch = e () => (float[1, 4, 8, 8] q) { q = Neg(a) }"
    body = f"m = ReduceMean <keepdims = 0> (a) \n big = Greater(m, zero) \n [choose] y = If <{branches}> (big)"
    model, weights = ("float[1, 4, 8, 8] y", body), {"zero": np.float32(0)}
    message = refusal(project, *model, {"toolchain": "coreml-torch"}, **weights)
    assert "If (control flow): choose" in message
    first_step(project, *model, advised_cut(message), **weights)


def test_a_detectors_nms_is_left_to_the_automatic_cut(project):
    body = """b = Reshape(a, rows) \n boxes = Transpose <perm = [0, 2, 1]> (b) \n scores = Sigmoid(b)
        [nms] y = NonMaxSuppression(boxes, scores, most)"""
    model, weights = ("int64[?, 3] y", body), {"rows": np.array([1, 4, 64]), "most": np.array([5])}
    message = refusal(project, *model, **weights)
    assert advised_cut(message) == {"cut": {"outputs": "auto"}}
    first_step(project, *model, advised_cut(message), **weights)


def test_the_other_toolchain_is_named_where_it_helps(project):
    model = ("float[1, 4, 8, 8] y", "y = Sinh(a)")
    assert "`toolchain: coreml` converts all of these" in refusal(project, *model, {"toolchain": "coreml-torch"})
    first_step(project, *model)
