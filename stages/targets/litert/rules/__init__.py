"""Rewrites an ONNX graph into the operators that `lowering` converts. Results do not change."""

from stages.lib.graph.builder import Editor
from stages.lib.rewrite.decompose import SHARED_RULES, decomposition
from stages.lib.rewrite.passes import Pass, Rule
from stages.targets.litert.rules import functions, indexing, windows
from stages.targets.litert.rules.activations import mark_activations

RULES: dict[str, Rule] = {**SHARED_RULES, **functions.RULES, **indexing.RULES, **windows.RULES}
del RULES["HardSwish"]

PASSES: list[Pass[Editor]] = [
    mark_activations,  # First, since the rules would take a HardSigmoid or an Erf apart.
    decomposition(RULES),
]
