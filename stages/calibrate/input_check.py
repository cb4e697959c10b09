"""Shows the range that the model was fed, since wrong preprocessing raises no error of its own."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from stages.lib.core.console import say, warn
from stages.lib.graph.boundary import network_input
from stages.lib.graph.statistics import Statistics
from stages.lib.graph.walk import name_of

# Every usual normalisation leaves a range at least 1 wide.
SUSPECT_WIDTH = 0.1


def check_input(graph: ir.Graph, interface: Mapping[str, Any], statistics: Statistics) -> None:
    for value in graph.inputs:
        if value.name not in {image["name"] for image in interface["images"]}:
            continue
        fed, seen = statistics.get(name_of(value)), statistics.get(name_of(network_input(value)))
        if fed:
            say(f"the input {value.name!r} ranged from {fed.low:.4g} to {fed.high:.4g}")
        if fed and seen and seen is not fed and _shrank(fed.high - fed.low, seen.high - seen.low, seen.high):
            warn(
                f"the graph normalises {value.name!r} itself, and leaves only {seen.low:.4g} to {seen.high:.4g}. "
                "It may be normalised twice: try `mean: 0` and `std: 1` under `preprocess`."
            )


def _shrank(before: float, after: float, highest: float) -> bool:
    """Subtracting a mean meant for 0-255 from a small input leaves every value negative."""
    return after < min(SUSPECT_WIDTH, before / 10) or (highest < 0 and before < 10)
