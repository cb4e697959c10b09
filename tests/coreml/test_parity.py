"""A conversion that computes something else is an error, at the hop where it happens."""

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.targets.coreml.handoff import Picks
from stages.targets.coreml.rules import RULES
from tests.coreml.sketch import SETTINGS, Sketch
from tests.coreml.toolchains import call


def sigmoid():
    g = Sketch()
    g.out("Sigmoid", g.input(3, 4))
    return g


def test_a_wrong_rule_is_caught_and_named(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "Sigmoid", lambda node, build: build("Tanh", node.inputs[0]))
    with pytest.raises(
        UserError, match=r"ONNX graph computes something else.* after the rule for the Sigmoid node 'Sigmoid_0'"
    ):
        sigmoid().stage(tmp_path)


@pytest.mark.pipeline
@pytest.mark.parametrize(
    ("hop", "settings", "culprit"),
    [
        ("torch", {"toolchain": "coreml-torch"}, "the PyTorch module"),
        ("mil", {}, "the MIL program"),
        ("package", {}, "the saved package"),
        ("package", {"precision": "fp16"}, "the saved package"),
    ],
)
def test_a_wrong_converter_is_caught(tmp_path, hop, settings, culprit):
    settings = SETTINGS | settings
    sigmoid().stage(tmp_path, settings["toolchain"])
    with pytest.raises(UserError, match=f"{culprit}.* computes something else.*'t0_0'.* is off by"):
        call("convert_with_a_fault", tmp_path, settings, hop, toolchain=settings["toolchain"])


def test_only_a_tie_follows_the_sources_choice():
    picks, own = Picks([np.array([[1, 0]])], tolerance=1e-3), np.array([[0, 1]])
    assert picks.settle(np.array([[5.0001, 5, 0, 1, 2]]), own, 1).tolist() == [[1, 0]]
    assert picks.settle(np.array([[5.1, 5, 0, 1, 2]]), own, 1).tolist() == [[0, 1]]


@pytest.mark.pipeline
def test_a_map_of_probabilities_that_is_all_but_empty_passes(tmp_path):
    g = Sketch()
    g.out("Sigmoid", g.input(values=g.normal(8, 8) - 15))
    assert 0 < g.convert(tmp_path)["checks"]["the saved package"]["t0_0"]["max_abs_diff"] < 1e-6
