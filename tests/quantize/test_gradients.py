"""Each rule of the backward pass, against a small nudge of the operator's input."""

import numpy as np
import pytest

from stages.lib.graph.nodes import constant
from stages.lib.graph.runtime import Session
from stages.lib.int8.gradients import Backward, input_gradient
from tests.quantize.networks import Net
from tests.support.models import prepared

OPERATORS = {
    "Conv": lambda n: n.conv("x", 4, 6, 3),
    "strided, grouped Conv": lambda n: n.conv("x", 4, 6, 3, 2, group=2),
    "dilated Conv": lambda n: n.conv("x", 4, 4, 3, dilations=[2, 1]),
    "Conv with auto_pad": lambda n: n.Conv("x", n.normal(3, 4, 2, 2), auto_pad="SAME_LOWER"),
    "ConvTranspose": lambda n: n.ConvTranspose("x", n.normal(4, 3, 3, 3), strides=[2, 2], pads=[1] * 4),
    "MaxPool": lambda n: n.MaxPool("x", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "AveragePool": lambda n: n.AveragePool("x", kernel_shape=[2, 2], strides=[2, 2]),
    "GlobalAveragePool": lambda n: n.GlobalAveragePool("x"),
    "Resize": lambda n: n.Resize("x", "", [1.0, 1, 2, 2]),
    "MatMul": lambda n: n.MatMul("x", n.normal(8, 5)),
    "Softmax": lambda n: n.Softmax("x", axis=1),
    "LayerNormalization": lambda n: n.LayerNormalization("x", n.normal(8), n.normal(8)),
    "InstanceNormalization": lambda n: n.InstanceNormalization("x", n.normal(4), n.normal(4)),
    "ReduceMean": lambda n: n.ReduceMean("x", axes=[1, -1]),
    "Slice": lambda n: n.Slice("x", [1], [6], [3], [2]),
    "Pad": lambda n: n.Pad("x", [0, 0, 1, 1, 0, 0, 1, 2], mode="reflect"),
    "Transpose": lambda n: n.Transpose("x", perm=[0, 2, 3, 1]),
    "Tanh": lambda n: n.Tanh("x"),
    "Sigmoid": lambda n: n.Sigmoid("x"),
    "Mul": lambda n: n.Mul("x", n.normal(4, 1, 1)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_gradient_predicts_the_effect_of_a_nudge(name):
    net, random = Net([1, 4, 6, 8]), np.random.default_rng(0)
    model = prepared(net.model(OPERATORS[name](net))).model
    (node,), session = model.graph, Session(model)
    x, nudge = random.standard_normal((2, *net.shape)).astype("f4")
    y, above, below = (session.run({"x": x + step * nudge}).popitem()[1] for step in (0, 1e-3, -1e-3))
    seed = ((above - below) / 2e-3).astype("f4")
    gradient = input_gradient(Backward(node, [x, *map(constant, node.inputs[1:])], [y], [seed], random), 0)
    assert np.sum(gradient * nudge) == pytest.approx(np.sum(seed**2), rel=0.02)
