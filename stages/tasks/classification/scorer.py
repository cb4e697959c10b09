"""Task `classification`: top-1, top-5, and the share of equal answers."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.lib.declare.metrics import ENOUGH_LABELLED, Doubt
from stages.lib.samples.samples import Sample
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.margins import Sums, share_margin
from stages.lib.scoring.scorer import Scorer, Setup
from stages.tasks.classification.results import likeliest, probabilities

MOST_CONFUSIONS = 20


@dataclass(frozen=True)
class Answers:
    label: int | None
    reference: np.ndarray
    candidate: np.ndarray


class ClassificationScorer(Scorer[Answers]):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._count = self._labelled = self._equal = self._lost = self._several = 0
        self._right: Counter[str] = Counter()
        self._float_answers: Counter[int] = Counter()
        self._answers: Counter[int] = Counter()
        self._labels: Counter[int] = Counter()
        self._offsets: Counter[int] = Counter()
        self._float_right = Sums(2)
        self._sure: Counter[int] = Counter()
        self._agreed: Counter[int] = Counter()
        # By label or, for an image with none, by float's class: how often the artifact gives each answer.
        self._given: dict[bool, Counter[tuple[int, int]]] = {True: Counter(), False: Counter()}

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> Answers:
        label = self.setup.truth(sample)
        answers = Answers(label, probabilities(reference, self.setup), probabilities(candidate, self.setup))
        if label is not None:
            self.setup.check_class(sample, label, len(answers.reference))
        return answers

    def record(self, measured: Answers) -> None:
        expected, given = likeliest(measured.reference, 5), likeliest(measured.candidate, 5)
        self._count += 1
        self.class_count = len(measured.reference)
        self._equal += expected[0] == given[0]
        self._float_answers[expected[0]] += 1
        self._answers[given[0]] += 1
        self._several += bool(measured.reference[expected[1]] > 0.55)
        self._sure[expected[0]] += bool(measured.reference[expected[0]] > 2 * measured.reference[expected[1]])
        self._agreed[expected[0]] += expected[0] == given[0]
        self._given[measured.label is not None][
            expected[0] if measured.label is None else measured.label, given[0]
        ] += 1
        self.by_sample.add("agreement", 100 * (expected[0] == given[0]), 1)
        if measured.label is not None:
            self._labelled += 1
            self.confusions[measured.label, expected[0]] += 1
            self._labels[measured.label] += 1
            self._float_right.add([100 * (expected[0] == measured.label), 1])
            self._lost += expected[0] == measured.label != given[0]
            self._offsets[expected[0] - measured.label] += 1
            for prefix, best in (("", given), ("float_", expected)):
                for name, is_right in (("top1", best[0] == measured.label), ("top5", measured.label in best)):
                    self._right[prefix + name] += is_right
                    self.by_sample.add(prefix + name, 100 * is_right, 1)

    def metrics(self) -> dict[str, float]:
        keys = ("top1", "float_top1", "top5", "float_top5") if self._labelled else ()
        shares = {key: self._right[key] / self._labelled for key in keys} | {"agreement": self._equal / self._count}
        return {key: round(100 * share, 2) for key, share in shares.items()}

    def resampled_float(self) -> np.ndarray:
        return self._float_right.ratios(0, 1)[1:]

    def blind_score(self) -> float:
        return round(100 * max(self._labels.values()) / self._labelled, 2) if len(self._labels) > 1 else 0.0

    def margin(self) -> float | None:
        if not self._labelled:
            return share_margin(self._count - self._equal, 0, self._count)
        return share_margin(self._lost, self._lost + self._right["top1"] - self._right["float_top1"], self._labelled)

    def classes(self) -> list[dict[str, Any]]:
        given, counts = self._given[bool(self._labelled)], self._labels or self._float_answers
        return [
            {
                "class": self.setup.class_name(index),
                "ap": round(100 * given[index, index] / count, 2),
                "float_ap": round(100 * self.confusions[index, index] / count, 2) if self._labelled else 100.0,
                "boxes": count,
            }
            for index, count in sorted(counts.items())
        ]

    def classes_note(self) -> str:
        truth = "" if self._labelled else ", with the float model's classes as the truth"
        return f"top-1 accuracy{truth}. A class with few images (n) is noisy."

    def confused(self) -> list[dict[str, Any]]:
        wrong = sorted(
            (-count, pair) for pair, count in self._given[bool(self._labelled)].items() if pair[0] != pair[1]
        )
        return [
            {
                "truth": self.setup.class_name(pair[0]),
                "answer": self.setup.class_name(pair[1]),
                "count": -count,
                "float_count": self.confusions[pair],
            }
            for count, pair in wrong[:MOST_CONFUSIONS]
        ]

    def loss(self, measured: Answers) -> float:
        changed = measured.reference.argmax() != measured.candidate.argmax()
        shared = min(len(measured.reference), len(measured.candidate))
        return float(changed + np.abs(measured.reference[:shared] - measured.candidate[:shared]).sum() / 2)

    def example(self, sample: Sample, measured: Answers) -> dict[str, Any]:
        def top(scores: np.ndarray) -> list[dict[str, Any]]:
            return [
                {"class": self.setup.class_name(i), "score": round(float(scores[i]), 3), "right": i == measured.label}
                for i in likeliest(scores, 3)
            ]

        label = None if measured.label is None else self.setup.class_name(measured.label)
        return {"label": label, "answers": {"float": top(measured.reference), "artifact": top(measured.candidate)}}

    def collapse(self) -> str | None:
        varied = self._count >= 8 and max(self._float_answers.values()) <= self._count * 2 / 3
        if varied and len(self._answers) == 1:
            return "the same class for every image"
        if self._count >= 20 and self._equal <= self._count / 20:
            return f"float's class on only {self._equal} of {self._count} images"
        return self.missed_class(self._sure, lambda index: not self._agreed[index])

    def doubts(self) -> list[Doubt]:
        found, cause = super().doubts(), self._one_answer() or self._offset_doubt() or self._several_answers()
        others = [each for each in found if each.kind != "misfit"]
        void = cause or next((each.message for each in found if each not in others), None) or self._chance()
        return others + ([Doubt("misfit", void, voids=True)] if void else [])

    def _one_answer(self) -> str | None:
        if self._count < 8 or len(self._float_answers) > 1:
            return None
        return (
            f"The float model answers {self.setup.class_name(next(iter(self._float_answers)))!r} for every image, "
            "so an artifact that sees nothing would agree with it. Check `preprocess.mean` and `std`: the graph may "
            "normalise its input itself. If the holdout really has one class, add images of others."
        )

    def _offset_doubt(self) -> str | None:
        for offset, count in self._offsets.most_common(1):
            if offset and count >= max(5, self._labelled / 3, 4 * self._offsets[0]):
                total = self.setup.task.label_offset + offset
                return (
                    f"On {count} of {self._labelled} images the float model's answer is the label {offset:+d}. "
                    f"Set `task.label_offset: {total}`."
                )
        return None

    def _several_answers(self) -> str | None:
        """Without labels, nothing else would show that an artifact has lost all but the best."""
        if self._labelled or self._several <= max(1, self._count / 10):
            return None
        return (
            f"On {self._several} of {self._count} images, the float model gives several classes a probability over "
            "one half, so they do not exclude each other. Set `task.type: multilabel`."
        )

    def _chance(self) -> str | None:
        """Cohen's kappa is low, and within what the same answers would score on shuffled labels."""
        if self._labelled < ENOUGH_LABELLED or len(self._labels) < 2:
            return None
        lucky = sum(count * self._labels[answer] for (_, answer), count in self.confusions.items()) / self._labelled
        gain = self._right["float_top1"] - lucky
        if gain > min(0.2 * (self._labelled - lucky), 3 * math.sqrt(lucky * (1 - lucky / self._labelled))):
            return None
        return (
            f"The float model's top-1 of {self.float_score():g} is no better than chance on these labels. "
            "Check `preprocess`, the weights, and that the labels number the classes as the model does."
        )

    def float_failure(self) -> str | None:
        if not self._labelled:
            return None
        top1 = 100 * self._right["float_top1"] / self._labelled
        explained = self._offset_doubt() or (
            self._labelled >= ENOUGH_LABELLED and self.setup.class_count_doubt(self.class_count)
        )
        if (explained and top1 < 10) or (self._labelled >= ENOUGH_LABELLED and top1 < 1):
            return f"top-1 {top1:.1f} on {self._labelled} labelled images"
        return None


SCORER = ClassificationScorer
