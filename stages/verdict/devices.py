"""What `edgekiln measure` recorded of a target on each device, and whether that still holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError
from stages.lib.declare.metrics import Metric, headline
from stages.lib.declare.notices import Notice, is_clear
from stages.lib.step.files import read_json

FOLDER = Path("metrics/devices")
# Two timings of one model can differ by this much.
CLEARLY_SLOWER = 0.9


@dataclass(frozen=True)
class Device:
    label: str
    metrics: dict[str, Any]
    stale: bool
    """It was measured on another artifact."""
    scores_stale: bool
    """Its scores are of another holdout, or of other settings. Its timings may still hold."""

    def doubt(self, metric: Metric) -> str:
        """Why no gate on this metric may pass."""
        if self.stale or (self.scores_stale and not metric.is_cost):
            return f"stale: measure it on {self.label} again"
        return "" if self.metrics.get("check_passed") else f"{self.label} did not give the known outputs"


def read_devices(target: str, built: dict[str, Any]) -> dict[str, Device]:
    """By label. `built` is the target's own metrics."""
    devices = {}
    for path in sorted(FOLDER.glob(f"*/{target}.json")):
        try:
            record = {**read_json(path)}
        except (ValueError, TypeError):
            raise UserError(
                f"{path} is not a JSON object; is a merge unfinished? Measure again, or delete it."
            ) from None
        stale = record.get("artifact_id") != built.get("artifact_id", "")
        scores_stale = "scoring_id" in record and record["scoring_id"] != built.get("scoring_id")
        devices[path.parent.name] = Device(path.parent.name, record, stale, scores_stale)
    return devices


def device_notices(target: str, device: Device, built: dict[str, Any], declared: Iterable[Metric]) -> Iterator[Notice]:
    label, found = device.label, device.metrics
    again = f"{_how_to_measure(target, device)}, or delete {FOLDER / label / target}.json."
    if device.stale:
        message = f"its figures from {label} are stale, since the artifact has changed. {again}"
        yield Notice(target, "device_stale", message)
        return
    if not found.get("check_passed"):
        message = f"on {label}, the known input did not give the known outputs, so its scores may not hold there."
        yield Notice(target, "device_differs", message)
    if found.get("speedup", 1) < CLEARLY_SLOWER:
        yield Notice(target, "device_slow", f"slower than float on {label} ({found['speedup']:g}x).")
    if device.scores_stale:
        message = f"its scores from {label} are stale, since the holdout or its settings have changed. {again}"
        yield Notice(target, "device_stale", message)
    elif "collapsed" in found:
        yield Notice(target, "device_differs", f"collapsed on {label}: {found['collapsed']}.")
    elif (main := headline(declared, found.keys() & built.keys())) is not None:
        there, here = found[main.name], built[main.name]
        if is_clear(main.worse_by(there, here), here, found.get("margin") or 0):
            message = f"{main.name} is clearly worse on {label}: {there:g}, against {here:g} in the build."
            yield Notice(target, "device_differs", message)


def _how_to_measure(target: str, device: Device) -> str:
    """As it was measured before. A record holds no host name, and one from before 0.3 does not say how it was made."""
    found, via = device.metrics, device.metrics.get("via")
    command, hardware = f"edgekiln measure {target} --device {device.label}", found.get("device", device.label)
    threads = f" --threads {found['threads']}" if found.get("threads", 1) != 1 else ""
    options = threads + (" --holdout" if "scoring_id" in found else "")
    if via == "file":
        return (
            f"Run `edgekiln export {target} DIR --with-float --force`, then `run.py --time{threads} --output FILE` on "
            f"the {hardware}, then `{command} --from FILE`"
        )
    if via == "local":
        return f"Run `{command}{options}` again on the {hardware}"
    elsewhere = "" if via == "ssh" else " (or run it there with no --ssh)"
    return f"Run `{command} --ssh HOST{options}` again, where HOST is the {hardware}{elsewhere}"
