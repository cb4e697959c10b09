"""Runs the model on a few images, fed in the common ways, and asks every task what the outputs could mean."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import task_module, task_names
from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.task import make_task
from stages.lib.graph.runtime import Session
from stages.lib.samples.samples import Sample, Samples
from stages.lib.scoring.comparison import make_scorer
from stages.lib.scoring.decoding import Arrays, first_row
from stages.lib.scoring.evidence import IMAGENET, Evidence, Reading, Support

Keys = dict[str, Any]

UNIT, RAW = {"mean": 0, "std": 255}, {"mean": 0, "std": 1}
_SCALINGS: dict[str, Keys] = {
    "0 to 1": UNIT,
    "0 to 255": RAW,
    "-1 to 1": {"mean": 127.5, "std": 127.5},
    "ImageNet mean and std": IMAGENET,
    "Caffe mean": {"mean": [103.939, 116.779, 123.68], "std": 1},
}
_PIXEL_KEYS = ("color", "mean", "std")
IMAGES_LOOKED_AT = 6


@dataclass(frozen=True)
class Choices:
    image: Mapping[str, Any]
    """The image input, as the interface describes it."""
    normalises_itself: bool

    def pixels(self) -> dict[str, Keys]:
        """By name, the likeliest first."""
        found = dict(self._pixels())
        return dict(sorted(found.items(), key=lambda item: self.normalises_itself and not _has(item[1], RAW)))

    def _pixels(self) -> Iterator[tuple[str, Keys]]:
        scalings = _SCALINGS if self.image["dtype"].startswith("float") else {"0 to 255": {}}
        for name, scaling in scalings.items():
            if self.image["channels"] != 3:
                yield from [] if isinstance(scaling.get("mean"), list) else [(name, scaling)]
                continue
            if name != "Caffe mean":
                yield f"RGB, {name}", scaling
            in_order = {key: value[::-1] for key, value in IMAGENET.items()} if scaling is IMAGENET else scaling
            yield f"BGR, {name}", {"color": "bgr", **in_order}

    def usual(self, reading: Reading) -> tuple[str, Keys]:
        """The name of the pixel values that such a model usually takes, and how it usually fits an image."""
        wanted = {key: reading.preprocess[key] for key in _PIXEL_KEYS if key in reading.preprocess}
        pixels = self.pixels()
        fitting = (name for name, keys in pixels.items() if keys == wanted and not self.normalises_itself)
        resize = {key: value for key, value in reading.preprocess.items() if key not in _PIXEL_KEYS}
        return next(fitting, next(iter(pixels))), resize or {"resize": "stretch"}


def resize_name(resize: Keys) -> str:
    words = [resize.get("align"), resize.get("interpolation", "").removeprefix("pil-"), resize["resize"]]
    return " ".join(filter(None, words)) + (f" from {resize['short_side']}" if "short_side" in resize else "")


def _has(keys: Keys, wanted: Keys) -> bool:
    return all(keys.get(key) == value for key, value in wanted.items())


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
    _runs: dict[str, list[tuple[Sample, Arrays]]] = field(default_factory=dict)

    def samples(self, preprocess: Keys, plan: dict[str, Any] | None = None, limit: int | None = None) -> Samples:
        return Samples(plan or self.plan, self.interface, Preprocess(**self.fixed | preprocess), limit)

    def outputs(self, sample: Sample) -> Arrays:
        return first_row(self.session.run(sample.feeds), self.interface["batch"])

    def first_runs(self, preprocess: Keys) -> list[tuple[Sample, Arrays]]:
        """The first few samples with their outputs. Readings that feed the model alike share them."""
        samples = self.samples(preprocess, limit=IMAGES_LOOKED_AT)
        if (key := repr(samples.preprocess)) not in self._runs:
            self._runs[key] = [(sample, self.outputs(sample)) for sample in samples]
        return self._runs[key]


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
    image, fed = subject.interface["image"], subject.first_runs(pixels)
    inputs, runs = [sample.feeds[image["name"]] for sample, _ in fed], [outputs for _, outputs in fed]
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
        for sample, outputs in subject.first_runs(preprocess):
            scorer.record(scorer.measure(sample, outputs, outputs))
    except UserError as error:
        return str(error)
    return None if samples.synthetic else scorer.unscored()
