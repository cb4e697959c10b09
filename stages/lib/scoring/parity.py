"""Compares a converted body with its source, in the toolchain of the runtime that runs it. It needs only numpy."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.core.console import say, warn
from stages.lib.core.errors import UserError
from stages.lib.core.files import read_json, write_json
from stages.lib.core.predictor import Arrays
from stages.lib.graph.difference import Difference
from stages.lib.scoring.store import SampleStore

# In fp32, as a share of each output's range.
TOLERANCE = 1e-3
# After a threshold or a rounding, a last bit moves a few elements by a whole step.
STEPPED_SHARE = 1e-3
# A map of probabilities may be all but 0 on every sample, and is then mostly rounding.
NEGLIGIBLE_PROBABILITY = 1e-6
DOUBTFUL_DB = 10

Predict = Callable[[Mapping[str, np.ndarray]], Arrays]


class Parity:
    """`folder` holds what `stages.lib.scoring.reference` wrote. `record` is the content of parity.json."""

    def __init__(self, folder: Path) -> None:
        self._store = SampleStore(folder)
        self.record: dict[str, Any] = read_json(folder / "reference.json") | {"checks": {}}

    def inputs(self, index: int = 0) -> Arrays:
        return self._store.read("inputs", index)

    def require_same(self, label: str, predict: Predict) -> None:
        """For fp32. Where TopK meets a tie, the last bit decides, and moves or replaces whole rows.

        So a graph with TopK passes if it matches on one sample, or on most of them with the values in any order.
        """
        pairs = self._run(label, predict)
        rows = self._measure(label, pairs)
        if self.record["ranks"]:
            in_order = [self._match(self._rows([pair], rows)) for pair in pairs]
            any_order = [self._match(self._rows([_sorted(pair)], rows)) for pair in pairs]
            if any(in_order) or 2 * sum(any_order) > len(pairs):
                say(f"parity: {label} matches the source on {sum(in_order)} of {len(pairs)} samples, row for row")
                return
        for name, row in rows.items():
            if not self._match({name: row}):
                what = f"differs by up to {row['max_abs_diff']:.3g}, in a range of {row['range']:.3g}"
                raise UserError(
                    f"{label} computes something else than the source: its output {name!r} "
                    f"{what if row['finite'] else 'holds NaN or infinity'}. The limit is {TOLERANCE:g} of the range. "
                    "Please report this. A `cut` before the operator at fault gets past it."
                )
        worst = max(row["max_abs_diff"] / row["range"] for row in rows.values())
        say(f"parity: {label} is within {worst:.1g} of each output's range, on {len(pairs)} samples")

    def require_close(self, label: str, predict: Predict, advice: str) -> None:
        """For fp16 and int8. The user has asked for a loss, so only NaN or infinity is an error."""
        pairs = self._run(label, predict)
        rows = self._measure(label, [_sorted(pair) for pair in pairs] if self.record["ranks"] else pairs)
        for name, row in rows.items():
            if not row["finite"]:
                raise UserError(f"{label} gives NaN or infinity in {name!r}, and the source does not. {advice}")
            if row["sqnr_db"] < DOUBTFUL_DB and pairs[0][0][name].dtype.kind == "f":
                warn(f"in {label}, {name!r} is only {row['sqnr_db']:.0f} dB above its error. {advice}")
        say(f"parity: {label} has an SQNR of {min(row['sqnr_db'] for row in rows.values()):g} dB in its worst output")

    def save(self, path: Path) -> None:
        write_json(path, self.record)

    def _run(self, label: str, predict: Predict) -> list[tuple[Arrays, Arrays]]:
        pairs = [(self._store.read("expected", i), predict(self.inputs(i))) for i in self._store.indices("expected")]
        for expected, actual in pairs:
            for name, array in expected.items():
                if actual[name].shape != array.shape:
                    shapes = f"the shape {list(actual[name].shape)}, where the source has {list(array.shape)}"
                    raise UserError(
                        f"{label} gives {name!r} {shapes}. Cut before the operator that decides that shape."
                    )
        return pairs

    def _measure(self, label: str, pairs: list[tuple[Arrays, Arrays]]) -> dict[str, dict[str, Any]]:
        self.record["checks"][label] = self._rows(pairs, {})
        return self.record["checks"][label]

    def _rows(self, pairs: list[tuple[Arrays, Arrays]], known: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        rows = {}
        for name in pairs[0][0]:
            expected, actual = (_joined(pair[side][name] for pair in pairs) for side in (0, 1))
            rows[name] = _compare(expected, actual, known[name]["range"] if name in known else _range(expected))
        return rows

    def _match(self, rows: Mapping[str, Mapping[str, Any]]) -> bool:
        allowed = STEPPED_SHARE if self.record["stepped"] else 0
        return all(row["finite"] and row["share_beyond_tolerance"] <= allowed for row in rows.values())


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays]).astype(np.float64)


def _sorted(pair: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
    expected, actual = ({name: np.sort(array, axis=None) for name, array in side.items()} for side in pair)
    return expected, actual


def _range(values: np.ndarray) -> float:
    """Of the finite values, or their size if they are few or all the same."""
    finite = values[np.abs(values) < 1e38]
    return float((np.ptp(finite) if finite.size > 4 else 0) or np.abs(finite).max(initial=0) or 1)


def _compare(expected: np.ndarray, actual: np.ndarray, extent: float) -> dict[str, Any]:
    difference = Difference().add(expected, actual)
    probabilities = bool(((expected >= 0) & (expected <= 1)).all())
    limit = max(TOLERANCE * extent, NEGLIGIBLE_PROBABILITY * probabilities)
    beyond = ~np.isclose(actual, expected, rtol=0, atol=limit, equal_nan=True)
    return {
        "range": float(f"{extent:.4g}"),
        "max_abs_diff": float(f"{difference.max_abs_diff:.3g}"),
        "sqnr_db": round(difference.sqnr_db, 1),
        "share_beyond_tolerance": float(f"{beyond.sum() / max(beyond.size, 1):.3g}"),
        "finite": not difference.broken,
    }
