"""Random networks of real blocks, with planted faults so that the repairs fire, through all three INT8 runtimes."""

from dataclasses import replace

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.targets.quantize import modes
from stages.targets.quantize.backend import ONNX_RUNTIME
from stages.targets.quantize.costs import FOLDED
from stages.targets.quantize.finishing import unfold_stems
from stages.targets.quantize.layout import fold_stems
from tests.quantize.networks import Net
from tests.support.converted import build

pytestmark = pytest.mark.pipeline

SIDE, WIDTH, SAMPLES = 24, 16, 12
# In this network the stem is rescaled, and `reach` then keeps it in float.
STEM_SEED = 40
SECTIONS = ("quantize", "litert", "openvino")
# By seed, the runtimes that CI tries. `make test-slow` has all the others.
IN_CI = {1: SECTIONS, 4: SECTIONS, 5: ("openvino",), 6: ("quantize",), 7: ("litert",)}


class Blocks:
    """Each block takes and gives [1, WIDTH, SIDE / 2, SIDE / 2]."""

    def __init__(self, seed):
        self.net, self.random = Net([1, 3, SIDE, SIDE], seed), np.random.default_rng([seed, 1])

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def activation(self, x):
        net = self.net
        return self.pick(net.silu, net.silu, net.HardSwish, net.Relu, net.LeakyRelu, lambda x: net.Clip(x, 0.0, 6.0))(x)

    def narrowed(self, x, inputs, size, **window):
        """A Conv that may leave half of its channels narrow, and a depthwise Conv that amplifies them again."""
        net, gains = self.net, np.where(np.arange(WIDTH) % 2, *self.pick((1, 1), (12, 0.24), (4, 0.3)))
        gains = gains.reshape(-1, 1, 1, 1)
        x = net.Conv(x, net.normal(WIDTH, inputs, size, size, scale=(1.5 / inputs) ** 0.5 / size) * gains, **window)
        return net.Conv(self.activation(x), net.normal(WIDTH, 1, 3, 3, scale=0.4) / gains, group=WIDTH, pads=[1] * 4)

    def stem(self):
        size, pads = self.pick((3, [1] * 4), (3, [0, 0, 1, 1]), (6, [2] * 4), (7, [3] * 4))
        return self.narrowed("x", 3, size, strides=[2, 2], pads=pads)

    def inverted_residual(self, x):
        return self.net.Add(x, self.net.conv(self.activation(self.narrowed(x, WIDTH, 1)), WIDTH, WIDTH))

    def squeeze_and_excite(self, x):
        net = self.net
        pooled = self.pick(net.GlobalAveragePool, lambda x: net.ReduceMean(x, axes=[2, 3]))(x)
        gate = net.conv(net.Relu(net.conv(pooled, WIDTH, 4)), 4, WIDTH)
        return net.Mul(x, self.pick(net.Sigmoid, net.HardSigmoid)(gate))

    def shuffle(self, x):
        net, half, side = self.net, WIDTH // 2, SIDE // 2
        kept, changed = net.Split(x, axis=1, results=2)
        x = net.Concat(kept, self.activation(net.norm(net.conv(changed, half, half, 3), half)), axis=1)
        x = net.Transpose(net.Reshape(x, [1, 2, half, side, side]), perm=[0, 2, 1, 3, 4])
        return net.Reshape(x, [1, WIDTH, side, side])

    def attention(self, x):
        net = self.net
        rows = net.Transpose(net.Reshape(x, [1, WIDTH, -1]), perm=[0, 2, 1])
        normal = net.LayerNormalization(rows, np.ones(WIDTH), np.zeros(WIDTH))
        query, key, value = (net.linear(normal, WIDTH, WIDTH) for _ in range(3))
        weights = net.Softmax(net.Div(net.MatMul(query, net.Transpose(key, perm=[0, 2, 1])), 4.0))
        rows = net.Transpose(net.Add(rows, net.linear(net.MatMul(weights, value), WIDTH, WIDTH)), perm=[0, 2, 1])
        return net.Reshape(rows, [1, WIDTH, SIDE // 2, SIDE // 2])

    def pyramid(self, x):
        net = self.net
        coarse = self.activation(net.conv(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), WIDTH, WIDTH, 3))
        fine = net.Resize(coarse, "", [1.0, 1, 2, 2], mode=self.pick("nearest", "linear"))
        return net.conv(net.Concat(x, fine, axis=1), 2 * WIDTH, WIDTH)

    def outliers(self, x):
        """A few places hold huge values, which the layer after them takes away again."""
        spikes, weights = np.zeros((1, 1, SIDE // 2, SIDE // 2)), self.net.normal(WIDTH, WIDTH, 1, 1, scale=0.3)
        spikes[..., ::4, ::4] = 200
        return self.net.Conv(self.net.Add(x, spikes), weights - weights.mean(axis=1, keepdims=True))

    def decoder(self, x):
        net = self.net
        bins = net.Transpose(net.Reshape(net.conv(x, WIDTH, 32), [1, 4, 8, -1]), perm=[0, 2, 1, 3])
        boxes = net.Reshape(net.Conv(net.Softmax(bins, axis=1), np.arange(8.0).reshape(1, 8, 1, 1)), [1, 4, -1])
        scores = net.Sigmoid(net.Reshape(net.conv(x, WIDTH, 20), [1, 20, -1]))
        return net.Concat(net.Mul(boxes, 40.0), scores, axis=1)

    def model(self):
        net, x = self.net, self.stem()
        blocks = self.inverted_residual, self.squeeze_and_excite, self.shuffle, self.attention, self.pyramid
        for _ in range(self.random.integers(2, 5)):
            x = self.pick(*blocks, self.outliers)(x)
        x = self.activation(net.conv(x, WIDTH, WIDTH, 3))
        return net.model(self.pick(self.decoder, lambda x: net.classify(x, WIDTH), lambda x: net.conv(x, WIDTH, 3))(x))


def random_project(project, seed):
    """With a target of each section's name."""
    blocks = Blocks(seed)
    model, random = blocks.model(), blocks.random
    (project.root / "data/samples").mkdir()
    for index in range(SAMPLES):
        np.save(project.root / f"data/samples/{index}.npy", random.uniform(-1, 1, (1, 3, SIDE, SIDE)).astype("f4"))
    kept = [node.name for node in model.graph.node if seed % 2 and random.random() < 0.1]
    targets = {section: {section: {"model": "m", "keep_float": kept}} for section in SECTIONS}
    reach = (None, {"sqnr_db": 36}, {"sqnr_db": 25})[seed % 3]
    targets["quantize"]["quantize"] |= {"keep_float": ["auto", *kept], "reach": reach}
    entry = {"onnx": project.add_model("data/m.onnx", model), "images": "data/samples", "holdout": "data/samples"}
    project.write_params({"models": {"m": entry}} | targets)
    return project


def cases():
    for seed in range(30):
        if quick := IN_CI.get(seed, ()):
            yield pytest.param(seed, quick, id=f"{seed}-{'-'.join(quick)}")
        if rest := tuple(section for section in SECTIONS if section not in quick):
            yield pytest.param(seed, rest, id=f"{seed}-{'-'.join(rest)}", marks=pytest.mark.slow)


@pytest.mark.parametrize(("seed", "sections"), list(cases()))
def test_each_saved_file_is_as_accurate_as_its_simulation(project, seed, sections):
    random_project(project, seed)
    for section in sections:
        build(project, section, stages=["{}"], upstream=section == sections[0])
        *_, saved = project.read_json(f"build/{section}/{section}/parity.json")["checks"].values()
        assert all(row["error"] <= row["limit"] and row["sqnr_db"] > 12 for row in saved.values())


def test_a_stem_that_gets_its_old_weights_back_is_refused_and_the_pass_is_named(project, monkeypatch):
    """A pass that keeps a copy of weights undoes whatever rescaled them since."""
    copies = {}

    def fold_and_copy(editor):
        fold_stems(editor)
        copies.update({node.name: node.inputs[1].const_value.numpy() for node in editor.graph if FOLDED.of(node)})

    def unfold_the_copy(editor):
        for node in editor.graph:
            if FOLDED.of(node) and node.name in editor.floats:
                editor.set_input(node, 1, copies[node.name])
        unfold_stems(editor)

    faulty = replace(
        ONNX_RUNTIME,
        passes=[fold_and_copy if each is fold_stems else each for each in ONNX_RUNTIME.passes],
        finishing=[unfold_the_copy if each is unfold_stems else each for each in ONNX_RUNTIME.finishing],
    )
    monkeypatch.setattr(modes, "ONNX_RUNTIME", faulty)
    with pytest.raises(UserError, match=r"something else than the simulation.* after the pass unfold_the_copy\."):
        build(random_project(project, STEM_SEED), "quantize", stages=["{}"])
    assert not (project.root / "artifacts/quantize").exists()
