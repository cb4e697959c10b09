"""Signs that a model is not fed as its application will feed it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from stages.lib.declare.metrics import Doubt
from stages.lib.graph import io, layers
from stages.lib.graph.boundary import network_input
from stages.lib.graph.interface import constant_feeds
from stages.lib.graph.nodes import kind, name_of, reads
from stages.lib.graph.runtime import Session
from stages.lib.samples.samples import Samples
from stages.lib.step.files import read_json

SAMPLES = 16
# Every usual normalisation leaves a range at least 1 wide.
SUSPECT_WIDTH = 0.1


def constant_doubts(model: ir.Model, samples: Samples, artifact: Path, name: str) -> Iterator[Doubt]:
    """Ranges that were calibrated at one value of an input clip what any other value gives. `name` is the model's."""
    plain = [
        each["name"] for each in samples.interface["inputs"] if "value" in each and not {"range", "from"} & {*each}
    ]
    if not plain or not (rounding := _rounding_nodes(model.graph, artifact)):
        return
    constants, some = constant_feeds(samples.interface), [samples.load(i).feeds for i in range(min(4, len(samples)))]
    for value in (value for value in model.graph.inputs if value.name in plain):
        key = name_of(value)
        if all(np.array_equal(feeds[key], constants[key]) for feeds in some) and _reaches(value, model.graph, rounding):
            message = (
                f"The input {key!r} was calibrated and scored at one value, but it stays an input and reaches rounded "
                f"tensors, which may clip at any other. Set `models.{name}.inputs.{key}` to `{{range: [LOW, HIGH]}}`, "
                "to `{from: OUTPUT}` for a state that is fed back, or to `{fixed: VALUE}` to build it in."
            )
            yield Doubt("constant_input", message, voids=True)


def _rounding_nodes(graph: ir.Graph, artifact: Path) -> set[ir.Node]:
    """The source's nodes whose inputs the artifact may round to a calibrated range."""
    provenance = read_json(artifact / "provenance.json")
    if (artifact / "model.onnx").is_file():
        is_rounded = any(node.op_type == "QuantizeLinear" for node in io.read_proto(artifact / "model.onnx").graph.node)
    else:
        is_rounded = bool(provenance.get("samples"))
    if not is_rounded or provenance.get("settings", {}).get("integer_only"):
        return set(graph) if is_rounded else set()
    rows = read_json(artifact / "layers.json")["layers"] if (artifact / "layers.json").is_file() else []
    floats = {row["node"] for row in rows if row["precision"] != "int8"}
    return {node for node in graph if layers.is_counted(node) and node.name not in floats}


def _reaches(start: ir.Value, graph: ir.Graph, nodes: set[ir.Node]) -> bool:
    reached = {start}
    for node in graph:
        if kind(node) not in ("Shape", "Size") and not reached.isdisjoint(reads(node)):
            if node in nodes:
                return True
            reached.update(node.outputs)
    return False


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
