import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph.runtime import Session
from tests.quantize.building import artifact, build_targets, precisions, sqnr_db
from tests.quantize.networks import Net

SHAPE = [1, 8, 8, 8]
SAMPLES = np.random.default_rng(0).uniform(-1, 1, (12, *SHAPE)).astype("f4")


def fragile():
    """Six Convs. The third adds a huge offset that the fourth takes away, so what lies between cannot be rounded."""
    net, x = Net(SHAPE), "x"
    for _ in range(2):
        x = net.conv(x, 8, 8)
    x = net.Conv(net.Conv(x, np.eye(8).reshape(8, 8, 1, 1), [300.0] * 8), np.eye(8).reshape(8, 8, 1, 1), [-300.0] * 8)
    return net.model(net.conv(net.conv(x, 8, 8), 8, 8))


def kept(project, name):
    return [node for node, precision in precisions(project, name).items() if precision == "float"]


def test_it_keeps_only_what_the_figure_needs(project, capsys):
    goals = {"easy": {"sqnr_db": -10}, "hard": {"sqnr_db": 28}, "lower": {"max_abs_diff": 1.0, "cosine": 0.9}}
    build_targets(project, fragile(), SAMPLES, **{name: {"reach": goal} for name, goal in goals.items()})
    assert kept(project, "easy") == []
    assert kept(project, "hard") == kept(project, "lower") == ["Conv_2", "Conv_3"]

    explanation = project.read_json("artifacts/hard/layers.json")
    assert explanation["layers"][2]["reason"] == "needed to reach sqnr_db 28"
    real = sqnr_db(project.root / "data/m.onnx", artifact(project, "hard"), [{"x": x} for x in SAMPLES])
    assert real == pytest.approx(explanation["reach"]["metrics"]["sqnr_db"], abs=1) and real > 28
    assert "reach: 2 of 6 layers in float: sqnr_db" in capsys.readouterr().err


def test_a_figure_out_of_reach_is_an_error_that_gives_the_best(project):
    with pytest.raises(UserError, match=r"sqnr_db 90 cannot be reached.* best was sqnr_db [34]\d.*5 of 6 layers"):
        build_targets(project, fragile(), SAMPLES, t={"reach": {"sqnr_db": 90}})
    assert not artifact(project, "t").exists()


def test_a_tasks_metric_is_measured_through_the_tail_and_listed_nodes_stay(project):
    net = Net([1, 3, 8, 8])
    x = net.Relu(net.conv(net.Relu(net.conv("x", 3, 8, 3)), 8, 8, 3))
    model = net.model(net.Softmax(net.classify(x, 8)))
    target = {"reach": {"agreement": 100}, "keep_float": ["auto", "Conv_0"], "cut": {"outputs": [x]}}
    build_targets(project, model, settings={"task": {"type": "classification"}}, t=target)
    assert project.read_json("artifacts/t/layers.json")["reach"] == {"metrics": {"agreement": 100}, "samples": 5}
    assert kept(project, "t") == ["Conv_0"]
    assert Session(artifact(project, "t")).outputs == [x]
