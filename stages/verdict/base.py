"""A target beside what it was at the base revision, since new weights may be worse in float too."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from stages.lib.declare.metrics import Metric, accuracies, headline
from stages.lib.declare.notices import Notice, has_fallen, sampling_margin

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

    def obstacle(self, metric: Metric, now: Metrics) -> str:
        """Why the two figures cannot be compared."""
        if metric.is_cost:
            if any(now.get(key) != self.metrics.get(key) for key in ("device", "threads")):
                return "measured on another device, or with other threads"
            timed = metric.unit != "bytes" and now.get("cpu") != self.metrics.get("cpu")
            return "timed on another CPU" if timed else ""
        return {True: "", False: "scored on other images", None: "perhaps scored on other images"}[self.same_images]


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
    falls = ((each, _fall(each, prefix, then, now, base, is_main=each is shared[0])) for each in compared)
    is_another = base.model_changed or (
        "settings" in base.changed and now.get("artifact_id") != then.get("artifact_id")
    )
    if fallen := next(((each, fall) for each, fall in falls if fall), None):
        remedy = f"If that is acceptable, say how much is with a gate on {fallen[0].name}: `min` or `max_regression`."
        yield Notice(target, "regression", f"{fallen[1]} {remedy}", fails=True)
    elif is_another and now.get("labelled", 0) < then.get("labelled", 0):
        message = (
            f"it has changed since {base.revision}, and only {now.get('labelled', 0)} labelled samples "
            f"are left of {then['labelled']}, which could hide a regression. Commit the change to the holdout by "
            f"itself first, or set a `min` gate on {main.name}."
        )
        yield Notice(target, "incomparable", message, fails=True)
    elif base.model_changed and not (main.needs_labels and base.same_images):
        why = "the holdout may have changed too" if main.needs_labels else "it has no labels"
        message = f"its float model has changed since {base.revision}, and {why}, so its scores do not show whether "
        yield Notice(target, "uncompared", message + "the new one is as good.")


def _fall(metric: Metric, prefix: str, then: Metrics, now: Metrics, base: Base, is_main: bool) -> str | None:
    key = prefix + metric.name

    def margin(side: Metrics) -> float:
        """On the same images only the artifacts' own noise counts. On others, so does the choice of images."""
        count = side.get("labelled" if metric.needs_labels else "samples")
        drawn = 0 if (base.same_images and is_main) or metric.unit or not count else sampling_margin(side[key], count)
        return max(side.get("margin") or 0, drawn)

    if not isinstance(then[key], int | float):
        return None
    if not has_fallen(metric, now[key], then[key], math.hypot(margin(then), margin(now))):
        return None
    message = f"{key} is clearly worse than at {base.revision}: {now[key]:g}, against {then[key]:g}"
    if base.same_images is False:
        return f"{message}, which was scored on other images or labels."
    return f"{message}."
