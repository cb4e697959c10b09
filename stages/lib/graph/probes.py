"""Seeded random inputs, for checking that two graphs give the same outputs. They are never used to calibrate."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stages.lib.step.predictor import Arrays


def constant_feeds(interface: Mapping[str, Any]) -> Arrays:
    """The inputs that params.yaml gives a value."""
    return {
        spec["name"]: np.array(spec["value"], dtype=spec["dtype"]).reshape(spec["shape"])
        for spec in interface["inputs"]
        if "value" in spec
    }


def probe_feeds(interface: Mapping[str, Any], seed: int = 0, shapes: Mapping[str, list[int]] | None = None) -> Arrays:
    """`shapes` replaces the interface's shapes, for a graph with open axes."""
    random = np.random.default_rng(seed)
    feeds = constant_feeds(interface)
    for spec in interface["inputs"]:
        shape = shapes[spec["name"]] if shapes else spec["shape"]
        if spec["name"] in feeds:
            feeds[spec["name"]] = np.resize(feeds[spec["name"]], shape)
            continue
        dtype = np.dtype(spec["dtype"])
        values: np.ndarray
        if dtype.kind == "f":
            values = random.random(shape, dtype=np.float32)
        else:
            # Wider integers may be indices, and only 0 and 1 are sure to be in range.
            values = random.integers(0, 256 if dtype == np.uint8 else 2, shape)
        feeds[spec["name"]] = np.asarray(values).astype(dtype)
    return feeds
