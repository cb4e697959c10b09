"""Runs two forms of a model on the same inputs, and stops the build if their outputs differ."""

import numpy as np

from stages.lib.core.errors import UserError
from stages.lib.graph.difference import Difference
from stages.lib.graph.interface import Interface
from stages.lib.graph.probes import probe_feeds
from stages.lib.graph.runtime import Runner

PROBES = 2


def prove_same(
    expected: Runner,
    actual: Runner,
    interface: Interface,
    change: str,
    *,
    min_sqnr_db: float = 80.0,
    any_order: bool = False,
) -> dict[str, Difference]:
    """`any_order` is for graphs that rank their rows, where a change in the last bit can swap two of them."""
    differences: dict[str, Difference] = {}
    for seed in range(PROBES):
        # A graph with open axes gets its last probe at another size.
        opened = interface["open"]
        shapes = opened["other_shapes"] if opened and seed == PROBES - 1 else None
        feeds = probe_feeds(interface, seed, shapes)
        results = actual(feeds)
        for name, reference in expected(feeds).items():
            result = results[name]
            if reference.shape != result.shape:
                raise UserError(f"{change} changed the shape of {name!r} from {reference.shape} to {result.shape}.")
            difference = Difference().add(reference, result)
            if any_order and difference.sqnr_db < min_sqnr_db:
                difference = Difference().add(np.sort(reference, axis=None), np.sort(result, axis=None))
            if difference.sqnr_db < min_sqnr_db:
                raise UserError(
                    f"{change} changed the output {name!r} by up to {difference.max_abs_diff:.3g}, so nothing was "
                    "built. A model that draws random numbers cannot be checked; otherwise try a newer export."
                )
            differences.setdefault(name, Difference()).merge(difference)
    return differences
