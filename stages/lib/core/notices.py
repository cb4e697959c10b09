"""What is called out with no gate. A stage says these when it measures, and `check` and the report say them again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stages.lib.core.metrics import Metric, headline

# With fewer labelled images than this, one image moves a score by over five points.
ENOUGH_LABELLED = 20
# The loss that the default INT8 recipe is designed to stay within: half a point, or 2% of the score if that is more.
SMALL_LOSS, SMALL_SHARE = 0.5, 0.02


@dataclass(frozen=True)
class Notice:
    target: str
    kind: str
    message: str


def score_notices(target: str, metrics: dict[str, Any], declared: Iterable[Metric], advice: str) -> list[Notice]:
    """`advice` is what the target suggests for an artifact that has lost accuracy."""
    found = []
    if "collapsed" in metrics:
        found.append(
            Notice(target, "collapsed", f"collapsed: {metrics['collapsed']}. Do not ship it. {advice}".strip())
        )
    elif loss := _clear_loss(metrics, headline(declared, metrics)):
        found.append(Notice(target, "loss", f"it has clearly lost accuracy: {loss}. {advice}".strip()))
    if "unscored" in metrics:
        found.append(Notice(target, "unscored", f"it could not be scored: {metrics['unscored']}"))
    if shared := metrics.get("calibrated_on"):
        message = (
            f"{shared} of its {metrics['samples']} holdout samples were also calibrated on, which flatters its scores. "
            "Remove them from the model's `images` or `holdout`."
        )
        found.append(Notice(target, "overlap", message))
    if "labelled" in metrics and metrics["labelled"] < max(ENOUGH_LABELLED, metrics["samples"] / 2):
        message = (
            f"its scores against labels rest on only {metrics['labelled']} labelled image(s), of {metrics['samples']} "
            "in the holdout. Label more images before you rely on those scores or their gates."
        )
        found.append(Notice(target, "few_labels", message))
    return found


def is_clear(drop: float, reference: float, margin: float) -> bool:
    """Whether a fall of a score from 0 to 100 is both large enough to matter and more than chance would give."""
    return drop > max(SMALL_LOSS, SMALL_SHARE * abs(reference), margin)


def _clear_loss(metrics: dict[str, Any], metric: Metric | None) -> str | None:
    if metric is None:
        return None
    value, margin, reference = metrics[metric.name], metrics.get("margin") or 0, metrics.get(f"float_{metric.name}")
    if reference is not None and is_clear(metric.worse_by(value, reference), reference, margin):
        return f"{metric.name} is {value:g}, and the float model's is {reference:g}"
    if metric.poor_below is not None and value + margin < metric.poor_below:
        return f"{metric.name} against the float model is only {value:g}"
    return None


def speed_notices(target: str, metrics: dict[str, Any]) -> list[Notice]:
    found = []
    # A report is read on other machines, so "this CPU" would mislead.
    cpu = metrics.get("cpu", "the CPU that ran it")
    if "slowest_ops" in metrics:
        message = f"slower than float on {cpu} ({metrics['speedup']:g}x). The time went to {metrics['slowest_ops']}."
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
