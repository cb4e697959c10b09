"""Carries the scales and the integer weights of a QDQ source into an artifact, in place of the default recipe.

The layers that the source quantizes run in integers, and no others. Nothing is equalized or searched for. A tensor that
a runtime must round and the source does not is calibrated, and whatever could not be kept is listed.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.declare.errors import listing
from stages.lib.graph import layers
from stages.lib.graph.builder import origin_of
from stages.lib.graph.nodes import kind, name_of, source
from stages.lib.graph.prepared import SourceScales
from stages.lib.int8.draft import Draft, Floats, keep_functions_whole
from stages.lib.int8.parameters import CLIPPING, MIDDLE, MOVING, QuantParams, Rounded
from stages.lib.int8.recipe import Backend, Drafting
from stages.lib.int8.weights import partners
from stages.lib.rewrite import convolutions, integer_forms
from stages.lib.rewrite.passes import tidy

NOT_IN_SOURCE = "the source does not quantize it"
OVERFLOWS = "with the source's weights, its sums overflow on x86 without VNNI"
# These leave every tensor of the source as it is, and only rearrange weights.
_KEEPING = (
    convolutions.transposed_convs_to_convs,
    integer_forms.split_hard_swishes,
    integer_forms.expose_hard_sigmoids,
    integer_forms.means_to_pools,
    integer_forms.matmuls_to_gemms,
    keep_functions_whole,
    tidy,
)
_OFF_LEVEL = 0.01
# Overflow counts once its error is this share of a layer's results, which is about one step of their rounding.
_HARMFUL_OVERFLOW = 0.01
_ROWS_AT_ONCE, _PRODUCTS_AT_ONCE = 512, 1 << 24


def for_carrying(backend: Backend) -> Backend:
    return replace(backend, passes=[*(each for each in backend.passes if each in _KEEPING), keep_the_rest_float])


def _scales_of(node: ir.Node, scales: SourceScales) -> list[float] | None:
    return scales["weights"].get(name_of(node), scales["weights"].get(origin_of(node)))


def keep_the_rest_float(editor: Drafting) -> None:
    assert editor.calibration.source_scales is not None
    bare = (node for node in layers.layers(editor.graph) if not _scales_of(node, editor.calibration.source_scales))
    if not editor.backend.all_integer:
        editor.keep_float({name_of(node): NOT_IN_SOURCE for node in bare if layers.has_weights(node)})


class Carried(Draft):
    def __init__(self, *arguments: Any) -> None:
        self._changed: dict[str, str] = {}
        self._overflowing: set[str] = set()
        super().__init__(*arguments)

    @property
    def _scales(self) -> SourceScales:
        assert self._calibration.source_scales is not None
        return self._calibration.source_scales

    @property
    def floats(self) -> Floats:
        """A layer that would overflow runs in float, with the source's integers as its stored weights."""
        return Floats(frozenset(self._overflowing), frozenset(self._overflowing))

    def given(self, value: ir.Value) -> QuantParams | None:
        found = self._scales["tensors"].get(name_of(value))
        params = QuantParams(found[0], int(found[1])) if found else None
        return params if params and (params.zero == MIDDLE or not self.recipe.symmetric) else None

    def rounded(self, node: ir.Node, patches: np.ndarray, params: QuantParams) -> Rounded:
        stated, name = _scales_of(node, self._scales), name_of(node)
        weights, top = layers.weights(node), 63 if self.recipe.reduce_range else 127
        flat = weights.reshape(len(weights), -1)
        scales = None if stated is None else _fitting(flat, np.array(stated, np.float32), top)
        if scales is None and stated and (scales := _recovered(flat, top)) is not None:
            self._changed[name] = "its weights keep their values on other scales, as after a BatchNormalization"
        if scales is None or (np.ptp(scales) and not self.recipe.per_channel):
            self._changed[name] = (
                "its weights were rounded anew" + ", since they are no symmetric 8-bit integers" * bool(stated)
            )
            return super().rounded(node, patches, params)
        levels = np.rint(flat / scales[:, None])
        if levels.min() < self.backend.lowest_weight:
            self._changed[name] = f"its weights of -128 became {self.backend.lowest_weight}, the runtime's lowest"
        levels = levels.clip(self.backend.lowest_weight).astype(np.int8).reshape(weights.shape)
        rounded = Rounded(levels, scales, layers.bias(node))
        if self.backend.adds_pairs and self.recipe.weights == "int8" and _overflows(node, levels, patches, params.zero):
            if self.backend.takes_unsigned_weights and not self.recipe.symmetric:
                self._changed[name] = f"its integers are stored as uint8, since {OVERFLOWS}"
                return replace(rounded, unsigned=True)
            self._changed[name] = f"it runs in float, since {OVERFLOWS}"
            self._overflowing.add(name)
        return rounded

    def findings(self) -> dict[str, Any]:
        """For `source` in layers.json. A tensor that only moves or clips others has their scale."""
        plan, kept, calibrated = self.plan(self.floats), [], []
        changed = [{"node": name, "change": text} for name, text in sorted(self._changed.items())]
        of_source = {params for value, params in plan.params_of.items() if params == self.given(value)}
        for value, params in plan.params_of.items():
            if params == self.given(value):
                kept.append(name_of(value))
            elif value.name in self._scales["tensors"]:
                changed.append({"tensor": name_of(value), "change": f"its scale is now {params.scale:.6g}"})
            elif params not in of_source and self._is_rounded_anew(value, plan.integer):
                calibrated.append(name_of(value))
        weights = [name_of(node) for node in plan.weights if node.name not in self._changed]
        left = sorted(self._scales["tensors"].keys() - {*map(name_of, plan.params_of)})
        return {"kept": kept, "kept_weights": weights, "calibrated": calibrated, "changed": changed, "unrounded": left}

    def _is_rounded_anew(self, value: ir.Value, integer: set[ir.Node]) -> bool:
        node = value.producer()
        if node in integer and node is not None and kind(node) in {*MOVING, *CLIPPING} and source(node).producer():
            return False
        return self.backend.rounds_results or any(
            reader in integer and layers.has_weights(reader) for reader in value.consumers()
        )


def _are_levels(levels: np.ndarray, top: int) -> np.ndarray:
    return ((np.abs(levels - np.rint(levels)) < _OFF_LEVEL) & (np.abs(levels + 0.5) < top + 1)).all(axis=1)


def _fitting(flat: np.ndarray, stated: np.ndarray, top: int) -> np.ndarray | None:
    """The source's scale for each output channel, if the weights are still its multiples."""
    scales = np.resize(stated, len(flat))
    return scales if scales.min() > 0 and _are_levels(flat / scales[:, None], top).all() else None


def _recovered(flat: np.ndarray, top: int) -> np.ndarray | None:
    """Scales of which the weights are multiples, for channels that were multiplied by something after rounding."""
    largest, scales = np.abs(flat).max(axis=1), np.zeros(len(flat), np.float32)
    scales[largest == 0] = largest.max() / top or 1
    for level in range(top + 1, 0, -1):
        rows = np.flatnonzero(scales == 0)
        fits = rows[_are_levels(flat[rows] * (level / largest[rows, None]), top)]
        scales[fits] = largest[fits] / level
    return scales if scales.all() else None


def _overflows(node: ir.Node, levels: np.ndarray, patches: np.ndarray, zero: int) -> bool:
    """Whether the kernels that add pairs of products in 16 bits would clip them on the calibration samples."""
    groups, partner = layers.groups(node), partners(levels.shape, layers.groups(node))
    weights = levels.reshape(groups, len(levels) // groups, -1).astype(np.int32)
    rows = patches[:: len(patches) // _ROWS_AT_ONCE + 1].astype(np.int32).reshape(-1, groups, weights.shape[2])
    firsts = np.flatnonzero(partner > np.arange(len(partner)))
    risky = np.argwhere(np.abs(weights[:, :, firsts] + weights[:, :, partner[firsts]]) > MIDDLE)
    lost = np.zeros((*weights.shape[:2], len(rows)))
    for some in np.array_split(risky, len(risky) * len(rows) // _PRODUCTS_AT_ONCE + 1):
        group, output, first = some[:, 0], some[:, 1], firsts[some[:, 2]]
        sums = sum(rows[:, group, each] * weights[group, output, each] for each in (first, partner[first]))
        np.add.at(lost, (group, output), np.transpose(sums - np.clip(sums, -(2**15), 2**15 - 1)))
    exact = weights.astype(np.float64) @ (rows - zero).transpose(1, 2, 0)
    return bool(np.linalg.norm(lost) > _HARMFUL_OVERFLOW * np.linalg.norm(exact - exact.mean(axis=2, keepdims=True)))


def summary(found: dict[str, Any]) -> list[str]:
    """The lines that the build prints."""
    tensors, weights = len(found["kept"]), len(found["kept_weights"])
    lines = [f"source: kept its scales for {tensors} tensor(s), and its integers in {weights} layer(s)"]
    if calibrated := found["calibrated"]:
        lines.append(
            f"source: calibrated {len(calibrated)} tensor(s) that it has no scale for: {listing(calibrated, 4)}"
        )
    by_change: dict[str, list[str]] = {}
    for row in found["changed"]:
        by_change.setdefault(row["change"] if "node" in row else "it shares another's scale", []).append(
            row.get("node") or row["tensor"]
        )
    lines += [f"source: changed {listing(map(repr, names), 4)}: {change}" for change, names in by_change.items()]
    if unrounded := found["unrounded"]:
        lines.append(f"source: {len(unrounded)} tensor(s) that it rounds are only clipped: {listing(unrounded, 4)}")
    return lines
