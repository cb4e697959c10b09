"""Fits each runtime's table of costs, stages/targets/NAME/costs.json, to timings on this machine.

Small random networks of the usual blocks go through the real back end: in float, in integers, and in a mix of both.
Non-negative least squares then finds the rates that explain their times with the least relative error. Every fifth
network is first left out of the fit, to show how well the table predicts others.
"""

import argparse
import importlib
import itertools
import json
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.common import REPOSITORY, print_table
from benchmarks.int8.runtimes import BACKENDS, TITLES, load, repeating, timings, write
from stages.lib.graph import layers
from stages.lib.graph.builder import Editor
from stages.lib.graph.nodes import name_of
from stages.lib.graph.runtime import Session
from stages.lib.int8.calibration import measure_channels
from stages.lib.int8.draft import Floats
from stages.lib.int8.equalization import scale
from stages.lib.int8.factors import watched
from stages.lib.int8.quantize import Quantized, drafted
from stages.lib.int8.recipe import Recipe
from stages.lib.int8.spans import find_spans, is_in_gate
from tests.quantize.building import Noise, calibrated
from tests.quantize.networks import Net, mobile
from tests.support.models import prepared

LAYERS = ("pointwise", "pointwise", "dense", "depthwise 1", "depthwise 3", "depthwise 5", "grouped", "product")
ACTIVATIONS = ("none", "Relu", "Relu", "silu", "silu", "HardSwish", "HardSwish", "LeakyRelu", "Gelu", "Sigmoid")
EXTRAS = ("none", "none", "Add", "excite", "Concat", "MaxPool", "Slice", "Mul", "Relu")
# These would change the shapes by the table that is being fitted, or take time and change no cost.
SKIPPED_PASSES = ("pad_channels", "equalize", "smooth")
OVERHEAD = "runtime", "calls"

Timing = tuple[Counter[tuple[str, str]], float]
"""The amounts of work, and the nanoseconds that they took."""


def network(seed: int) -> onnx.ModelProto:
    """Two first Convs, one random block four times, and a small classifier."""
    random = np.random.default_rng(seed)
    layer, activation, extra = (random.choice(each) for each in (LAYERS, ACTIVATIONS, EXTRAS))
    step = 8 if layer == "grouped" else int(random.choice([16, 16, 16, 16, 8, 8, 4, 2]))
    widest = {"dense": 192, "grouped": 256, "pointwise": 256, "product": 256}.get(layer, 1024)
    width = math.ceil(2 ** random.uniform(3, np.log2(widest)) / step) * step
    side = max(round(math.sqrt(2 ** random.uniform(12, 18 if widest > 256 or width < 48 else 16) / width)), 4)
    first, (stride, window) = int(random.choice([16, 16, 32])), [(2, 3), (2, 3), (2, 6), (1, 3)][random.integers(4)]
    net, wide = Net([1, 3, side * stride, side * stride], seed), width * int(random.choice([1, 2, 4]))

    def activate(x: str) -> str:
        return x if activation == "none" else getattr(net, activation)(x)

    def block(x: str) -> str:
        if layer == "product":
            rows = net.LayerNormalization(net.Transpose(x, perm=[0, 2, 3, 1]), np.ones(width), np.zeros(width))
            rows = net.linear(activate(net.linear(rows, width, wide)), wide, width)
            return net.Transpose(rows, perm=[0, 3, 1, 2])
        if layer == "pointwise":
            return net.conv(activate(net.conv(x, width, wide)), wide, width)
        size = int(layer[-1]) if layer.startswith("depthwise") else 3
        return activate(net.conv(x, width, width, size, group={"dense": 1, "grouped": width // 8}.get(layer, width)))

    x = net.conv(net.Relu(net.conv("x", 3, first, window, stride)), first, width)
    for _ in range(4):
        y = block(net.Relu(x) if extra == "Relu" else x)
        if extra == "excite":
            gate = net.conv(net.Relu(net.conv(net.GlobalAveragePool(y), width, width // 4)), width // 4, width)
            y = net.Mul(y, net.Sigmoid(gate))
        elif extra in ("Add", "Relu", "Mul"):
            y = net.Mul(x, net.Clip(y, -1.0, 1.0)) if extra == "Mul" else net.Add(x, y)
        elif extra in ("Concat", "Slice"):
            y = net.Concat(x, y, axis=1)
            y = (
                net.conv(y, 2 * width, width)
                if extra == "Concat"
                else net.Slice(y, [width // 2], [width * 3 // 2], [1])
            )
        elif extra == "MaxPool":
            y = net.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4)
        x = y
    x = net.Flatten(net.GlobalAveragePool(net.conv(x, width, 16)))
    return net.model(net.Gemm(x, net.normal(16, 10)), opset=20)


@cache
def _pacer() -> tuple[Callable[[], object], float]:
    """A fixed piece of work, and its least time. Beside a network, it shows how far the machine is slowed just then."""
    source = prepared(mobile(64, 16)).model
    call = partial(Session(source).run, Noise(source)[0])
    return call, min(timings([call], seconds=2)[0])


def measure(section: str, seed: int) -> Iterator[Timing]:
    source = prepared(network(seed)).model
    calibration, backend = replace(calibrated(source, 1), layouts={"x": "nchw"}), BACKENDS[section]
    passes = [each for each in backend.passes if each.__name__ not in SKIPPED_PASSES]
    draft = drafted(source, Recipe(), calibration, replace(backend, passes=passes))
    if seed % 2 and not backend.scales_anywhere:
        editor = Editor(draft.model, draft.reasons)
        spans = [span for span in find_spans(editor) if span.gates]
        channels = measure_channels(draft.model, watched(spans), calibration)
        for span in spans:
            scale(editor, span, np.linspace(1, 2, span.size), channels)
        draft.refresh()
    nodes, random = list(draft.model.graph), np.random.default_rng(seed)
    # A layer goes to float together with the nodes up to the next one.
    in_float = (
        random.random(len(nodes) + 1)[np.cumsum([layers.has_weights(n) and not is_in_gate(n) for n in nodes])] < 0.5
    )
    choices = [Floats(frozenset(map(name_of, each))) for each in (nodes, (), itertools.compress(nodes, in_float))]
    with tempfile.TemporaryDirectory() as folder:
        results = (Quantized(draft, floats, {}, lambda _: None) for floats in choices)
        folders = [write(section, source, each, calibration, Path(folder, str(i))) for i, each in enumerate(results)]
        calls = [repeating(load(section, each), calibration.inputs(0)) for each in folders]
        *times, paces = timings([*calls, _pacer()[0]], seconds=0)
    costs = backend.costs(draft.model.graph)
    for floats, taken in zip(choices, times, strict=True):
        seconds = np.median(np.divide(taken, paces)) * _pacer()[1]
        yield costs.amounts(draft.integer_nodes(floats.kept)) + Counter([OVERHEAD]), seconds * 1e9


def fit(timed: Sequence[Timing]) -> dict[tuple[str, str], float]:
    keys = sorted({key for amounts, _ in timed for key in amounts})
    rows = np.array([[amounts[key] / time for key in keys] for amounts, time in timed])
    sizes = np.linalg.norm(rows, axis=0)
    rates = importlib.import_module("scipy.optimize").nnls(rows / sizes, np.ones(len(rows)))[0] / sizes
    return dict(zip(keys, rates.tolist(), strict=True))


def errors(networks: Sequence[Sequence[Timing]]) -> list[float]:
    """Of the time over float's, as a share of the measured one, for the networks that the fit has not seen."""
    rates = fit([timing for index, each in enumerate(networks) if index % 5 for timing in each])
    found = []
    for each in networks[::5]:
        shares = [sum(rates.get(key, 0) * amount for key, amount in work.items()) / time for work, time in each]
        found += [abs(share / shares[0] - 1) for share in shares[1:]]
    return found


def save(section: str, rates: dict[tuple[str, str], float]) -> None:
    table: dict[str, dict[str, float]] = {}
    for (kernel, amount), rate in rates.items():
        if rate and (kernel, amount) != OVERHEAD:
            table.setdefault(kernel, {})[amount] = float(f"{rate:.3g}")
    lines = ",\n".join(f"  {json.dumps(kernel)}: {json.dumps(row)}" for kernel, row in table.items())
    (REPOSITORY / "stages/targets" / section / "costs.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--networks", type=int, default=400)
    parser.add_argument("--write", action="store_true", help="replace the tables, which changes artifacts")
    arguments, rows = parser.parse_args(), []
    for section in arguments.targets:
        networks = [list(measure(section, seed)) for seed in range(arguments.networks)]
        rows.append([TITLES[section], *(f"{each:.0%}" for each in np.quantile(errors(networks), [0.5, 0.9]))])
        if arguments.write:
            save(section, fit([timing for each in networks for timing in each]))
    print_table(["Runtime", "Median error of the predicted speed", "90th percentile"], rows)


if __name__ == "__main__":
    main()
