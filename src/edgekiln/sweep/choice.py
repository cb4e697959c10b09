"""Ranks a sweep's rows. One row is worse than another only by more than chance would give."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import Any

from edgekiln.review.pairing import Figures
from edgekiln.sweep.grid import Combination

# The least share by which two timings must differ to be ranked. A machine that is seen to drift needs more.
TIMING_SHARE = 0.05
TIMED = ("latency_ms", "speedup")
# A row that fails for one of these reasons has scores that mean what they say.
SOUND_FAILURES = ("gate", "loss", "regression", "incomparable", "no_base", "unconfirmed")
Metric = Mapping[str, Any]
"""As the pipeline declares it."""


@dataclass(frozen=True, eq=False)
class Row:
    combination: Combination
    is_current: bool = False
    """Whether params.yaml has these settings now."""
    float_model: str = ""
    """Equal for rows that were timed beside the same float model."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Empty if it could not be built."""
    verdict: Mapping[str, Any] = field(default_factory=lambda: {"passed": False, "reasons": [], "notes": []})
    gates: Sequence[Mapping[str, Any]] = ()

    def __str__(self) -> str:
        return f"#{self.combination.number}"


@dataclass(frozen=True)
class Ranking:
    rows: Sequence[Row]
    preferred: Metric
    accuracy: Metric | None
    cost: Metric
    """With `accuracy`, what the front is drawn on. One of the two is `preferred`."""
    paired: Mapping[frozenset[Row], Figures]

    @property
    def axes(self) -> list[Metric]:
        """The preferred one first."""
        return [self.preferred, *(each for each in (self.accuracy, self.cost) if each and each != self.preferred)]

    def is_scored(self, row: Row) -> bool:
        is_sound = all(each["kind"] in SOUND_FAILURES for each in row.verdict["reasons"])
        return is_sound and all(each["name"] in row.metrics for each in self.axes)

    def _float_times(self, row: Row) -> list[float]:
        twins = (each for each in self.rows if each.float_model == row.float_model)
        return [each.metrics["float_latency_ms"] for each in twins if "float_latency_ms" in each.metrics]

    @cached_property
    def timing_share(self) -> float:
        """How much the machine's speed changed, by the times of one float model in several rows."""
        return max(
            [TIMING_SHARE, *(max(times) / min(times) - 1 for times in map(self._float_times, self.rows) if times)]
        )

    def value(self, row: Row, metric: Metric) -> float:
        """A latency is taken beside its float model's, which cancels such a change among the rows that share that."""
        if metric["name"] == "latency_ms" and "float_latency_ms" in row.metrics:
            return float(row.metrics["latency_ms"] / row.metrics["float_latency_ms"] * median(self._float_times(row)))
        return float(row.metrics[metric["name"]])

    def worse_by(self, row: Row, other: Row, metric: Metric) -> tuple[float, float]:
        """And the margin of that. Rows with different holdouts are compared on the samples that they share."""
        name, sign = metric["name"], 1 if metric["lower_is_better"] else -1
        values = self.value(row, metric), self.value(other, metric)
        share = TIMING_SHARE if row.float_model == other.float_model or name == "speedup" else self.timing_share
        if metric["is_cost"] or row is other:
            return sign * (values[0] - values[1]), share * min(values) if name in TIMED else 0.0
        if pair := self.paired.get(frozenset({row, other}), {}).get(name):
            is_later = row.combination.number > other.combination.number
            return sign * (pair["now"] - pair["then"]) * (1 if is_later else -1), pair["margin"]
        return sign * (values[0] - values[1]), math.hypot(*(each.metrics.get("margin", 0) for each in (row, other)))

    def is_worse(self, row: Row, other: Row, metric: Metric) -> bool:
        drop, margin = self.worse_by(row, other, metric)
        return drop > margin

    def best(self, rows: Sequence[Row], metric: Metric) -> Row:
        return min(rows, key=lambda row: self.value(row, metric) * (1 if metric["lower_is_better"] else -1))

    def front(self) -> list[Row]:
        """The rows that no other beats on one axis while it is no worse on the other."""
        scored = [*filter(self.is_scored, self.rows)]

        def beats(one: Row, other: Row) -> bool:
            wins, losses = (
                any(self.is_worse(a, b, axis) for axis in self.axes) for a, b in ((other, one), (one, other))
            )
            return wins and not losses

        return [row for row in scored if not any(beats(other, row) for other in scored)]

    def tied(self) -> list[Row]:
        """The passing rows that cannot be told from the best of them, on the preferred axis and then on the other."""
        rows = [row for row in self.rows if row.verdict["passed"] and self.is_scored(row)]
        for metric in self.axes if rows else ():
            best = self.best(rows, metric)
            rows = [row for row in rows if not self.is_worse(row, best, metric)]
        return rows

    def choice(self) -> Row | None:
        """Among equals, today's settings stay."""
        tied = self.tied()
        return next((row for row in tied if row.is_current), self.best(tied, self.preferred)) if tied else None

    def nearest(self) -> Row | None:
        """Where none passes: the row with the fewest reasons, and then with the least miss of its gates."""
        built = [row for row in self.rows if row.metrics]

        def distance(row: Row) -> tuple[bool, int, float, float]:
            accuracy = row.metrics.get(self.accuracy["name"], 0) if self.accuracy else 0
            sign = 1 if self.accuracy and self.accuracy["lower_is_better"] else -1
            return not self.is_scored(row), len(row.verdict["reasons"]), sum(map(_miss, row.gates)), sign * accuracy

        return min(built, key=distance, default=None)


def _miss(gate: Mapping[str, Any]) -> float:
    """As a share of the figure that would just pass."""
    if gate["passed"] is not False or gate["value"] is None:
        return 0.0
    if gate["bound"] in ("min", "max"):
        return abs(gate["value"] - gate["limit"]) / (abs(gate["limit"]) or 1)
    baseline = gate["baseline"] or 0
    return max(abs(gate["value"] - baseline) - gate["limit"], 0) / (abs(baseline) or 1)
