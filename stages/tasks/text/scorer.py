"""Task `text`: the share of lines that are right, the character error rate, and the share that equal float's."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.metrics import ENOUGH_LABELLED, Doubt
from stages.lib.samples.samples import Sample
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.margins import Sums, share_margin
from stages.lib.scoring.scorer import Scorer, Setup
from stages.tasks.text.results import read_line
from stages.tasks.text.settings import TextTask

# With a character error rate above this, a model reads nothing.
UNREADABLE = 90


@dataclass(frozen=True)
class Lines:
    label: str | None
    reference: str
    candidate: str


def edit_distance(first: str, second: str) -> int:
    if first == second:
        return 0
    row = list(range(len(second) + 1))
    for done, letter in enumerate(first, 1):
        above, row = row, [done]
        for place, other in enumerate(second):
            row.append(min(above[place] + (letter != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]


class TextScorer(Scorer[Lines]):
    def __init__(self, setup: Setup[TextTask]) -> None:
        super().__init__(setup)
        self._task = setup.task
        if setup.labels and not (self._task.tokens or setup.function):
            raise UserError("To score text against labels, set `task.characters` to the model's, in its order.")
        self._counts: Counter[str] = Counter()
        self._float_right = Sums(2)
        # Two of each are enough to tell that they vary.
        self._float_lines: set[str] = set()
        self._lines: set[str] = set()

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Lines:
        return Lines(self.setup.truth(sample), read_line(reference, self.setup), read_line(candidate, self.setup))

    def record(self, measured: Lines) -> None:
        self._counts.update(images=1, equal=int(measured.reference == measured.candidate))
        self.by_sample.add("agreement", 100 * (measured.reference == measured.candidate), 1)
        for seen, line in ((self._float_lines, measured.reference), (self._lines, measured.candidate)):
            if len(seen) < 2:
                seen.add(line)
        if measured.label is None:
            return
        label, expected, given = map(self._comparable, (measured.label, measured.reference, measured.candidate))
        self._counts.update(labelled=1, characters=len(label), lost=int(expected == label != given))
        self._float_right.add([100 * (expected == label), 1])
        for prefix, line in (("", given), ("float_", expected)):
            for name, count, total in (
                ("exact", int(line == label), 1),
                ("cer", edit_distance(line, label), len(label)),
            ):
                self._counts[prefix + name] += count
                self.by_sample.add(prefix + name, 100 * count, total)
        self._counts.update(other_case=int(expected != label and expected.casefold() == label.casefold()))

    def _comparable(self, line: str) -> str:
        return unicodedata.normalize("NFC", line.casefold() if self._task.ignore_case else line)

    def metrics(self) -> dict[str, float]:
        totals = {"exact": "labelled", "float_exact": "labelled", "cer": "characters", "float_cer": "characters"}
        found = {name: (self._counts[name], self._counts[total]) for name, total in totals.items()}
        found |= {} if self.unscored() else {"agreement": (self._counts["equal"], self._counts["images"])}
        return {name: round(100 * count / total, 2) for name, (count, total) in found.items() if total}

    def resampled_float(self) -> np.ndarray:
        return self._float_right.ratios(0, 1)[1:]

    def margin(self) -> float | None:
        counts = self._counts
        if counts["labelled"]:
            gained = counts["lost"] + counts["exact"] - counts["float_exact"]
            return share_margin(counts["lost"], gained, counts["labelled"])
        return None if self.unscored() else share_margin(counts["images"] - counts["equal"], 0, counts["images"])

    def loss(self, measured: Lines) -> float:
        return edit_distance(measured.reference, measured.candidate)

    def example(self, sample: Sample, measured: Lines) -> dict[str, Any]:
        return {"label": measured.label, "strings": {"float": measured.reference, "artifact": measured.candidate}}

    def collapse(self) -> str | None:
        if self.unscored():
            return None
        if len(self._lines) == 1 < len(self._float_lines):
            return "the same text for every image" if any(self._lines) else "no text for any image"
        equal, count = self._counts["equal"], self._counts["images"]
        return f"float's text on only {equal} of {count} images" if count >= 20 and equal <= count / 20 else None

    def unscored(self) -> str | None:
        if not any(self._float_lines):
            return "The float model reads no text in any image. Check `preprocess` and `task.blank`."
        if len(self._float_lines) == 1 and self._counts["images"] >= 8:
            return "The float model reads the same text in every image. Check `preprocess` and `task.blank`."
        return None

    def doubts(self) -> list[Doubt]:
        message = "Many of the float model's lines differ from the labels only in case. Set `task.ignore_case`."
        return [Doubt("case", message)] if self._counts["other_case"] > self._counts["labelled"] / 5 else []

    def float_failure(self) -> str | None:
        rate, count = self.metrics().get("float_cer", 0), self._counts["labelled"]
        if rate > UNREADABLE and count >= ENOUGH_LABELLED:
            return f"a character error rate of {rate:.0f} on {count} labelled images"
        return None


SCORER = TextScorer
