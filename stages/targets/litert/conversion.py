"""From the body of a model to the programs that are saved and checked."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.graph.walk import name_of
from stages.targets.litert.finish import finished
from stages.targets.litert.lowering import UnsupportedNodes, lower
from stages.targets.litert.patches import PATCHES, patched
from stages.targets.litert.program import Program


@dataclass(frozen=True)
class Converter:
    whole: ir.Graph
    """The model before any cut, in which advice names a cut."""
    image_layouts: Mapping[str, str]
    """The layout of each image input, by name."""

    def lowered(self, model: ir.Model, like: Program | None = None) -> tuple[ir.Model, Program]:
        """The patched graph, and its float program, before activations are fused."""
        result = patched(model)
        names = [name_of(value) for value in model.graph.outputs]
        try:
            return result, lower(result.graph, names, self.image_layouts, list(PATCHES), like)
        except UnsupportedNodes as error:
            raise error.for_user("these nodes cannot be converted for LiteRT:", self.whole) from None

    def to_float(self, model: ir.Model) -> Program:
        return finished(self.lowered(model)[1])
