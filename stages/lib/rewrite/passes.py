"""The contract of a pass, and the driver that runs every list of passes.

A pass changes a model in place and keeps what it computes. It takes one argument, which holds the model: an `Editor`,
or something that also holds what the passes of its list share. It keeps no copy of weights, since a later pass may
rescale them, and leaves anything that a later pass must know as a `Note`.

Most passes are made of rules. A rule looks at one node, and builds what replaces it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.graph.builder import Builder, Editor, Watch, redirect

S = TypeVar("S", bound="Subject")

Pass = Callable[[S], object]
Rule = Callable[[ir.Node, Builder], ir.Value | Sequence[ir.Value | None] | None]
"""Returns the values that replace the node's outputs, or None to keep the node, perhaps with other attributes."""


class Subject(Protocol):
    model: ir.Model
    watch: Watch | None


class PassError(Exception):
    """A bug in a pass."""


def run_passes(subject: S, passes: Iterable[Pass[S]]) -> S:
    """Runs them in order. Each must leave a graph in which every tensor is computed before it is read."""
    for each in passes:
        try:
            each(subject)
        except (UserError, PassError, MemoryError, OSError):
            raise
        except Exception as error:
            raise PassError(f"the pass {each.__name__} failed") from error
        if (node := _first_out_of_order(subject.model.graph)) is not None:
            raise PassError(
                f"after the pass {each.__name__}, {node.name!r} reads a tensor that nothing before it gives"
            )
        if subject.watch:
            subject.watch(f"the pass {each.__name__}", subject.model)
    return subject


def _first_out_of_order(graph: ir.Graph) -> ir.Node | None:
    known = {None, *graph.inputs, *graph.initializers.values()}
    for node in graph:
        if not known.issuperset(node.inputs):
            return node
        known.update(node.outputs)
    return None


def apply_rule(editor: Editor, rule: Rule, node: ir.Node, label: str = "") -> list[ir.Node] | None:
    """Returns the nodes that replace this one, or None if it stays. New tensors take over the old names.

    The graph's outputs keep their names, unless the rule removes an Identity. Putting another in its place would never
    end in a pass that applies its rules to the nodes that they build.
    """
    build = Builder(editor, node, label)
    results = rule(node, build)
    if results is not None:
        unnamed = {value for added in build.added for value in added.outputs}
        for old, new in zip(node.outputs, [results] if isinstance(results, ir.Value) else results, strict=False):
            if new is None or not old.name:
                continue
            if new in unnamed:
                unnamed.remove(new)
                editor.hand_over(old, new)
            elif old.is_graph_output() and node.op_type != "Identity":
                editor.hand_over(old, new := build("Identity", new))
            redirect(old, new)
        assert node.graph is not None
        before = list(node.predecessors())
        node.graph.remove(node, safe=True)
        editor.drop_unread(*before)
    if editor.watch and (results is not None or build.added):
        editor.watch(f"the rule for the {node.op_type} node {(label or node.name)!r}", editor.model)
    return None if results is None else build.added


def each_node(*kinds: str) -> Callable[[Rule], Pass[Editor]]:
    """Makes a pass of a rule, for the nodes of these operators that are not frozen."""

    def as_pass(rule: Rule) -> Pass[Editor]:
        def run(editor: Editor) -> None:
            for node in editor.nodes(*kinds):
                if node.graph is not None:
                    apply_rule(editor, rule, node)

        run.__name__, run.__doc__ = rule.__name__, rule.__doc__
        return run

    return as_pass


def tidy(editor: Editor) -> None:
    editor.tidy()
