"""How far a port's results may be from the known ones, in each key's own unit, so that any language can check it.

The limits are measured on noisy copies of the known input, since a port rounds its resized pixels in its own way.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stages.lib.scoring.maps import from_run_lengths
from stages.lib.scoring.pictures import from_data_uri

MOST_ENTRIES = 10
# A limit is this many times the largest difference that was seen, and at least this share of the key's largest value.
MARGIN, LEAST_SHARE = 3.0, 0.002

Result = Mapping[str, Any]


def tolerance(known: Result, others: Sequence[Result]) -> dict[str, Any]:
    """The manifest's `known.tolerance`."""
    key = next((key for key, value in known.items() if _are_entries(value)), None)
    pairs = [(known, other) for other in others] if key is None else []
    entries = 0
    for index, entry in enumerate(known[key][:MOST_ENTRIES] if key else ()):
        partners = [_partner(index, known[str(key)], other[str(key)]) for other in others]
        if None in partners:
            break
        pairs += [(entry, partner) for partner in partners if partner]
        entries += 1
    within: dict[str, float] = {}
    for name, limit in (each for pair in pairs for each in _limits(*pair)):
        within[name] = max(limit, within.get(name, 0))
    rounded = {name: float(f"{limit:.2g}") if math.isfinite(limit) else None for name, limit in within.items()}
    return {"entries": entries if key else None, "within": rounded}


def _are_entries(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _partner(index: int, known: Sequence[Result], others: Sequence[Result]) -> Result | None:
    """None unless each of the two is the other's nearest, as is not so for a box that comes and goes."""

    def nearest(entry: Result, among: Sequence[Result]) -> Result | None:
        alike = (each for each in among if each["class"] == entry["class"])
        return min(
            alike, key=lambda each: np.abs(np.subtract(each.get("box", 0), entry.get("box", 0))).sum(), default=None
        )

    found = nearest(known[index], others)
    return found if found and nearest(found, known) is known[index] else None


def _limits(known: Result, other: Result) -> Iterator[tuple[str, float]]:
    for name, value in known.items():
        # A model's own outputs are mappings, and may have any name.
        if isinstance(value, dict) and not isinstance(value.get("counts"), list):
            yield from _limits(value, other[name])
        elif name in ("class", "name", "shape"):
            continue
        elif name == "mask":
            yield name, MARGIN * float(np.mean(from_run_lengths(value) != from_run_lengths(other[name]))) + LEAST_SHARE
        elif name == "text":
            yield name, 0 if value == other[name] else math.inf
        else:
            first, second = (_numbers(each) for each in (value, other[name]))
            differences = np.abs(first - second) if first.shape == second.shape else np.array(math.inf)
            seen = differences.mean() if isinstance(value, str) else np.nanmax(differences, initial=0)
            yield name, MARGIN * float(seen) + LEAST_SHARE * float(np.nanmax(np.abs(first), initial=0))


def _numbers(value: Any) -> np.ndarray:
    return np.array(from_data_uri(value) if isinstance(value, str) else value, float)
