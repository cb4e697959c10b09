"""Scores readings and preprocessing choices on the user's labels, since a wrong one raises no error.

The choices race: all see a few images, and only those that the best has not beaten see more. To be taken, a
choice must beat the usual one by the paired margin.
"""

import contextlib
import copy
import io
import json
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import Task, make_task
from stages.lib.labels.attaching import attach_labels
from stages.lib.labels.mask_file import MaskFile
from stages.lib.samples.samples import Sample
from stages.lib.scoring.comparison import make_scorer
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.evidence import Reading
from stages.lib.scoring.margins import resampled_margin
from stages.lib.scoring.scorer import Scorer
from stages.lib.step.console import progress
from stages.lib.step.parallel import ordered_map
from stages.tools.inspect.readings import IMAGES_LOOKED_AT, Subject, resize_name
from stages.tools.inspect.scaling import Keys

# For each round: the images seen by its end, the share of the best score that stays in, and the most choices that do.
ROUNDS = ((12, 0.6, 9), (40, 0.6, 4), (120, 0.6, 3), (300, 1.0, 1))
SAMPLES = ROUNDS[-1][0]


@dataclass(eq=False)
class Trial:
    reading: Reading
    pixels: str
    resize: Keys
    preprocess: Keys
    scorer: Scorer[Any]
    is_usual: bool
    seen: int = 0
    score: float = 0.0

    @property
    def metric(self) -> str:
        return self.scorer.setup.task.score.name

    def beats(self, other: "Trial") -> bool:
        """By more than chance gives, which the paired margin tells."""
        if self.score <= other.score or self.seen != other.seen:
            return self.seen > other.seen
        margin = resampled_margin(self.scorer.resampled_float() - other.scorer.resampled_float(), self.seen)
        return margin is not None and self.score - other.score > margin

    def is_rival_of(self, other: "Trial") -> bool:
        """A way to fit the image that scores about the same does no harm, and nor do colours that it cannot see."""
        if self.reading.task != other.reading.task or (self.pixels != other.pixels and self.score != other.score):
            return True
        own, others = (trial.scorer.setup.samples for trial in (self, other))
        some = range(min(len(own), IMAGES_LOOKED_AT)) if self.pixels != other.pixels else ()
        return any(
            not all(map(np.array_equal, own.load(i).feeds.values(), others.load(i).feeds.values())) for i in some
        )

    def name(self, beside: "Trial") -> str:
        """With the keys of its task that differ from the other's."""
        keys = [key for key in beside.reading.task | self.reading.task if key != "anchors"]
        own, other = (vars(trial.scorer.setup.task) for trial in (self, beside))
        differing = [f"{key} {str(own.get(key))[:48]}" for key in keys if own.get(key) != other.get(key)]
        differing += ["other anchors"] if own.get("anchors") != other.get("anchors") else []
        return ", ".join([self.pixels, resize_name(self.resize), *differing])


@dataclass
class Race:
    subject: Subject
    images: Path
    labels: str
    work: Path
    thinning: float
    """How many times fewer images than in `ROUNDS` to use, for a heavy model."""
    trials: list[Trial] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Why a reading could not be tried."""
    _plans: dict[str, dict[str, Any] | None] = field(default_factory=dict)

    def run(self, readings: list[Reading]) -> list[Trial]:
        """Of readings that share a metric. Gives the choice, and then the rivals that it does not beat."""
        usual, pixels = self.subject.choices.usual, self.subject.choices.pixels()
        readings = [variant for reading in readings for variant in self._with_label_settings(reading)]
        running = [
            trial
            for name in pixels
            for reading in readings
            if (trial := self._trial(reading, name, usual(reading)[1], reading is readings[0]))
        ]
        for number, (count, share, most) in enumerate(ROUNDS):
            limit = max(round(count / self.thinning), min(count, 8))
            running = self._advance(running, limit)
            if number == 1 and running:
                running = self._advance([*running, *self._other_resizes(_chosen(running), readings[0])], limit)
            if not running or number == len(ROUNDS) - 1 or (number > 0 and not running[0].score):
                break
            best = running[0]
            close = [each for each in running if number == 0 or not best.beats(each)]
            kept = [each for each in close if each.score >= share * best.score][:most]
            # A few images can be unkind to the right choice, which is most often the usual one.
            running = kept + [each for each in close if each.is_usual and each not in kept and each.score]
            if number > 0 and not any(each.is_rival_of(best) for each in running) and (number > 1 or len(running) == 1):
                break
        if not running:
            return []
        chosen = _chosen(running)
        return [chosen, *(each for each in running if each.is_rival_of(chosen) and not chosen.beats(each))]

    def _with_label_settings(self, reading: Reading) -> list[Reading]:
        """Adds the numbering of the classes that the label file suggests, or else the model's own answers."""
        if not (plan := self._plan(make_task(reading.task))):
            return []
        if ids := plan["labels"]["likely_ids"]:
            return [reading, replace(reading, task=reading.task | {"category_ids": ids})]
        if plan["labels"]["in_sorted_order"] and (trial := self._trial(reading, *self.subject.choices.usual(reading))):
            self._score([trial], ROUNDS[1][0])
            self.trials = [each for each in self.trials if each is not trial]
            if order := trial.scorer.confusions.order(dict(trial.scorer.setup.class_names)):
                notes = reading.notes | {"classes": "the labels give no order, so it is taken from the model's answers"}
                return [reading, replace(reading, task=reading.task | {"classes": order}, notes=notes)]
        return [reading]

    def _plan(self, task: Task) -> dict[str, Any] | None:
        """The labelled samples, as this task reads the labels."""
        key = json.dumps(task.for_labels())
        if key not in self._plans:
            samples, file = copy.deepcopy(self.subject.plan["samples"]), self.work / f"masks-{len(self._plans)}"
            self._plans[key] = None
            try:
                # Only the first reading of the labels prints its warnings, which the others would repeat.
                with contextlib.redirect_stderr(io.StringIO() if len(self._plans) > 1 else sys.stderr):
                    labels = attach_labels(self.labels, task, self.images, samples, mask_file=MaskFile(file, file))
            except UserError as error:
                self.problems.append(str(error))
            else:
                labelled = [sample for sample in samples if labels["key"] in sample]
                self._plans[key] = self.subject.plan | {"samples": labelled, "labels": labels}
        return self._plans[key]

    def _trial(self, reading: Reading, pixels: str, resize: Keys, is_first: bool = False) -> Trial | None:
        task, preprocess = make_task(reading.task), resize | self.subject.choices.pixels()[pixels]
        if (plan := self._plan(task)) is None:
            return None
        try:
            scorer = make_scorer(task, self.subject.samples(preprocess, plan), labelled=True)
        except UserError as error:
            self.problems.append(str(error))
            return None
        is_usual = is_first and (pixels, resize) == self.subject.choices.usual(reading)
        self.trials.append(Trial(reading, pixels, resize, preprocess, scorer, is_usual))
        return self.trials[-1]

    def _other_resizes(self, best: Trial, first: Reading) -> list[Trial]:
        others = (
            resize
            for resize in self.subject.choices.resizes([best.resize, *best.reading.resizes])
            if resize != best.resize
        )
        return list(
            filter(None, (self._trial(best.reading, best.pixels, each, best.reading is first) for each in others))
        )

    def _advance(self, running: list[Trial], limit: int) -> list[Trial]:
        """Trials that feed the model alike share its runs. Gives those that could be scored, best first."""
        groups: dict[str, list[Trial]] = {}
        for trial in running:
            entries = trial.scorer.setup.samples.entries[trial.seen : limit]
            if fed := [(entry["path"], entry.get("region")) for entry in entries]:
                groups.setdefault(json.dumps([trial.preprocess, fed]), []).append(trial)
        for group in progress(groups.values(), len(groups), f"trying choices on {limit} images"):
            self._score(group, limit)
        scored = [trial for trial in running if trial in self.trials]
        return sorted(scored, key=lambda trial: (-trial.score, not trial.is_usual))

    def _score(self, group: list[Trial], limit: int) -> None:
        samples, start = group[0].scorer.setup.samples, group[0].seen
        stop = min(limit, len(samples))

        def measure(index: int) -> list[Any]:
            sample = samples.load(index)
            outputs = self.subject.outputs(sample)
            return [_measured(trial.scorer, sample, outputs) for trial in group]

        for results in ordered_map(measure, range(start, stop)):
            for trial, result in zip(group, results, strict=True):
                if trial in self.trials and isinstance(result, UserError):
                    self.problems.append(str(result))
                    self.trials.remove(trial)
                elif trial in self.trials:
                    trial.scorer.record(result)
        for trial in group:
            trial.seen, trial.score = stop, (trial.scorer.float_score() or 0.0) if trial in self.trials else 0.0


def _chosen(running: list[Trial]) -> Trial:
    """The usual choice, unless the best one beats it."""
    return next((each for each in running if each.is_usual and not running[0].beats(each)), running[0])


def _measured(scorer: Scorer[Any], sample: Sample, outputs: Arrays) -> Any:
    own = replace(sample, entry=scorer.setup.samples.entries[sample.index])
    try:
        return scorer.measure(own, outputs, outputs)
    except UserError as error:
        return error
