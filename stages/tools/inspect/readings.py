"""Runs the model on a few images, fed in the common ways, and asks every task what the outputs could mean."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import task_module, task_names
from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.task import make_task
from stages.lib.graph.metadata import class_names
from stages.lib.graph.runtime import Session
from stages.lib.labels.classes import are_names
from stages.lib.samples.samples import Sample, Samples
from stages.lib.scoring.comparison import make_scorer
from stages.lib.scoring.decoding import Arrays, first_row
from stages.lib.scoring.evidence import IMAGENET, Evidence, Reading, Support
from stages.lib.step.parallel import ordered_map
from stages.tools.inspect.scaling import CENTRED, RAW, UNIT, Balance, Keys, fills

_SCALINGS: dict[str, Keys] = {
    "0 to 1": UNIT,
    "0 to 255": RAW,
    "-1 to 1": CENTRED,
    "ImageNet mean and std": IMAGENET,
    "Caffe mean": {"mean": [123.68, 116.779, 103.939], "std": 1},
}
_PIXEL_KEYS = ("color", "mean", "std")
IMAGES_LOOKED_AT, IMAGES_COMPARED = 6, 24
# In `Balance.imbalance`: the start that the task's usual scaling gets, the handicap of Caffe's, which is rare, and the
# difference that another choice of images can make.
USUAL_START, CAFFE_HANDICAP, TOO_CLOSE = 0.01, 0.03, 0.04


@dataclass(frozen=True)
class Choices:
    image: Mapping[str, Any]
    """The image input, as the interface describes it."""
    stated: Keys
    """The keys of `preprocess` that the user, the metadata or the graph has settled."""
    by_constants: Keys | None = None
    have_its_size: bool = False
    """Whether the images are as large as the input already."""
    bounds: tuple[float, float] | None = None
    """Of the source's own quantizer at that input."""

    def scalings(self) -> dict[str, Keys]:
        """By name, the likeliest first. Lists are in RGB order."""
        if self.stated.keys() & {"mean", "std"}:
            return {"as stated": {}}
        if not self.image["dtype"].startswith("float"):
            return {"0 to 255": {}}
        found = [each for each in _SCALINGS.items() if self.image["channels"] == 3 or np.ndim(each[1]["mean"]) == 0]
        found = [each for each in found if self.bounds and fills(each[1], self.bounds)] or found
        return dict(sorted(found, key=lambda item: item[1] != self.by_constants))

    def pixels(self) -> dict[str, Keys]:
        """Each scaling with each order of the colours, by name."""
        if self.image["channels"] != 3:
            return self.scalings()
        return {
            f"{color.upper()}, {name}": {"color": color}
            | {key: value[::-1] if color == "bgr" and np.ndim(value) else value for key, value in scaling.items()}
            for name, scaling in self.scalings().items()
            for color in ([self.stated["color"]] if "color" in self.stated else ["rgb", "bgr"])
            if (name, color) != ("Caffe mean", "rgb") or "color" in self.stated
        }

    def in_color(self, color: str) -> dict[str, Keys]:
        """One of `pixels` for each scaling, with this order of the colours where there is a choice."""
        best = sorted(self.pixels().items(), key=lambda item: item[1].get("color") != color)
        return dict(next(each for each in best if each[0].endswith(name)) for name in self.scalings())

    def usual(self, reading: Reading) -> tuple[str, Keys]:
        """The name of the pixel values that such a model usually takes, and how it usually fits an image."""
        pixels = self.in_color(reading.preprocess.get("color", "rgb"))
        wanted = (self.by_constants or reading.preprocess).get("std", 255)
        fitting = (name for name, keys in pixels.items() if np.isclose(np.mean(keys.get("std", 0)), np.mean(wanted)))
        resize = {key: value for key, value in reading.preprocess.items() if key not in _PIXEL_KEYS}
        return next(fitting, next(iter(pixels))), self.resizes([resize or {"resize": "stretch"}, *reading.resizes])[0]

    def resizes(self, likely: Sequence[Keys]) -> list[Keys]:
        """Those that are still open."""
        if "resize" in self.stated:
            likely = [each for each in likely if each["resize"] == self.stated["resize"]]
            settled = {key: self.stated[key] for key in ("resize", "short_side", "interpolation") if key in self.stated}
            return [each | settled for each in likely or [{}]][: 1 if len(settled) > 1 else None]
        if self.have_its_size:
            return [each if "short_side" not in each else {"resize": "stretch"} for each in likely[:1]]
        return list(likely)


def resize_name(resize: Keys) -> str:
    words = [resize.get("align"), resize.get("interpolation", "").removeprefix("pil-"), resize["resize"]]
    return " ".join(filter(None, words)) + (f" from {resize['short_side']}" if "short_side" in resize else "")


@dataclass(frozen=True)
class Subject:
    """The model, and the samples to try it on."""

    session: Session
    interface: Mapping[str, Any]
    metadata: Mapping[str, str]
    plan: dict[str, Any]
    fixed: Keys
    """The keys of `preprocess` that are no matter of choice."""
    choices: Choices
    _runs: dict[str, list[tuple[Sample, Arrays]]] = field(default_factory=dict)

    def samples(self, preprocess: Keys, plan: dict[str, Any] | None = None, limit: int | None = None) -> Samples:
        return Samples(plan or self.plan, self.interface, Preprocess(**preprocess | self.fixed), limit)

    def outputs(self, sample: Sample) -> Arrays:
        return first_row(self.session.run(sample.feeds), self.interface["batch"])

    def first_runs(self, preprocess: Keys) -> list[tuple[Sample, Arrays]]:
        """The first few samples with their outputs. Readings that feed the model alike share them."""
        samples = self.samples(preprocess, limit=IMAGES_LOOKED_AT)
        if (key := repr(samples.preprocess)) not in self._runs:
            self._runs[key] = [(sample, self.outputs(sample)) for sample in samples]
        return self._runs[key]


def find_readings(subject: Subject, first: str) -> list[Reading]:
    """The best supported first. With the wrong pixel values a model may show nothing, so others follow `first`."""
    found: list[Reading] = []
    pixels = subject.choices.in_color("rgb")
    for name in sorted(pixels, key=lambda name: not name.endswith(first)):
        evidence = _evidence(subject, pixels[name])
        found += [each for each in _readings(evidence) if all(_is_news(each, other) for other in found)]
        if subject.plan["synthetic"] or any(each.support > Support.POSSIBLE for each in found):
            break
    ordered = sorted(found, key=lambda reading: -reading.support)
    return [each for at, each in enumerate(ordered) if all(each.task != other.task for other in ordered[:at])]


def imbalances(subject: Subject, model: ir.Model) -> dict[str, float]:
    """For each scaling, by name. Empty where the layers cannot tell, or need not."""
    choices, pixels = subject.choices, subject.choices.in_color("rgb")
    if (
        subject.plan["synthetic"]
        or choices.by_constants
        or len(pixels) < 2
        or not (balance := Balance(model)).is_telling
    ):
        return {}
    return {
        name: balance.imbalance(sample.feeds for sample in subject.samples(keys, limit=IMAGES_LOOKED_AT))
        + CAFFE_HANDICAP * (name == "Caffe mean")
        for name, keys in zip(choices.scalings(), pixels.values(), strict=True)
    }


def likeliest_pixels(choices: Choices, reading: Reading, imbalance: Mapping[str, float]) -> list[str]:
    """The names of some of `choices.pixels`, the likeliest first."""
    usual, names = choices.usual(reading)[0], choices.in_color(reading.preprocess.get("color", "rgb"))
    figures = dict(zip(names, (imbalance.get(name, 1) for name in choices.scalings()), strict=True))
    return sorted(names, key=lambda name: figures[name] - USUAL_START * (name == usual))


def _surest_first(subject: Subject, reading: Reading, imbalance: Mapping[str, float]) -> list[str]:
    """As `likeliest_pixels`. Where the layers fit several, the model's `certainty` on the images decides."""
    choices, task = subject.choices, make_task(reading.task)
    names = likeliest_pixels(choices, reading, imbalance)
    close = names[: sum(each < min(imbalance.values()) + TOO_CLOSE for each in imbalance.values())]
    if len(close) < 2 or not (certainty := getattr(task_module(task.type, "guesses"), "certainty", None)):
        return names

    def sureness(name: str) -> float:
        samples = subject.samples(choices.usual(reading)[1] | choices.pixels()[name], limit=IMAGES_COMPARED)
        decoding = make_scorer(task, samples, labelled=False).setup
        return sum(ordered_map(lambda i: certainty(subject.outputs(samples.load(i)), decoding), range(len(samples))))

    try:
        return [*sorted(close, key=sureness, reverse=True), *names[len(close) :]]
    except UserError:
        return names


def _is_news(reading: Reading, other: Reading) -> bool:
    return reading.task != other.task or reading.support > other.support


def _evidence(subject: Subject, pixels: Keys) -> Evidence:
    image, fed = subject.interface["image"], subject.first_runs(pixels)
    inputs, runs = [sample.feeds[image["name"]] for sample, _ in fed], [outputs for _, outputs in fed]
    return Evidence(
        tuple(image["size"]), inputs, runs, not subject.plan["synthetic"], subject.metadata, image["channels"] > 1
    )


def _readings(evidence: Evidence) -> Iterator[Reading]:
    values = [value for run in evidence.runs for value in run.values()]
    if not all(value.dtype.kind in "biuf" and np.isfinite(value).all() for value in values):
        return
    names = class_names(evidence.metadata) or []
    for module in filter(None, (task_module(name, "guesses") for name in task_names())):
        for reading in module.guesses(evidence):
            task = make_task(reading.task)
            is_named = are_names(dict(enumerate(names))) and task.takes_labels() and "classes" in task.label_keys
            yield replace(reading, task={**reading.task, "classes": names}) if is_named else reading


def first_plausible(
    subject: Subject, readings: list[Reading], imbalance: Mapping[str, float]
) -> tuple[Reading, str] | str:
    """The first reading whose results make sense on the images, with its pixel values. Else what the best one lacks."""
    faults, choices = [], subject.choices
    for reading in readings:
        for name in _surest_first(subject, reading, imbalance):
            if (fault := _fault(subject, reading, choices.usual(reading)[1] | choices.pixels()[name])) is None:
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
