"""What a target's own metrics show with no gate. A stage says these when it measures, and they reach the verdict."""

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stages.lib.declare.metrics import AGREEMENT, ENOUGH_LABELLED, SQNR, Metric, accuracies, headline

# The loss that the default INT8 recipe is designed to stay within: half a point, or 2% of the score if that is more.
SMALL_LOSS, SMALL_SHARE = 0.5, 0.02
# A holdout that cannot rule out the loss of this share of a score is too small to vouch for an artifact.
LARGE_SHARE = 0.1
# A figure in decibels has clearly fallen once the error has doubled.
CLEAR_DB = 3.0
# Where no task gives a score, the raw outputs alone must vouch for an artifact, so they must be closer to float's.
LEAST_SQNR_ALONE = 15.0
# This is above the metric's `poor_below`, by which the INT8 recipe judges a few samples with no margin.
LEAST_AGREEMENT = 80.0


@dataclass(frozen=True)
class Notice:
    target: str
    kind: str
    message: str
    fails: bool = False


def score_notices(
    target: str, metrics: dict[str, Any], declared: Iterable[Metric], advice: str = "", accepted: Container[str] = ()
) -> list[Notice]:
    """`advice` is what to try after a loss of accuracy. `accepted` names the metrics whose loss a gate limits."""
    declared, found = list(declared), []
    if "collapsed" in metrics:
        message = f"collapsed: {metrics['collapsed']}. Do not ship it. {advice}"
        found.append(Notice(target, "collapsed", message.strip(), fails=True))
    elif loss := _clear_loss(metrics, declared, accepted):
        found.append(Notice(target, "loss", f"it has clearly lost accuracy: {loss}. {advice}".strip(), fails=True))
    is_judged = bool(found)
    if "unscored" in metrics:
        found.append(Notice(target, "unscored", f"it could not be scored: {metrics['unscored']}", fails=True))
    found += [Notice(target, each["kind"], each["message"], each["voids"]) for each in metrics.get("doubts", ())]
    return found + [Notice(target, kind, message) for kind, message in _call_outs(metrics, declared, is_judged)]


def is_clear(drop: float, reference: float, margin: float) -> bool:
    """Whether a fall of a score from 0 to 100 is both large enough to matter and more than chance would give."""
    return drop > max(SMALL_LOSS, SMALL_SHARE * abs(reference), margin)


def has_fallen(metric: Metric, value: float, reference: float, margin: float) -> bool:
    return is_clear(metric.worse_by(value, reference), reference, max(margin, CLEAR_DB if metric.unit == "dB" else 0))


def sampling_margin(score: float, count: int) -> float:
    """How far a score from 0 to 100 may move on other images of the same kind: Agresti and Coull's 95% interval."""
    share = (min(max(score, 0), 100) / 100 * count + 2) / (count + 4)
    return 196 * math.sqrt(share * (1 - share) / (count + 4))


def student(count: int) -> float:
    """The 97.5th percentile of Student's t for the mean of this many, to within 1%."""
    freedom = count - 1
    return {1: 12.71, 2: 4.30}.get(freedom) or 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3


def margin_of(metric: Metric, metrics: dict[str, Any], is_main: bool) -> float:
    """Only the most telling metric has a measured margin. Another gets at least the wider one of unpaired scores."""
    if is_main:
        return metrics.get("margin") or 0
    if metric.unit:
        return 0
    if not metric.needs_labels:
        return sampling_margin(metrics[metric.name], metrics.get("samples", 0))
    scores = (metrics[key] for key in metric.names)
    unpaired = math.hypot(*(sampling_margin(score, metrics.get("labelled", 0)) for score in scores))
    return max(unpaired, metrics.get("margin") or 0)


def _clear_loss(metrics: dict[str, Any], declared: list[Metric], accepted: Container[str]) -> str | None:
    """Asks the most telling metric first, and each next one for as long as the holdout leaves a large loss open.

    Every score against labels is asked, since keypoints or masks can be right while their boxes are wrong. A gate that
    accepts a loss in one metric also accepts what the less telling ones show of it.
    """
    measured, settled = accuracies(declared, metrics), False
    for metric in measured:
        value, reference = metrics[metric.name], metrics.get(f"float_{metric.name}")
        is_main, is_reliable = metric is measured[0], not (metric.needs_labels and _has_few_labels(metrics))
        floors = {AGREEMENT.name: LEAST_AGREEMENT} | ({SQNR.name: LEAST_SQNR_ALONE} if is_main else {})
        floor = floors.get(metric.name, metric.poor_below)
        margin = margin_of(metric, metrics, is_main)
        if metric.name in accepted:
            if is_reliable and (is_main or floor is not None):
                return None
        elif reference is not None:
            if has_fallen(metric, value, reference, margin):
                return f"{metric.name} is {value:g}, and the float model's is {reference:g}"
            settled |= (
                is_main and is_reliable and 0 < LARGE_SHARE * reference >= metric.worse_by(value, reference) + margin
            )
        elif floor is not None and not settled:
            if value + margin < floor:
                return f"{metric.name} against the float model is only {value:g}"
            settled = value - margin >= floor and not metric.is_indirect
    return None


def _has_few_labels(metrics: dict[str, Any]) -> bool:
    return "labelled" in metrics and metrics["labelled"] < max(ENOUGH_LABELLED, metrics["samples"] / 2)


def _call_outs(metrics: dict[str, Any], declared: list[Metric], is_judged: bool) -> Iterator[tuple[str, str]]:
    """`is_judged` says that the holdout, however small, has shown a loss."""
    if shared := metrics.get("calibrated_on"):
        message = (
            f"{shared} of its {metrics['samples']} holdout samples were also calibrated on, which flatters its scores. "
            "Remove them from the model's `images` or `holdout`."
        )
        yield "overlap", message
    if _has_few_labels(metrics):
        message = (
            f"its scores against labels rest on only {metrics['labelled']} labelled image(s), of {metrics['samples']} "
            "in the holdout. Label more images before you rely on those scores or their gates."
        )
        yield "few_labels", message
    elif (main := headline(declared, metrics)) and "samples" in metrics and not is_judged:
        reference = metrics.get(f"float_{main.name}", main.of_float) or metrics[main.name]
        margin = metrics.get("margin")
        if metrics["samples"] < 2 or (margin or 0) > max(SMALL_LOSS, LARGE_SHARE * abs(reference)):
            unseen = "any loss" if margin is None else f"a loss of {margin:g} in {main.name}"
            message = f"with {metrics['samples']} sample(s), the holdout is too small to judge it: {unseen} could be "
            yield "small_holdout", message + "chance. Add images to the holdout."
    if metrics.get("float_size_bytes") and (ratio := round(metrics["size_bytes"] / metrics["float_size_bytes"], 2)) > 1:
        yield "larger", f"it is larger than the float model ({ratio:g} times its size)."


def speed_notices(target: str, metrics: dict[str, Any]) -> list[Notice]:
    found = []
    # A report is read on other machines, so "this CPU" would mislead.
    cpu = metrics.get("cpu", "the CPU that ran it")
    if "slowest_ops" in metrics:
        where = f"in {metrics['timed_in']} on {cpu}" if "timed_in" in metrics else f"on {cpu}"
        message = f"slower than float {where} ({metrics['speedup']:g}x). The time went to {metrics['slowest_ops']}."
        found.append(Notice(target, "slow", message))
    if metrics.get("int8_saturates"):
        message = (
            f"INT8 kernels saturate on {cpu} (no VNNI), so it may score lower there than on other CPUs. "
            "To deploy on such a CPU, set `reduce_range: true`."
        )
        found.append(Notice(target, "saturates", message))
    if "optimizer_changes" in metrics:
        message = optimizer_message(metrics["optimizer_changes"], metrics["optimizer_sqnr_db"])
        found.append(Notice(target, "optimizer", message))
    return found


def optimizer_message(tensor: str, sqnr_db: float) -> str:
    return (
        f"ONNX Runtime computes other values for {tensor!r} with its optimizer than without (SQNR {sqnr_db:g} dB), "
        "so one of its fused kernels does not do what the file says. Keep nodes with unusual attributes in float "
        "(`keep_float`), starting with pools."
    )
