"""Compares each step of a conversion (a hop) with the source, and stops at the first whose outputs differ."""

from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import numpy as np

from stages.lib.core.console import say, warn
from stages.lib.core.errors import UserError
from stages.lib.core.files import read_json, write_json
from stages.lib.graph.difference import Difference
from stages.targets.coreml.features import Arrays
from stages.targets.coreml.handoff import Handoff
from stages.targets.coreml.picks import Picks, spread

Run = Callable[[Arrays, Picks], Arrays]


class Row(TypedDict):
    """How one output differs from the source's."""

    range: float
    max_abs_diff: float
    sqnr_db: float
    share_beyond_tolerance: float
    finite: bool


Rows = dict[str, Row]

# The difference allowed in fp32, as a share of each output's range.
TOLERANCE = 1e-3
# The share of elements that may differ in a graph that rounds or compares, where a last bit can flip a result.
STEPPED_SHARE = 1e-3
# In fp16 and with compressed weights, the limits are signal-to-noise ratios: for an error, and for a warning.
LEAST_DB, DOUBTFUL_DB = 15, 30
# In fp16, two scores count as tied if they are this close, as a share of their range.
TIE_IN_FP16 = 0.1
# Probabilities can all be nearly 0 for a sample, and are then mostly rounding. Differences this small are ignored.
NEGLIGIBLE_IN_FP32, NEGLIGIBLE_IN_FP16 = 1e-6, 1e-3

HOPS = {
    "onnx": "the rewritten ONNX graph",
    "torch": "the PyTorch module",
    "mil": "the MIL program in fp32",
    "package": "the saved package",
    "compressed": "the compressed package",
}


class Parity:
    """Keeps its record in the handoff folder, so that the steps in each toolchain can add their hops."""

    def __init__(self, handoff: Handoff) -> None:
        self._handoff = handoff
        self.record: dict[str, Any] = read_json(handoff.parity)

    @classmethod
    def start(cls, handoff: Handoff, *, synthetic: bool, stepped: bool, probabilities: list[str]) -> "Parity":
        record = {"samples": len(handoff.indices("expected")), "synthetic": synthetic, "stepped": stepped}
        write_json(handoff.parity, record | {"probabilities": probabilities, "hops": {}})
        return cls(handoff)

    def require_same(self, hop: str, run: Run, advice: str) -> None:
        allowed = STEPPED_SHARE if self.record["stepped"] else 0
        for output, row in self._differing(self._measure(hop, run, TOLERANCE), NEGLIGIBLE_IN_FP32):
            if row["share_beyond_tolerance"] > allowed or not row["finite"]:
                raise self._failure(hop, output, f"The limit is {TOLERANCE:g} of the range. {advice}")

    def require_close(self, hop: str, run: Run, advice: str, *, lossy: bool = False) -> None:
        """With `lossy`, the user has asked for compression, so only NaN or infinity is an error."""
        for output, row in self._differing(self._measure(hop, run, TIE_IN_FP16), NEGLIGIBLE_IN_FP16):
            if not row["finite"] or (row["sqnr_db"] < LEAST_DB and not lossy):
                raise self._failure(hop, output, advice)
            if row["sqnr_db"] < (LEAST_DB if lossy else DOUBTFUL_DB):
                warn(f"in {HOPS[hop]}, {output!r} has an SQNR of only {row['sqnr_db']:.0f} dB. {advice}")

    def show(self) -> None:
        hops = self.record["hops"]
        kind = "synthetic inputs" if self.record["synthetic"] else "samples"
        say(f"parity: the largest difference from the source over {self.record['samples']} {kind}")
        outputs = hops["onnx"]
        width = max(len(name) for name in outputs)
        say(f"  {'':{width}}" + "".join(f"{title:>12}" for title in ("range", *hops)))
        for name, first in outputs.items():
            figures = [first["range"], *(rows[name]["max_abs_diff"] for rows in hops.values())]
            say(f"  {name:{width}}" + "".join(f"{figure:>12.3g}" for figure in figures))

    def _differing(self, rows: Rows, negligible: float) -> Iterator[tuple[str, Row]]:
        for output, row in rows.items():
            if output not in self.record["probabilities"] or row["max_abs_diff"] > negligible or not row["finite"]:
                yield output, row

    def _measure(self, hop: str, run: Run, tie: float) -> Rows:
        handoff = self._handoff
        pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        for index in handoff.indices("expected"):
            actual = run(handoff.read("inputs", index), Picks(handoff.read("picks", index).values(), tie))
            for name, expected in handoff.read("expected", index).items():
                if actual[name].shape != expected.shape:
                    raise UserError(
                        f"{HOPS[hop]} gives {name!r} the shape {list(actual[name].shape)}, "
                        f"where the source has {list(expected.shape)}. Try the other `toolchain`."
                    )
                pairs.setdefault(name, []).append((expected, actual[name]))
        rows = {name: _compare(*map(np.stack, zip(*each, strict=True))) for name, each in pairs.items()}
        self.record["hops"][hop] = rows
        write_json(handoff.parity, self.record)
        return rows

    def _failure(self, hop: str, output: str, advice: str) -> UserError:
        self.show()
        row = self.record["hops"][hop][output]
        what = f"differs by up to {row['max_abs_diff']:.3g}, in a range of {row['range']:.3g}"
        return UserError(
            f"{HOPS[hop]} computes something else than the source: its output {output!r} "
            f"{what if row['finite'] else 'holds NaN or infinity'}. {advice}"
        )


def _compare(expected: np.ndarray, actual: np.ndarray) -> Row:
    difference, extent = Difference().add(expected, actual), spread(expected)
    beyond = ~np.isclose(actual, expected, rtol=0, atol=TOLERANCE * extent, equal_nan=True)
    return {
        "range": float(f"{extent:.4g}"),
        "max_abs_diff": float(f"{difference.max_abs_diff:.3g}"),
        "sqnr_db": round(difference.sqnr_db, 1),
        "share_beyond_tolerance": float(f"{beyond.mean():.3g}"),
        "finite": not difference.broken,
    }
