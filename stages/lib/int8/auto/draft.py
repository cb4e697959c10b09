"""The default recipe, up to the point where only the choice of float nodes is still open."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import onnx_ir as ir

from stages.lib.core.parallel import ordered_map
from stages.lib.graph import layers
from stages.lib.graph.editing import Editor
from stages.lib.graph.nodes import operands, source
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
from stages.lib.int8.ranges import Range, choose_range
from stages.lib.int8.recipe import Recipe
from stages.lib.int8.response import range_of
from stages.lib.int8.rewrites import activations, equalize, fold, layout, operators, padding, rows

RANGE_SAMPLES = 64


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
        self._calibration, self._listed = calibration, set(recipe.exclusions(model))
        self._statistics = Statistics()
        self._ranges: dict[tuple[str, bool], Range] = {}
        self._weights: dict[ir.Node, Rounded] = {}
        self._rounded_for: dict[ir.Node, list[str]] = {}
        self.unclipped: set[ir.Value] = set()
        """Tensors whose range must hold every value seen."""
        self.floors: dict[ir.Value, float] = {}
        """For some tensors, a value below which all are alike to their readers."""
        self.refresh()

    def refresh(self) -> None:
        """Measures the tensors, and rounds the weights, that are new or were rescaled."""
        model, recipe, graph = self.model, self.recipe, self.model.graph
        integer = self.integer_nodes()
        rounding = integer | {node for node in graph if self.reasons.get(name_of(node)) == floats.SMALL}
        new = [name for name in map(name_of, rounded_tensors(graph, rounding)) if name not in self._statistics]
        self._statistics.update(self._calibration.measure(model, new, RANGE_SAMPLES))

        grids = choose_grids(graph, rounding, self._range_of, recipe.symmetric)
        inputs = {node: [*map(name_of, operands(node))] for node in layers.layers(graph) if node in rounding}
        stale = [node for node in inputs if self._rounded_for.get(node) != inputs[node]]
        patches = sample_patches(model, stale, grids, self._calibration)
        rounded = ordered_map(
            lambda node: round_weights(
                node,
                patches.pop(node),
                grids[source(node)],
                replace(recipe, reduce_range=True) if _has_other_pairs(node, self.runtime) else recipe,
                self.runtime.can_saturate and node in integer,
            ),
            stale,
        )
        self._weights.update(zip(stale, rounded, strict=True))
        self._rounded_for = inputs

    def _range_of(self, value: ir.Value) -> Range:
        key = name_of(value), value in self.unclipped
        if key not in self._ranges:
            low, high = (
                self.whole_range(value) if key[1] else range_of(value, self._statistics[key[0]], self.recipe.method)
            )
            self._ranges[key] = max(low, self.floors.get(value, low)), high
        return self._ranges[key]

    def whole_range(self, value: ir.Value) -> Range:
        return choose_range("minmax", self._statistics[name_of(value)])

    def integer_nodes(self, kept: Collection[str] = ()) -> set[ir.Node]:
        return place(self.model.graph, {*self.reasons, *kept})

    def plan(self, kept: Collection[str] = ()) -> Plan:
        integer, kept = self.integer_nodes(kept), set(kept)
        grids = choose_grids(self.model.graph, integer, self._range_of, self.recipe.symmetric)
        return Plan(integer, grids, {node: rounded for node, rounded in self._weights.items() if node.name not in kept})

    def write(self, kept: Collection[str] = (), simulation: bool = False, exact: Collection[str] = ()) -> ir.Model:
        """A simulation is all QDQ, so that with no optimization it runs on float kernels alone.

        Float layers have their weights stored in fp16, but for those in `exact` and those that the user lists.
        """
        plan = self.plan(kept)
        rounds_results = not self.runtime.has_float_conv_results
        rounding = plan.integer if rounds_results else plan.integer & set(plan.weights)
        editor = write_qdq(self.model, rounding, plan.grids, plan.weights, self.recipe, rounds_results)
        if self.runtime.is_onnx_runtime and not simulation:
            layout.unfold_stems(editor, (node for node in self.model.graph if node not in plan.integer))
            store_in_half(editor, {*self.reasons, *kept} - self._listed - set(exact))
            pin_layouts(editor)
            names = {name_of(node) for node in self.model.graph if node not in plan.integer}
            shield_float_nodes(editor, lambda node: node.name in names)
            integer = {name_of(node) for node in plan.integer}
            editor.frozen = self._listed | integer
            rows.lengthen_constants(editor)
            rows.spell_out_softmaxes(editor)
            editor.frozen = set()
            if self.recipe.activation_type == "uint8":
                rows.lengthen_gates(editor, integer)
            lower(editor, integer, self.recipe)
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
    fold.flush_tiny_weights(editor)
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
    watched = [source(node) for node in weighted]
    watched += [source(node) for node in editor.nodes("PRelu")]
    channels = measure_channels(model, watched, calibration)
    equalize.equalize(editor, channels)
    if not runtime.integer_only:
        equalize.smooth(editor, channels)
    editor.frozen.update(reasons)
    if runtime.is_onnx_runtime:
        padding.pad_channels(editor)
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
