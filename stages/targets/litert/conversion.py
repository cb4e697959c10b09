"""From the body of a model to the programs that are saved and checked."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.convert.proof import Proof
from stages.lib.convert.reference import prove_graph
from stages.lib.convert.unsupported import Problems, unsupported
from stages.lib.declare.errors import UserError
from stages.lib.graph.builder import Editor, Watch
from stages.lib.graph.nodes import name_of
from stages.lib.graph.session import RuntimeRefusal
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
    proof: Proof | None = None

    def lowered(self, model: ir.Model, like: Program | None = None) -> tuple[ir.Model, Program]:
        """The rewritten graph, and its float program, before activations are fused."""

        def rewrite(watch: Watch | None = None) -> ir.Model:
            return run_passes(Editor(model.clone(), watch=watch), PASSES).model

        result, names = rewrite(), [name_of(value) for value in model.graph.outputs]
        try:
            program = lower(result.graph, names, self.image_layouts, list(RULES), like)
        except UnsupportedNodes as error:
            raise self.refusal("these nodes cannot be converted for LiteRT:", error.problems) from None
        if self.proof:
            # ONNX Runtime lacks some operators for some types. LiteRT itself runs the result in the next step.
            with suppress(RuntimeRefusal):
                prove_graph(self.proof, "the graph that was rewritten for LiteRT", result, rewrite)
        return result, program

    def to_float(self, model: ir.Model) -> Program:
        return finished(self.lowered(model)[1])

    def refusal(self, heading: str, problems: Problems) -> UserError:
        return unsupported(heading, problems, self.whole, "the .tflite")
