"""The default recipe up to the point where only the choice of float nodes is open, and the passes that settle some."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.builder import Watch
from stages.lib.graph.calibrator import Statistics
from stages.lib.graph.nodes import ancestors, descendants, float_inputs, kind, name_of, operands, source, typical_shape
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.parameters import CLIPPING, MOVING, QuantParams, Rounded, choose_params, place, rounded_tensors
from stages.lib.int8.qdq import strip
from stages.lib.int8.ranges import Range, choose_range, function_after, range_of
from stages.lib.int8.recipe import Backend, Drafting, Finishing, Plan, Recipe
from stages.lib.int8.weights import round_weights, sample_patches
from stages.lib.int8.yardstick import real_layers
from stages.lib.rewrite.convolutions import ENLARGES
from stages.lib.rewrite.integer_forms import pointwise_conv_to_gemm
from stages.lib.rewrite.passes import Pass, apply_rule, run_passes
from stages.lib.step.console import progress
from stages.lib.step.parallel import ordered_map

RANGE_SAMPLES = 64
SLOWER = "it and its neighbours run quicker in float"
FUNCTION = "it is part of an activation function with no integer form"
LAST = "it writes an output, which rounding would blur"
ENDING = "it ends the network, and takes hardly any time in float"
LAST_LAYERS_SHARE, ENDING_SHARE = 0.12, 0.03


@dataclass(frozen=True)
class Floats:
    """The nodes that stay float by choice, by name."""

    kept: frozenset[str] = frozenset()
    compact: frozenset[str] = frozenset()
    exact: frozenset[str] = frozenset()
    """Of those, the layers whose weights are stored in 8 bits, and in float32. The others' may be in fp16."""


NO_FLOATS = Floats()


class Draft:
    """The rewritten float graph with its ranges and rounded weights. Any further nodes may be kept in float."""

    def __init__(
        self, model: ir.Model, recipe: Recipe, calibration: Calibration, backend: Backend, reasons: dict[str, str]
    ) -> None:
        """`reasons` names the nodes that stay float in any case."""
        self.model, self.recipe, self.backend, self.reasons = model, recipe, backend, reasons
        self._calibration, self._listed = calibration, set(recipe.exclusions(model))
        self._statistics = Statistics()
        self._ranges: dict[tuple[str, bool], Range] = {}
        self._weights: dict[ir.Node, Rounded] = {}
        self._rounded_for: dict[ir.Node, list[str]] = {}
        self.unclipped = _before_last_layers(model.graph)
        """Tensors whose range must hold every value seen."""
        self.floors: dict[ir.Value, float] = {}
        """For some tensors, a value below which all are alike to their readers."""
        self.refresh()

    def refresh(self) -> None:
        """Measures the tensors, and rounds the weights, that are new or were rescaled."""
        model, recipe, graph = self.model, self.recipe, self.model.graph
        integer = self.integer_nodes()
        new = [name for name in map(name_of, rounded_tensors(graph, integer)) if name not in self._statistics]
        self._statistics.update(self._calibration.measure(model, new, RANGE_SAMPLES))

        params_of = choose_params(graph, integer, self._range_of, recipe.symmetric, self.given)
        inputs = {node: [*map(name_of, operands(node))] for node in layers.layers(graph) if node in integer}
        stale = [node for node in inputs if self._rounded_for.get(node) != inputs[node]]
        patches = sample_patches(model, stale, params_of, self._calibration)
        rounded = ordered_map(
            lambda node: self.rounded(node, np.concatenate(patches.pop(node)), params_of[source(node)]), stale
        )
        self._weights.update(zip(stale, progress(rounded, len(stale), "rounding weights"), strict=True))
        self._rounded_for = inputs
        self._simulated: tuple[Floats, ir.Model] | None = None

    def given(self, value: ir.Value) -> QuantParams | None:
        """The parameters that a tensor must have, whatever its range."""
        return None

    def rounded(self, node: ir.Node, patches: np.ndarray, params: QuantParams) -> Rounded:
        recipe = replace(self.recipe, reduce_range=True) if self.backend.needs_7_bits(node) else self.recipe
        return round_weights(node, patches, params, recipe, self.backend.adds_pairs)

    def _range_of(self, value: ir.Value) -> Range:
        key = name_of(value), value in self.unclipped
        if key not in self._ranges:
            method = self.recipe.method
            whole = key[1] and method == "auto"
            low, high = self.whole_range(value) if whole else range_of(value, self._statistics[key[0]], method)
            self._ranges[key] = max(low, self.floors.get(value, low)), high
        return self._ranges[key]

    def whole_range(self, value: ir.Value) -> Range:
        """What `auto` gives an unclipped tensor. An activation may not tell the lowest values apart."""
        statistics = self._statistics[name_of(value)]
        (low, high), (lowest, highest) = range_of(value, statistics, "auto"), choose_range("minmax", statistics)
        return low if function_after(value) else min(low, lowest), max(high, highest)

    def integer_nodes(self, kept: Collection[str] = ()) -> set[ir.Node]:
        return place(self.model.graph, {*self.reasons, *kept})

    def plan(self, floats: Floats = NO_FLOATS) -> Plan:
        integer = self.integer_nodes(floats.kept)
        params_of = choose_params(self.model.graph, integer, self._range_of, self.recipe.symmetric, self.given)
        weights = {node: each for node, each in self._weights.items() if node in integer or node.name in floats.compact}
        return Plan(integer, params_of, weights)

    def simulation(self, floats: Floats = NO_FLOATS) -> ir.Model:
        """All QDQ, so that with no optimization it runs on float kernels alone. The caller must not change it."""
        if self._simulated is None or self._simulated[0] != floats:
            self._simulated = None
            self._simulated = floats, self._written(floats, (), None)
        return self._simulated[1]

    def finished(self, floats: Floats = NO_FLOATS, watch: Watch | None = None) -> ir.Model:
        """The simulation after the back end's last passes."""
        return self._written(floats, self.backend.finishing, watch)

    def halved(self, floats: Floats) -> set[str]:
        """The float layers whose weights may be stored in fp16."""
        return {*self.reasons, *floats.kept} - self._listed - floats.exact

    def _written(self, floats: Floats, passes: Sequence[Pass[Finishing]], watch: Watch | None) -> ir.Model:
        plan = self.plan(floats)
        others = [name_of(node) for node in self.model.graph if node not in plan.integer]
        editor = Finishing(
            self.model.clone(), self.recipe, others, [*map(name_of, plan.integer)], self.halved(floats), watch
        )
        self.backend.writer(editor, self.model, plan)
        return run_passes(editor, [*passes, strip]).model


def keep_functions_whole(editor: Drafting) -> None:
    """A GELU or a Mish that is spelt out stays float as a whole, so that its parts are not rounded and still fuse."""
    for node in editor.nodes("Erf", "Softplus", "Tanh"):
        start = source(node)
        while (before := start.producer()) is not None and (earlier := _function_input(before)) is not None:
            start = earlier
        editor.keep_float(dict.fromkeys(map(name_of, function_after(start)), FUNCTION))


def _function_input(node: ir.Node) -> ir.Value | None:
    """The tensor that it is a part of a function of, unless it clips, which a layer does in integers."""
    inputs = () if kind(node) in CLIPPING else float_inputs(node)
    return next((value for value in inputs if node in function_after(value)), None)


def keep_cheap_ending_float(editor: Drafting) -> None:
    """The last roundings are as coarse where a model is sure of its answer as where it guesses, unlike earlier noise.

    A mean over the map hardly shows them, yet they cost a keypoint the most. Where a Conv must round its result, the
    Convs before the last ones stay float too, the smallest first, as far as the same share allows.
    """
    last = [node for node in _last_convs(editor.graph) if math.prod(typical_shape(node.outputs[0])[2:]) > 1]
    spare = ENDING_SHARE * layers.work(layers.layers(editor.graph)) - layers.work(last)
    if editor.recipe.reach or spare < 0:
        return
    others = _inner_nodes(editor.graph, without=last) if editor.backend.rounds_results else set(editor.graph)
    before = [node for node in editor.nodes("Conv") if node not in others and node not in last]
    before.sort(key=layers.multiplications)
    totals = itertools.accumulate(map(layers.multiplications, before))
    cheap = [node for node, total in zip(before, totals, strict=True) if total <= spare] if last else []
    editor.keep_float(dict.fromkeys(map(name_of, (*last, *cheap)), ENDING))


def last_convs_to_gemms(editor: Drafting) -> None:
    """For a runtime whose integer Gemm can give floats, which spares the outputs a rounding."""
    for node in _last_convs(editor.graph):
        if editor.is_free(node, "Conv"):
            apply_rule(editor, pointwise_conv_to_gemm, node)


def _inner_nodes(graph: ir.Graph, without: Collection[ir.Node] = ()) -> set[ir.Node]:
    """Those that a layer follows, other than one that decodes."""
    return ancestors(value for node in real_layers(graph) if node not in without for value in operands(node))


def _last_layers(graph: ir.Graph) -> list[ir.Node]:
    inner = _inner_nodes(graph)
    return [node for node in layers.layers(graph) if node not in inner]


def _last_convs(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in _last_layers(graph) if kind(node) == "Conv"]


def _before_last_layers(graph: ir.Graph) -> set[ir.Value]:
    """What they read. Its rare large values become the peaks of the outputs, which mean noise hardly shows."""
    # Deeper layers that read a tensor too would all pay for its coarser steps.
    shared = {source(node) for node in _inner_nodes(graph) if kind(node) == "Conv"}
    found = [value for node in _last_layers(graph) for value in float_inputs(node)]
    for value in found:
        node = value.producer()
        if (
            node is not None
            and value not in shared
            and kind(node) in (*MOVING, *CLIPPING, "Concat", "LeakyRelu", "Mul")
        ):
            found += [each for each in float_inputs(node) if each not in found]
    # A peak takes its shape in the last enlargement, so from there on all is kept whole.
    enlarging = [node for node in graph if ENLARGES.of(node)]
    last = [node for node in enlarging if ENLARGES.of(node) == ENLARGES.of(enlarging[-1])]
    after = descendants(graph, (node.outputs[0] for node in last)).union(last)
    return ({*found} - shared) | {*(value for node in after for value in node.outputs)}


def keep_output_layers_float(editor: Drafting) -> None:
    """An integer Conv must round its result, and no later layer averages that away. `reach` decides for itself."""
    last = _last_convs(editor.graph)
    if not editor.recipe.reach and layers.work(last) <= LAST_LAYERS_SHARE * layers.work(layers.layers(editor.graph)):
        editor.keep_float(dict.fromkeys(map(name_of, last), LAST))
