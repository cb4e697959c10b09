"""The times of ONNX Runtime's kernels."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from stages.lib.graph.builder import Note
from stages.lib.graph.nodes import shape
from stages.lib.int8.costs import ConvShape, Costs, Table, Work
from stages.lib.step.files import read_json
from stages.targets.quantize.stems import StemFold

TABLE: Table = read_json(Path(__file__).with_name("costs.json"))


@dataclass(frozen=True)
class Folded:
    """What a folded first Conv was. It runs as that again if it stays float."""

    fold: StemFold
    image: ir.Value
    attributes: dict[str, Any]


FOLDED = Note[Folded]("folded")


class OnnxRuntimeCosts(Costs):
    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph, TABLE)

    def work(self, node: ir.Node, integer: bool) -> Work:
        if (stem := FOLDED.of(node)) is None:
            return super().work(node, integer)
        unfolded = replace(ConvShape.of(node), inputs=shape(stem.image)[1], taps=math.prod(stem.fold.kernel.tolist()))
        return unfolded.work("folded first" if integer else "first")
