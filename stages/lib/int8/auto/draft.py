"""The default recipe, up to the point where only the choice of float nodes is still open."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache

import onnx_ir as ir

from stages.lib.core.parallel import ordered_map
from stages.lib.graph import layers
from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import source
from stages.lib.graph.statistics import Statistics
from stages.lib.graph.walk import name_of
from stages.lib.int8.auto import floats
from stages.lib.int8.auto.channels import measure_channels
from stages.lib.int8.auto.grids import Grid, choose_grids, rounded_tensors
from stages.lib.int8.auto.lowering import lower
from stages.lib.int8.auto.patches import sample_patches
from stages.lib.int8.auto.placement import place
from stages.lib.int8.auto.rounding import Rounded, round_weights
from stages.lib.int8.auto.runtimes import Runtime
from stages.lib.int8.auto.writer import write_qdq
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.finish import pin_layouts, shield_float_nodes, store_in_half, strip
from stages.lib.int8.ranges import Range
from stages.lib.int8.recipe import Recipe
from stages.lib.int8.response import activated, range_of
from stages.lib.int8.rewrites import activations, equalize, layout, operators


@dataclass(frozen=True)
class Plan:
    """How each node and tensor of the rewritten float graph is quantized."""

    integer: set[ir.Node]
    grids: dict[ir.Value, Grid]
    weights: dict[ir.Node, Rounded]
    """A layer that is here but not in `integer` runs in float, with its weights stored in 8 bits."""


class Draft:
    """The rewritten float graph with its ranges and rounded weights. `write` may keep any further nodes in float."""

    def __init__(self, model: ir.Model, recipe: Recipe, calibration: Calibration, runtime: Runtime) -> None:
        self.model, self.recipe, self.runtime = model, recipe, runtime
        self.reasons = _rewrite(model, recipe, calibration, runtime)
        self._chosen = set(self.reasons) - set(recipe.exclusions(model))
        graph = model.graph
        integer = place(graph, self.reasons)
        compact = [node for node in graph if self.reasons.get(name_of(node)) == floats.SMALL]
        tensors = rounded_tensors(graph, integer | set(compact))
        self._statistics: Statistics = calibration.measure(model, map(name_of, tensors))
        self._range_of = cache(self._find_range)

        grids = choose_grids(graph, integer | set(compact), self._range_of, self.recipe.symmetric)
        weighted = [node for node in layers.layers(graph) if node in integer or node in compact]
        patches = sample_patches(model, weighted, grids, calibration)
        rounded = ordered_map(
            lambda node: round_weights(
                node,
                patches.pop(node),
                grids[source(node)],
                replace(recipe, reduce_range=True) if _has_other_pairs(node, runtime) else recipe,
                runtime.can_saturate and node in integer,
            ),
            weighted,
        )
        self._weights = dict(zip(weighted, rounded, strict=True))

    def _find_range(self, value: ir.Value) -> Range:
        return range_of(value, self._statistics[name_of(value)], self.recipe.method)

    @property
    def rounded_layers(self) -> list[ir.Node]:
        return list(self._weights)

    def integer_nodes(self, kept: Collection[str] = ()) -> set[ir.Node]:
        return place(self.model.graph, {*self.reasons, *kept})

    def plan(self, kept: Collection[str] = ()) -> Plan:
        integer = self.integer_nodes(kept)
        grids = choose_grids(self.model.graph, integer, self._range_of, self.recipe.symmetric)
        return Plan(integer, grids, {node: rounded for node, rounded in self._weights.items() if node.name not in kept})

    def write(self, kept: Collection[str] = (), simulation: bool = False) -> ir.Model:
        """A simulation is all QDQ, so that with no optimization it runs on float kernels alone."""
        plan = self.plan(kept)
        editor = write_qdq(self.model, plan.integer, plan.grids, plan.weights, self.recipe)
        if self.runtime.is_onnx_runtime and not simulation:
            store_in_half(editor, self._chosen)
            pin_layouts(editor)
            names = {name_of(node) for node in self.model.graph if node not in plan.integer}
            shield_float_nodes(editor, lambda node: node.name in names)
            lower(editor, {name_of(node) for node in plan.integer}, self.recipe)
        strip(editor)
        return editor.model


def _has_other_pairs(node: ir.Node, runtime: Runtime) -> bool:
    """Whether the runtime adds other pairs of this layer's products than those that the rounding limits."""
    if runtime.pairs_across_window or layers.is_depthwise(node):
        return False
    weights = layers.weights(node)
    return weights.shape[1] % 2 == 1 and weights[0, 0].size > 1


def _rewrite(model: ir.Model, recipe: Recipe, calibration: Calibration, runtime: Runtime) -> dict[str, str]:
    reasons = recipe.exclusions(model)
    editor, graph = Editor(model, reasons), model.graph
    activations.fold_affine_after_relu(editor)
    activations.expose_hard_sigmoids(editor)
    activations.flip_steep_prelus(editor)
    operators.means_to_pools(editor)
    if runtime.is_onnx_runtime:
        operators.shuffles_to_gathers(editor)
    operators.batch_norms_to_convs(editor)
    if not runtime.integer_only:
        reasons = floats.small_layers(graph) | reasons
    editor.frozen.update(name for name, reason in reasons.items() if reason == floats.SMALL)
    operators.matmuls_to_gemms(editor)
    editor.tidy()

    weighted = [node for node in graph if layers.has_weights(node) and node.name not in editor.frozen]
    watched = [value for node in weighted for value in (source(node), activated(node.outputs[0]))]
    watched += [source(node) for node in editor.nodes("PRelu")]
    channels = measure_channels(model, watched, calibration)
    equalize.equalize(editor, channels)
    if not runtime.integer_only:
        equalize.smooth(editor, channels)
    if not (recipe.reach or runtime.integer_only):
        reasons = floats.uneven_layers(graph, channels) | reasons
    editor.frozen.update(reasons)
    if runtime.has_float_gemm_results and not runtime.integer_only:
        layout.pointwise_convs_to_gemms(editor, floats.last_convs(graph))
    if not (recipe.reach or runtime.integer_only or runtime.has_float_conv_results):
        reasons = floats.output_layers(graph) | reasons
    editor.frozen.update(reasons)
    if not runtime.has_float_conv_results:
        activations.prelus_to_max(editor)
    operators.pools_to_convs(editor)
    if runtime.is_onnx_runtime:
        layout.fold_stems(editor)
        layout.resizes_to_gathers(editor, place(graph, reasons))
    editor.tidy()
    return reasons
