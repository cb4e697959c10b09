"""Runs the model on a few images, and asks every task what the outputs could mean."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import task_module, task_names
from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.task import make_task
from stages.lib.graph.runtime import Session
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import make_scorer
from stages.lib.scoring.evidence import Evidence, Reading, Support
from stages.lib.scoring.outputs import first_row
from stages.tools.inspect.choices import Choices, Keys

IMAGES_LOOKED_AT = 6


@dataclass(frozen=True)
class Subject:
    """The model, and the samples to try it on."""

    session: Session
    interface: Mapping[str, Any]
    metadata: Mapping[str, str]
    plan: dict[str, Any]
    fixed: Keys
    """The keys of `preprocess` that the graph decides."""
    choices: Choices

    def samples(self, preprocess: Keys, plan: dict[str, Any] | None = None, limit: int | None = None) -> Samples:
        return Samples(plan or self.plan, self.interface, Preprocess(**self.fixed | preprocess), limit)


def find_readings(subject: Subject) -> list[Reading]:
    """The best supported first. With the wrong pixel values a model may show nothing, so others are then tried."""
    found: list[Reading] = []
    for pixels in subject.choices.pixels().values():
        if "color" not in pixels:
            evidence = _evidence(subject, pixels)
            found += [each for each in _readings(evidence) if all(_is_news(each, other) for other in found)]
        if subject.plan["synthetic"] or any(each.support > Support.POSSIBLE for each in found):
            break
    ordered = sorted(found, key=lambda reading: -reading.support)
    return [each for at, each in enumerate(ordered) if all(each.task != other.task for other in ordered[:at])]


def _is_news(reading: Reading, other: Reading) -> bool:
    return reading.task != other.task or reading.support > other.support


def _evidence(subject: Subject, pixels: Keys) -> Evidence:
    image, samples = subject.interface["image"], list(subject.samples(pixels, limit=IMAGES_LOOKED_AT))
    runs = [first_row(subject.session.run(sample.feeds), subject.interface["batch"]) for sample in samples]
    inputs = [sample.feeds[image["name"]] for sample in samples]
    return Evidence(tuple(image["size"]), inputs, runs, not subject.plan["synthetic"], subject.metadata)


def _readings(evidence: Evidence) -> Iterator[Reading]:
    values = [value for run in evidence.runs for value in run.values()]
    if not all(value.dtype.kind in "biuf" and np.isfinite(value).all() for value in values):
        return
    names = evidence.class_names()
    for module in filter(None, (task_module(name, "guesses") for name in task_names())):
        for reading in module.guesses(evidence):
            is_named = names and make_task(reading.task).takes_labels()
            yield replace(reading, task={**reading.task, "classes": names}) if is_named else reading


def first_plausible(subject: Subject, readings: list[Reading]) -> tuple[Reading, str] | str:
    """The first reading whose results make sense on the images, with its pixel values. Else what the best one lacks."""
    faults, pixels = [], subject.choices.pixels()
    for reading in readings:
        usual, resize = subject.choices.usual(reading)
        for name in dict.fromkeys([usual, *(name for name, keys in pixels.items() if "color" not in keys)]):
            if (fault := _fault(subject, reading, resize | pixels[name])) is None:
                return reading, name
            faults.append(fault)
    return faults[0]


def _fault(subject: Subject, reading: Reading, preprocess: Keys) -> str | None:
    samples = subject.samples(preprocess, limit=IMAGES_LOOKED_AT)
    try:
        scorer = make_scorer(make_task(reading.task), samples, labelled=False)
        for sample in samples:
            outputs = first_row(subject.session.run(sample.feeds), subject.interface["batch"])
            scorer.record(scorer.measure(sample, outputs, outputs))
    except UserError as error:
        return str(error)
    return None if samples.synthetic else scorer.unscored()
