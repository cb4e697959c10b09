"""What a body computes in ONNX Runtime, for `stages.lib.scoring.parity` to compare a conversion with."""

from pathlib import Path

import onnx_ir as ir

from stages.lib.core.files import write_json
from stages.lib.graph.cut import Parts
from stages.lib.graph.nodes import kind, source
from stages.lib.graph.runtime import Session
from stages.lib.samples.samples import Samples
from stages.lib.scoring.store import SampleStore

SAMPLES = 3
_STEPS = {
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod", "Round",
    "Sign",
}  # fmt: skip


def write_reference(folder: Path, parts: Parts, samples: Samples) -> None:
    store, chain, body = SampleStore(folder), parts.chain(optimize=False), Session(parts.body, optimize=False)
    count = min(SAMPLES, len(samples))
    for index in range(count):
        values = chain.before(samples.load(index).feeds)
        store.write("inputs", index, {name: values[name] for name in parts.inputs})
        store.write("expected", index, body.run(values))
    nodes = list(parts.body.graph.all_nodes())
    facts = {"stepped": any(map(_is_step, nodes)), "ranks": any(kind(node) == "TopK" for node in nodes)}
    write_json(folder / "reference.json", {"samples": count, "synthetic": samples.synthetic, **facts})


def _is_step(node: ir.Node) -> bool:
    """Whether the last bit of a float input can change the result by a whole step."""
    if kind(node) not in (*_STEPS, "Cast") or source(node).dtype != ir.DataType.FLOAT:
        return False
    result = node.outputs[0].dtype
    return kind(node) != "Cast" or result is None or not result.is_floating_point()
