"""Finds the pixel values that a model was trained on, with no labels.

The exporter's metadata may say. Constants at the graph's input may show it, since they make sense for only one range.
Otherwise the layers do. Training leaves each layer's bias, or its BatchNormalization, cancelling much of the mean that
its weights give on real images. With other pixel values those means change all through the network, and the biases
cancel less. Between scalings that differ too little for that, the model's certainty decides.

`benchmarks.preprocessing` measures how often that is right.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.boundary import network_input
from stages.lib.graph.builder import Editor
from stages.lib.graph.interface import probe_feeds
from stages.lib.graph.metadata import stated
from stages.lib.graph.nodes import kind, name_of
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.rewrite.fold import FOLDS
from stages.lib.rewrite.passes import run_passes

Keys = dict[str, Any]

UNIT, RAW, CENTRED = {"mean": 0, "std": 255}, {"mean": 0, "std": 1}, {"mean": 127.5, "std": 127.5}
# ONNX's own keys for an image input.
_RANGES: dict[str, Keys] = {"nominalrange_0_255": RAW, "normalized_0_1": UNIT, "normalized_1_1": CENTRED}
_COLORS = {"rgb8": "rgb", "bgr8": "bgr"}
# What normalising gives is about this wide, and has zero at its low end or within this part of it.
_WIDTHS, _PLACE_OF_ZERO = ((0.9, 10), (200, 300)), (0.2, 0.8)
FEWEST_LAYERS, EARLY_LAYERS, MOST_LAYERS = 4, 8, 48
_VALUES_OF_A_CHANNEL = 400


def from_metadata(metadata: Mapping[str, str], size: list[int]) -> Keys:
    """The keys of `preprocess` that it states. Ultralytics' exporters write a `stride` beside the `names`."""
    if {"stride", "names"} <= metadata.keys():
        crop = {"resize": "crop", "short_side": max(size), "interpolation": "pil-bilinear"}
        return UNIT | {"color": "rgb"} | (crop if stated(metadata, "task") == "classify" else {"resize": "letterbox"})
    values = {key.casefold(): text.casefold() for key, text in metadata.items()}
    color = _COLORS.get(values.get("image.bitmappixelformat", ""))
    return _RANGES.get(values.get("image.nominalpixelrange", ""), {}) | ({"color": color} if color else {})


def from_constants(prepared: Prepared) -> Keys | None:
    """Pixels of 0 to 1 or of 0 to 255, if the graph's own arithmetic makes a usual input of only one of the two."""
    image = prepared.interface["images"][0]
    [value] = (each for each in prepared.model.graph.inputs if each.name == image["name"])
    if (inner := network_input(value)) is value or not image["dtype"].startswith("float"):
        return None
    session, feeds = Session(prepared.model, optimize=False, fetch=[name_of(inner)]), probe_feeds(prepared.interface)
    black, one, white = (
        float(session.run(feeds | {image["name"]: np.full_like(feeds[image["name"]], level)})[name_of(inner)].mean())
        for level in (0, 1, 255)
    )
    as_unit, as_raw = _oddness(black, one), _oddness(black, white)
    return UNIT if as_unit < as_raw - 1 else RAW if as_raw < as_unit - 1 else None


def quantized_range(prepared: Prepared) -> tuple[float, float] | None:
    """What a source that is quantized already lets through at its image input."""
    [value] = (each for each in prepared.model.graph.inputs if each.name == prepared.interface["images"][0]["name"])
    results = (name_of(reader.outputs[0]) for reader in value.consumers())
    for scale, zero in filter(None, map((prepared.scales["tensors"] if prepared.scales else {}).get, results)):
        return -zero * scale, (255 - zero) * scale
    return None


def fills(scaling: Keys, bounds: tuple[float, float]) -> bool:
    """Whether pixels with this scaling reach about as far as a quantizer with these bounds, and no further."""
    low, high = (pick((np.array(end) - scaling["mean"]) / scaling["std"]) for pick, end in ((np.min, 0), (np.max, 255)))
    slack = (high - low) / 8
    return bool(low > bounds[0] - slack and abs(max(-low, high) - max(-bounds[0], bounds[1])) < slack)


def _oddness(black: float, white: float) -> float:
    """How far a range is from any that networks are trained on, as a logarithm."""

    def beyond(value: float, bounds: tuple[float, float]) -> float:
        return math.log(max(bounds[0] / max(value, 1e-9), value / bounds[1], 1))

    width = abs(white - black) or 1e-9
    place = -min(black, white) / width
    return min(beyond(width, each) for each in _WIDTHS) + (abs(place) > 1e-6) * beyond(place, _PLACE_OF_ZERO)


class Balance:
    """How well the biases of a model's first Convs cancel the means that their weights give."""

    def __init__(self, model: ir.Model) -> None:
        folded = run_passes(Editor(model.clone()), FOLDS).model
        convs = (node for node in folded.graph if kind(node) == "Conv" and layers.has_weights(node))
        biases = [(name_of(node.outputs[0]), layers.bias(node)) for node in convs]
        self._biases = dict([(name, bias) for name, bias in biases if np.ptp(bias)][:MOST_LAYERS])
        self.is_telling = len(self._biases) >= FEWEST_LAYERS
        self._session = Session(folded, fetch=list(self._biases)) if self.is_telling else None

    def imbalance(self, samples: Iterable[Arrays]) -> float:
        """1 if they cancel nothing, and about 0.5 for a trained model that is fed rightly. Early layers count more."""
        assert self._session is not None
        runs = [[_some_values(each) for each in self._session.run(feeds).values()] for feeds in samples]
        with np.errstate(all="ignore"):
            shares = [
                _uncancelled(np.hstack(row), bias) for *row, bias in zip(*runs, self._biases.values(), strict=True)
            ]
        return float(np.nan_to_num((2 * np.mean(shares) + np.mean(shares[:EARLY_LAYERS])) / 3, nan=2))


def _some_values(result: np.ndarray) -> np.ndarray:
    planes = result[0].reshape(result.shape[1], -1)
    return planes[:, :: planes.shape[1] // _VALUES_OF_A_CHANNEL | 1].astype(np.float64)


def _uncancelled(values: np.ndarray, bias: np.ndarray) -> float:
    """How much the channels' means vary, over how much they would if the weights and the biases were unrelated."""
    means, spreads = values.mean(axis=1), values.std(axis=1)
    spreads += np.median(spreads) / 10 + 1e-12
    return float(np.var(means / spreads) / (np.var((means - bias) / spreads) + np.var(bias / spreads)))
