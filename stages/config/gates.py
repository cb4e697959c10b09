"""Checks that each gate is on a metric that its target has."""

import re
from collections.abc import Iterable
from typing import Any

from stages.lib.declare.errors import suggest
from stages.lib.declare.metrics import Metric
from stages.lib.declare.settings import KeyProblem
from stages.lib.declare.target import Target
from stages.verdict.settings import Gate, on_devices


def measured(target: Target[Any], gated: Iterable[str] = ()) -> list[Metric]:
    """The metrics that this target gets under metrics/. Those of a `task.metric` are known only by their gates."""
    task, declared = target.model.task, target.metrics()
    taken = {name for metric in declared for name in metric.names}
    names = (name.removeprefix("float_") for name in gated if task.metric and name.isidentifier() and name not in taken)
    own = [task.own_metric(name) for name in dict.fromkeys(names)]
    return [metric for metric in declared if target.model.labels or not metric.needs_labels] + own


def check_gates(gates: dict[str, Gate], target: Target[Any]) -> None:
    """Raises KeyProblem for a gate on a metric that this target never has."""
    for key, gate in gates.items():
        device, dot, name = key.rpartition(".")
        if dot and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", device):
            raise KeyProblem(key, "a gate on a device is LABEL.METRIC, such as pi5.latency_ms. A label has no '.'.")
        declared = on_devices(measured(target)) if dot else measured(target, gates)
        known = {each: metric for metric in declared for each in metric.names}
        if name not in known:
            needs_labels = any(name in metric.names for metric in target.metrics())
            hint = " It needs the model's `labels`; `agreement` does not." if needs_labels else suggest(name, known)
            where = " on a device" if dot else ""
            raise KeyProblem(key, f"this target has no metric {name!r}{where}.{hint} It has {', '.join(known)}.")
        if gate.max_drop is not None and f"float_{name}" not in known and known[name].of_float is None:
            raise KeyProblem((key, "max_drop"), f"there is no float {name} to drop from. Use `min` or `max`.")
