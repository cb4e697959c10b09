"""A target against its base: whether a score has clearly fallen, on the samples that both were scored on."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stages.lib.declare.metrics import Metric, accuracies, headline
from stages.lib.declare.notices import Notice, has_fallen, sampling_margin
from stages.verdict.paired import Paired

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Base:
    revision: str = "the base"
    metrics: Metrics = field(default_factory=dict)
    sibling: Metrics = field(default_factory=dict)
    """For a target that is new, or has a new name: the metrics that another target of its model had."""
    same_images: bool | None = None
    """None where its record is too old to tell."""
    model_changed: bool = False
    """Whether the float model has other weights, or is fed or decoded in another way."""
    changed: list[str] = field(default_factory=list)
    devices: dict[str, Metrics] = field(default_factory=dict)
    """By label: what was then measured of the artifact as it then was."""
    unreachable: str = ""
    """Why the base cannot be read here, and what to do."""
    paired: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By metric: the fields of `Paired`."""
    unpaired: str = ""
    """Why each sample's results cannot be read here, though both builds wrote them, and what to do."""

    def on_device(self, label: str) -> "Base":
        return replace(self, metrics=self.devices.get(label, {}), paired={}, unpaired="")

    def pair(self, metric: Metric, key: str) -> Paired | None:
        """Rounded as the metric is. `key` is its name, or that of its float twin."""
        if (found := self.paired.get(key)) is None:
            return None
        digits = max(metric.digits, 2) + 2 * (metric.digits > 2)
        return Paired(**found | {figure: round(found[figure], digits) for figure in ("then", "now", "margin")})

    def is_another(self, now: Metrics) -> bool:
        """Whether the model or the recipe has changed, as opposed to the holdout alone."""
        then = self.metrics or self.sibling
        return self.model_changed or ("settings" in self.changed and now.get("artifact_id") != then.get("artifact_id"))

    def blind_spot(self, now: Metrics) -> str:
        """How the change to the holdout could hide a regression."""
        count, before = now.get("labelled", 0), (self.metrics or self.sibling).get("labelled", 0)
        if count < before and self.is_another(now):
            return f"only {count} labelled samples are left of {before}, which could hide a regression"
        return ""

    def obstacle(self, metric: Metric, now: Metrics) -> str:
        """Why a gate cannot compare the two."""
        then = f"at {self.revision} it was"
        if metric.is_cost:
            if any(now.get(key) != self.metrics.get(key) for key in ("device", "threads")):
                return f"{then} measured on another device, or with other threads"
            timed = metric.unit != "bytes" and now.get("cpu") != self.metrics.get("cpu")
            return f"{then} timed on another CPU" if timed else ""
        if self.same_images:
            return ""
        if (pair := self.pair(metric, metric.name)) is None:
            other = f"{then} {'perhaps ' * (self.same_images is None)}scored on other images"
            return f"{other}, and {self.unpaired}" if self.unpaired else other
        if not _is_most(pair):
            return f"only {pair.shared} of the {pair.before} samples at {self.revision} are still the same"
        return self.blind_spot(now)


def _is_most(pair: Paired) -> bool:
    return 2 * pair.shared >= pair.before


def base_notices(
    target: str, now: Metrics, declared: Sequence[Metric], base: Base, accepted: Container[str]
) -> Iterator[Notice]:
    """`accepted` names the metrics for which a gate says how far they may fall."""
    if base.unreachable:
        yield Notice(target, "no_base", f"it cannot be compared with its base: {base.unreachable}", fails=True)
    then, main = base.metrics or base.sibling, headline(declared, now)
    if not then or main is None or main.name in accepted:
        return
    prefix = "" if base.metrics else "float_"
    shared = accuracies(declared, [each.name for each in declared if all(prefix + each.name in x for x in (then, now))])
    # Every score against labels counts, since keypoints or masks can be as good as before while their boxes are not.
    compared = [each for each in shared if (each is shared[0] or each.needs_labels) and each.name not in accepted]
    falls = ((each, _fall(each, prefix + each.name, then, now, base, each is shared[0])) for each in compared)
    pair, since = base.pair(main, prefix + main.name), f"has changed since {base.revision}"
    if fallen := next(((each, fall) for each, fall in falls if fall), None):
        remedy = f"If that is acceptable, say how much is with a gate on {fallen[0].name}: `min` or `max_regression`."
        yield Notice(target, "regression", f"{fallen[1]} {remedy}", fails=True)
    elif blind_spot := base.blind_spot(now):
        remedy = f"Commit the change to the holdout by itself first, or set a `min` gate on {main.name}."
        yield Notice(target, "incomparable", f"it {since}, and {blind_spot}. {remedy}", fails=True)
    elif base.unpaired and not base.same_images and base.is_another(now):
        message = f"it {since}, and so has the holdout. They cannot be compared on the samples that they share, since "
        yield Notice(target, "incomparable", message + base.unpaired, fails=True)
    elif base.model_changed and not (main.needs_labels and (base.same_images or (pair and pair.shared == pair.before))):
        why = "the holdout may have changed too" if main.needs_labels else "it has no labels"
        message = f"its float model {since}, and {why}, so its scores do not show whether the new one is as good."
        if pair and main.needs_labels:
            message = f"its float model {since}, and only {pair.shared} of the {pair.before} samples could be compared."
        yield Notice(target, "uncompared", message)


def _fall(metric: Metric, key: str, then: Metrics, now: Metrics, base: Base, is_main: bool) -> str | None:
    """The paired figures decide alone, unless labels have changed or most of the base's samples have gone."""

    def margin(side: Metrics) -> float:
        """On the same images only the artifacts' own noise counts. On others, so does the choice of images."""
        count = side.get("labelled" if metric.needs_labels else "samples")
        drawn = 0 if (base.same_images and is_main) or metric.unit or not count else sampling_margin(side[key], count)
        return max(side.get("margin") or 0, drawn)

    worse, pair = f"{key} is clearly worse than at {base.revision}", base.pair(metric, key)
    if pair and has_fallen(metric, pair.now, pair.then, pair.margin):
        where = "" if base.same_images else f" on the {pair.shared} samples that both were scored on"
        return f"{worse}: {pair.now:g}, against {pair.then:g}{where}. The margin is {pair.margin:g}."
    if (pair and _is_most(pair) and not pair.relabelled) or not isinstance(then[key], int | float):
        return None
    if not has_fallen(metric, now[key], then[key], math.hypot(margin(then), margin(now))):
        return None
    where = ", which was scored on other images or labels" if base.same_images is False else ""
    return f"{worse}: {now[key]:g}, against {then[key]:g}{where}."
