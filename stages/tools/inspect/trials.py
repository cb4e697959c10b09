"""Scores the float model under the common preprocessing choices, since a wrong one raises no error."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stages.lib.core.console import progress
from stages.lib.core.parallel import ordered_map
from stages.lib.core.preprocess import Preprocess
from stages.lib.core.task import make_task
from stages.lib.graph import layers
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.runtime import Session
from stages.lib.samples.listing import find_samples
from stages.lib.samples.picking import pick, ranked
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import Comparison
from stages.lib.scoring.labels import attach_labels
from stages.tools.inspect.guessing import IMAGENET, Guess

Choice = tuple[str, dict[str, Any]]
Trial = dict[str, Any]

# A few images rule out the absurd choices. Those that remain may lie a few points apart, which takes hundreds to tell.
FIRST_ROUND, SAMPLES = 40, 300
CONTENDER_SHARE, MOST_CONTENDERS = 0.7, 4
# A model of more multiplications than this gets fewer images, down to a third, or it would be tried for many minutes.
LIGHT_MODEL = 2 * 10**9
METRICS = {"classification": "top1", "detection": "map"}

_SCALINGS: dict[str, dict[str, Any]] = {
    "0 to 1": {"mean": 0, "std": 255},
    "ImageNet mean and std": IMAGENET,
    "-1 to 1": {"mean": 127.5, "std": 127.5},
    "0 to 255": {"mean": 0, "std": 1},
    "Caffe mean": {"mean": [103.939, 116.779, 123.68], "std": 1},
}
_GEOMETRY_KEYS = ("resize", "short_side", "align", "interpolation")


def try_preprocessing(prepared: Prepared, guess: Guess, images: Path, labels: str) -> list[Trial]:
    """Best first. Pixel values are tried first, as they matter most, and then the geometry with the best of them."""
    image, metric = prepared.interface["image"], METRICS.get(guess.task["type"])
    if image is None or metric is None:
        return []
    task = make_task(guess.task)
    work = layers.work(layers.layers(prepared.model.graph))
    few, most = (round(count / min(max(work / LIGHT_MODEL, 1), 3)) for count in (FIRST_ROUND, SAMPLES))
    picked = pick(ranked(find_samples(images, "images"), "holdout"), most, "trial", skip_bad=True, exif=True)
    plan = vars(picked) | {"functions": {}, "labels": attach_labels(labels, task, images, picked.samples)}
    session = Session(prepared.model)

    def trial(name: str, preprocess: dict[str, Any], limit: int) -> Trial:
        samples = Samples(plan, prepared.interface, Preprocess(**preprocess), limit)
        comparison = Comparison(task, samples, labelled=True)
        for sample, outputs in ordered_map(lambda sample: (sample, session.run(sample.feeds)), samples):
            comparison.add(sample, outputs, outputs)
        score = comparison.metrics()[metric]
        return {"name": name, "preprocess": preprocess, "metric": metric, "score": score, "samples": len(samples)}

    def trials(choices: Iterable[Choice], limit: int, label: str) -> list[Trial]:
        # The guess comes first, and so wins a tie.
        ordered = sorted(choices, key=lambda choice: choice[1] != guess.preprocess)
        return [trial(*choice, limit) for choice in progress(ordered, len(ordered), label)]

    found, dropped = trials(_pixel_choices(guess.preprocess, image), few, "trying pixel values"), []
    if len(picked.samples) > few:
        found = _best_first(found)
        kept = min(sum(each["score"] >= found[0]["score"] * CONTENDER_SHARE for each in found), MOST_CONTENDERS)
        dropped = [each | {"name": f"{each['name']} (on {few} images)"} for each in found[kept:]]
        contenders = ((each["name"], each["preprocess"]) for each in found[:kept])
        found = trials(contenders, most, "trying the better ones on more images")
    best = _best_first(found)[0]
    found += trials(_geometry_choices(best["name"], best["preprocess"], image, metric), most, "trying resizes")
    return _best_first(found) + _best_first(dropped)


def _best_first(trials: Iterable[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda trial: -trial["score"])


def _pixel_choices(start: Mapping[str, Any], image: Mapping[str, Any]) -> Iterator[Choice]:
    scalings = _SCALINGS if image["dtype"].startswith("float") else {"0 to 255": {}}
    for name, scaling in scalings.items():
        if image["channels"] == 1:
            if not isinstance(scaling.get("mean"), list):
                yield name, {**start, **scaling}
            continue
        if name != "Caffe mean":
            yield f"RGB, {name}", {**start, **scaling}
        yield f"BGR, {name}", {**start, **scaling, "color": "bgr"}


def _geometry_choices(name: str, best: Mapping[str, Any], image: Mapping[str, Any], metric: str) -> Iterator[Choice]:
    choices: dict[str, dict[str, Any]] = {"stretch": {"resize": "stretch"}}
    if metric == "map":
        choices["letterbox"] = {"resize": "letterbox"}
        choices["top-left letterbox"] = {"resize": "letterbox", "align": "top-left"}
    else:
        choices["bicubic crop"] = {"resize": "crop", "short_side": best["short_side"], "interpolation": "pil-bicubic"}
        choices["full crop"] = {"resize": "crop", "short_side": max(image["size"]), "interpolation": "pil-bilinear"}
    rest = {key: value for key, value in best.items() if key not in _GEOMETRY_KEYS}
    for label, geometry in choices.items():
        if geometry | rest != best:
            yield f"{name}, {label}", geometry | rest
