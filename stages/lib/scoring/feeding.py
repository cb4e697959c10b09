"""Signs that the float model is fed wrongly. That raises no error of its own, and every artifact agrees with it."""

from collections.abc import Iterator

import onnx_ir as ir

from stages.lib.graph.boundary import network_input
from stages.lib.graph.runtime import Session
from stages.lib.graph.walk import name_of
from stages.lib.samples.samples import Samples

SAMPLES = 16
# Every usual normalisation leaves a range at least 1 wide.
SUSPECT_WIDTH = 0.1


def feeding_faults(model: ir.Model, samples: Samples) -> Iterator[str]:
    yield from (f"`preprocess.{key[0]}`: {text}" for key, text in samples.preprocess.warnings())
    images = {image["name"] for image in samples.interface["images"]}
    inner = {name_of(value): name_of(network_input(value)) for value in model.graph.inputs if value.name in images}
    if not (inner := {name: seen for name, seen in inner.items() if seen != name}):
        return
    session = Session(model, optimize=False, fetch=list(inner.values()))
    bounds: dict[str, list[float]] = {}
    for feeds in (samples.load(index).feeds for index in range(min(SAMPLES, len(samples)))):
        values = feeds | session.run(feeds)
        for name in (*inner, *inner.values()):
            bounds[name] = [*bounds.get(name, ()), float(values[name].min()), float(values[name].max())]
    for name, seen in inner.items():
        before, low, high = max(bounds[name]) - min(bounds[name]), min(bounds[seen]), max(bounds[seen])
        # Subtracting a mean meant for 0-255 from a small input leaves every value far below zero.
        if high - low < min(SUSPECT_WIDTH, before / 10) or (high < low - high and before < 10):
            yield (
                f"The graph normalises {name!r} itself, and leaves only {low:.4g} to {high:.4g}. "
                "It may be normalised twice: try `mean: 0` and `std: 1` under `preprocess`."
            )
