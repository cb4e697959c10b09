"""Task `multilabel`: F1 over all pairs of an image and a tag, and the mean of the tags' average precisions."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.lib.declare.metrics import ENOUGH_LABELLED, Doubt
from stages.lib.samples.samples import Sample
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.maps import are_probabilities
from stages.lib.scoring.margins import Sums, resampled_margin
from stages.lib.scoring.scorer import Scorer, Setup
from stages.tasks.classification.results import likeliest, vector
from stages.tasks.multilabel.results import probabilities
from stages.tasks.multilabel.settings import MultilabelTask

TAGS_SHOWN = 4
ENOUGH_TAGS = 20
NAMES = {"agreement": "agreement", "float": "float_f1", "artifact": "f1"}


@dataclass(frozen=True)
class Tags:
    truth: np.ndarray | None
    reference: np.ndarray
    candidate: np.ndarray
    is_raw: bool
    """Whether the float model's output looked like logits."""


def average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    """Equal scores count together, so that their order does not matter."""
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    hits = truth[order].cumsum()[ends]
    return float(100 * (np.diff(hits, prepend=0) * hits / (ends + 1)).sum() / hits[-1])


def _ranking(truth: np.ndarray, scores: np.ndarray, places: np.ndarray) -> dict[str, Any]:
    """One tag, as `stages.verdict.paired` reads it."""
    order, true = np.argsort(-scores, kind="stable"), np.flatnonzero(truth)
    ends = np.searchsorted(-scores[order], -scores[true], side="right") - 1
    return {"found": places[order[: ends.max() + 1]].tolist(), "true": np.column_stack([places[true], ends]).tolist()}


class MultilabelScorer(Scorer[Tags]):
    def __init__(self, setup: Setup[MultilabelTask]) -> None:
        super().__init__(setup)
        self._task = setup.task
        # Each holds twice the tags that both sides have, and the tags of either side.
        self._sums = {side: Sums(2) for side in ("agreement", "float", "artifact")}
        self._labelled: list[np.ndarray] = []
        self._places: list[int] = []
        self._are_raw: set[bool] = set()
        self._sure: Counter[int] = Counter()
        self._agreed: Counter[int] = Counter()
        self._float_answers: set[bytes] = set()

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Tags:
        expected, tags = probabilities(reference, self.setup), self.setup.truth(sample)
        if tags:
            self.setup.check_class(sample, max(tags), len(expected))
        truth = None if tags is None else np.isin(np.arange(len(expected)), tags)
        is_raw = not are_probabilities(vector(reference, self.setup))
        return Tags(truth, expected, probabilities(candidate, self.setup), is_raw)

    def record(self, measured: Tags) -> None:
        expected, given = (each >= self._task.threshold for each in (measured.reference, measured.candidate))
        pairs = {"agreement": (expected, given)}
        if measured.truth is not None:
            pairs |= {"float": (measured.truth, expected), "artifact": (measured.truth, given)}
            self._labelled.append(np.array([measured.truth, measured.reference, measured.candidate], np.float32))
            self._places.append(self.by_sample.place)
        for side, (truth, found) in pairs.items():
            self._sums[side].add([both := 2 * (truth & found).sum(), either := truth.sum() + found.sum()])
            self.by_sample.add(NAMES[side], 100 * both, either)
        self.class_count = len(expected)
        self._are_raw.add(measured.is_raw)
        self._sure.update(np.flatnonzero(measured.reference >= (1 + self._task.threshold) / 2).tolist())
        self._agreed.update(np.flatnonzero(expected & given).tolist())
        if len(self._float_answers) < 2:
            self._float_answers.add(expected.tobytes())

    def finish(self) -> None:
        if not self._labelled:
            return
        truth, *sides = np.stack(self._labelled, axis=2)
        for name, side in zip(("float_label_map", "label_map"), sides, strict=True):
            tags = (
                _ranking(row, scores, np.array(self._places))
                for row, scores in zip(truth, side, strict=True)
                if row.any()
            )
            self.by_sample.set(name, "ranked_precision", [*tags])

    def _f1(self, side: str) -> np.ndarray:
        return 100 * self._sums[side].ratios(0, 1)

    def _precisions(self) -> dict[int, list[float]]:
        """For each tag that some image is labelled with: the float model's, and the artifact's."""
        truth, *sides = np.stack(self._labelled, axis=2)
        return {i: [average_precision(row, side[i]) for side in sides] for i, row in enumerate(truth) if row.any()}

    def metrics(self) -> dict[str, float]:
        found = {"f1": self._f1("artifact")[0], "float_f1": self._f1("float")[0]}
        if self._labelled and (precisions := self._precisions()):
            found["float_label_map"], found["label_map"] = np.mean([*precisions.values()], axis=0)
        found |= {} if self.unscored() else {"agreement": self._f1("agreement")[0]}
        return {name: round(float(value), 2) for name, value in found.items() if np.isfinite(value)}

    def resampled_float(self) -> np.ndarray:
        return self._f1("float")[1:]

    def blind_score(self) -> float:
        """That of giving every image the most frequent tags, as many as is best."""
        counts = -np.sort(-np.sum([each[0] for each in self._labelled], axis=0))
        given = len(self._labelled) * np.arange(1, len(counts) + 1)
        return round(float((200 * counts.cumsum() / (given + counts.sum())).max()), 2)

    def margin(self) -> float | None:
        if self._labelled:
            return resampled_margin((self._f1("float") - self._f1("artifact"))[1:], len(self._labelled))
        return None if self.unscored() else resampled_margin(self._f1("agreement")[1:], self._sums["agreement"].count)

    def classes(self) -> list[dict[str, Any]]:
        return [
            {"class": self.setup.class_name(index), "ap": round(own, 2), "float_ap": round(of_float, 2), "boxes": None}
            for index, (of_float, own) in (self._precisions() if self._labelled else {}).items()
        ]

    def loss(self, measured: Tags) -> float:
        changed = (measured.reference >= self._task.threshold) != (measured.candidate >= self._task.threshold)
        return float(changed.sum() + np.abs(measured.reference - measured.candidate).max())

    def example(self, sample: Sample, measured: Tags) -> dict[str, Any]:
        """The tags that changed most, on both sides."""
        name, truth = self.setup.class_name, [] if measured.truth is None else np.flatnonzero(measured.truth).tolist()
        changes = np.abs(measured.reference - measured.candidate) + measured.reference / 10
        sides = {"float": measured.reference, "artifact": measured.candidate}
        tags = {
            side: [
                {"class": name(index), "score": round(float(scores[index]), 3), "right": index in truth}
                for index in likeliest(changes, TAGS_SHOWN)
            ]
            for side, scores in sides.items()
        }
        return {"label": ", ".join(map(name, truth)), "answers": tags, "note": "The tags whose scores changed most."}

    def collapse(self) -> str | None:
        if self._sure.total() >= ENOUGH_TAGS and (agreement := self._f1("agreement")[0]) <= 5:
            return f"an agreement of only {agreement:.3g} with float"
        return self.missed_class(self._sure, lambda index: not self._agreed[index])

    def unscored(self) -> str | None:
        if len(self._float_answers) > 1 or (self._sums["agreement"].count < 8 and any(map(any, self._float_answers))):
            return None
        return "The float model gives every image the same tags, or none. Check `preprocess` and `task`."

    def doubts(self) -> list[Doubt]:
        found = super().doubts()
        if self._are_raw != {self._task.activation == "sigmoid"} and self._task.activation == "none":
            found.append(Doubt("misfit", "The outputs are no probabilities. Set `task.activation: sigmoid`.", True))
        elif self._are_raw == {True, False} and self._task.activation is None:
            message = "The outputs look like logits on only some images. Set `task.activation: sigmoid`."
            found.append(Doubt("misfit", message, voids=True))
        return found + self._order_doubts()

    def _order_doubts(self) -> list[Doubt]:
        """Two columns have changed places if each tag is found far better by the other's score."""
        if len(self._labelled) < ENOUGH_LABELLED:
            return []
        truth, scores, _ = np.stack(self._labelled, axis=2)
        found = (scores >= self._task.threshold).astype(np.float32)
        for tag in np.flatnonzero(truth.sum(axis=1) >= 4).tolist():
            fits = 2 * (found @ truth[tag]) / (found.sum(axis=1) + truth[tag].sum())
            if (
                fits.max() > max(0.8, fits[tag] + 0.3)
                and (truth[other := int(fits.argmax())] != found[other]).mean() > 0.2
            ):
                message = (
                    f"The float model's score for {self.setup.class_name(other)!r} follows the label "
                    f"{self.setup.class_name(tag)!r}, so its tags seem to be in another order than the labels'. "
                    "List the model's class names, in its order, in `task.classes`, or correct the labels."
                )
                return [Doubt("misfit", message, voids=True)]
        return []

    def float_failure(self) -> str | None:
        return self.failure_in("F1", self.float_score(), len(self._labelled))


SCORER = MultilabelScorer
