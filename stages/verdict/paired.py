"""Compares two builds on the samples that they share, from the files that `stages.lib.scoring.by_sample` writes.

Each score is worked out again on those samples. The margin of the difference is from a delete-a-group jackknife (Kott,
2001): the samples are dealt into groups, and both builds are scored once without each group. That takes few enough
passes for plain Python, so a verdict needs no toolchain.

`python -m stages.verdict.paired` reads a JSON list of [earlier file, later file, names of metrics] from standard input,
and prints for each the `Paired` figures by metric.
"""

import functools
import json
import math
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from stages.lib.declare.notices import student

GROUPS = 40
MAX_DB = 120.0
# COCO's levels of recall, to the last bit.
RECALLS = [step * 0.01 for step in range(101)]

Kept = Sequence[int]
"""For each sample, 1 if it counts and 0 if not."""
Score = Callable[[Kept], float | None]
"""None if those samples hold nothing to score."""


@dataclass(frozen=True)
class Paired:
    then: float
    now: float
    margin: float
    """The half-width of a 95% interval on their difference."""
    shared: int
    before: int
    """How many samples the earlier build was scored on."""
    relabelled: int
    """How many of those are still there, but with other labels or none."""


def _sums(rows: list[list[float]], kept: Kept) -> list[float]:
    """A row is a sample's place, and then its figures."""
    return [math.fsum(column) for column in zip(*(row[1:] for row in rows if kept[int(row[0])]), strict=True)]


def _ratio(rows: list[list[float]]) -> Score:
    """A part counts only where its last figure is above 0 in some sample."""
    return lambda kept: sums[0] / sums[1] if (sums := _sums(rows, kept)) and sums[-1] else None


def _sqnr(rows: list[list[float]]) -> Score:
    def score(kept: Kept) -> float | None:
        if not (sums := _sums(rows, kept)):
            return None
        signal, noise = sums
        return (
            MAX_DB
            if not noise
            else -MAX_DB
            if not signal
            else max(-MAX_DB, min(MAX_DB, 10 * math.log10(signal / noise)))
        )

    return score


def _cosine(rows: list[list[float]]) -> Score:
    def score(kept: Kept) -> float | None:
        if not (sums := _sums(rows, kept)):
            return None
        product, first, second = sums
        return product / math.sqrt(first) / math.sqrt(second) if first and second else float(first == second)

    return score


def _coco_precision(part: dict[str, Any]) -> Score:
    """`found` has the sample of each of a class's detections, best first, and `truths` that of each true object.

    For each threshold, `true` and `ignored` list the ranks of the detections that are so.
    """
    found, truths = part["found"], part["truths"]
    events = [
        sorted([*((rank, found[rank], 1) for rank in true), *((rank, found[rank], 0) for rank in ignored)])
        for true, ignored in zip(part["true"], part["ignored"], strict=True)
    ]

    def score(kept: Kept) -> float | None:
        if not (count := sum(map(kept.__getitem__, truths))):
            return None
        seen, total = list(accumulate(map(kept.__getitem__, found))), 0.0
        reached = [0, *(bisect_right(RECALLS, hits / count) for hits in range(1, count + 1))]
        for listed in events:
            precisions: list[float] = []
            ignored, best = 0, 0.0
            for rank, sample, is_true in listed:
                if kept[sample] and is_true:
                    precisions.append((len(precisions) + 1) / (seen[rank] - ignored))
                elif kept[sample]:
                    ignored += 1
            for hits in range(len(precisions), 0, -1):
                best = max(best, precisions[hits - 1])
                total += best * (reached[hits] - reached[hits - 1])
        return 100 * total / len(RECALLS) / len(events)

    return score


def _ranked_precision(part: dict[str, Any]) -> Score:
    """`found` has the samples, best first. `true` has each with the tag, and the last rank that it ties with."""

    def score(kept: Kept) -> float | None:
        if not (ends := sorted(end for sample, end in part["true"] if kept[sample])):
            return None
        seen = list(accumulate(map(kept.__getitem__, part["found"])))
        return 100 * sum(bisect_right(ends, end) / seen[end] for end in ends) / len(ends)

    return score


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


KINDS: dict[str, tuple[Callable[[Any], Score], Callable[[Sequence[float]], float]]] = {
    "ratio": (_ratio, _mean),
    "sqnr": (_sqnr, min),
    "cosine": (_cosine, min),
    "coco_precision": (_coco_precision, _mean),
    "ranked_precision": (_ranked_precision, _mean),
}
"""How each part of a column is scored, and how the parts are joined. A part is a class or an output."""


class Results:
    """One build's file."""

    def __init__(self, path: str) -> None:
        record = json.loads(Path(path).read_bytes())
        self.samples, self.columns = record["samples"], record["scores"]
        self._known: dict[Hashable, list[float | None]] = {}

    def places(self, with_labels: bool) -> dict[tuple[str, int], int]:
        """By each sample's hash, and by which copy of that sample it is."""
        copies: Counter[str] = Counter()
        found = {}
        for place, hashes in enumerate(self.samples):
            if key := hashes[with_labels]:
                copies[key] += 1
                found[key, copies[key]] = place
        return found

    def scores(self, name: str, places: tuple[int, ...]) -> list[float | None]:
        """On these samples, and then without each group of them."""
        if (name, places) not in self._known:
            of_part, join = KINDS[self.columns[name]["kind"]]
            parts, groups = [*map(of_part, self.columns[name]["parts"])], min(GROUPS, len(places))

            def without(group: int | None) -> float | None:
                kept = [0] * len(self.samples)
                for position, place in enumerate(places):
                    kept[place] = int(position % groups != group)
                values = [value for part in parts if (value := part(kept)) is not None]
                return join(values) if values else None

            self._known[name, places] = [*map(without, [None, *range(groups)])]
        return self._known[name, places]


def compare(then: Results, now: Results, name: str) -> Paired | None:
    """None if either lacks the score, or if they share too little for a margin."""
    if name not in then.columns or name not in now.columns:
        return None
    with_labels = then.columns[name]["labels"]
    before, after = then.places(with_labels), now.places(with_labels)
    shared = sorted(before.keys() & after.keys())
    sides = (side.scores(name, tuple(places[key] for key in shared)) for side, places in ((then, before), (now, after)))
    (old, new), *others = zip(*sides, strict=True)
    changes = [second - first for first, second in others if first is not None and second is not None]
    if old is None or new is None or len(changes) < 2:
        return None
    centre, count = _mean(changes), len(changes)
    margin = student(count) * math.sqrt((count - 1) / count * sum((each - centre) ** 2 for each in changes))
    shown = {hashes[0] for hashes in now.samples}
    relabelled = sum(then.samples[place][0] in shown for key, place in before.items() if key not in after)
    return Paired(round(old, 6), round(new, 6), round(margin, 6), len(shared), len(before), relabelled)


def main() -> None:
    read, answers = functools.cache(Results), []
    for then, now, names in json.load(sys.stdin):
        found = {name: compare(read(then), read(now), name) for name in names}
        answers.append({name: asdict(each) for name, each in found.items() if each})
    print(json.dumps(answers))


if __name__ == "__main__":
    main()
