"""What is called out with no gate. A stage says these when it measures, and `check` and the report say them again."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Notice:
    target: str
    kind: str
    message: str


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
    return found
