"""From the body of a model to the programs that are saved and checked."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.graph.builder import Editor
from stages.lib.graph.walk import name_of
from stages.lib.rewrite.passes import run_passes
from stages.targets.litert.finish import finished
from stages.targets.litert.lowering import UnsupportedNodes, lower
from stages.targets.litert.program import Program
from stages.targets.litert.rules import PASSES, RULES


@dataclass(frozen=True)
class Converter:
    whole: ir.Graph
    """The model before any cut, in which advice names a cut."""
    image_layouts: Mapping[str, str]
    """The layout of each image input, by name."""

    def lowered(self, model: ir.Model, like: Program | None = None) -> tuple[ir.Model, Program]:
        """The rewritten graph, and its float program, before activations are fused."""
        result = run_passes(Editor(model.clone()), PASSES).model
        names = [name_of(value) for value in model.graph.outputs]
        try:
            return result, lower(result.graph, names, self.image_layouts, list(RULES), like)
        except UnsupportedNodes as error:
            raise error.for_user("these nodes cannot be converted for LiteRT:", self.whole) from None

    def to_float(self, model: ir.Model) -> Program:
        return finished(self.lowered(model)[1])
