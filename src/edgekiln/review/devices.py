"""What was measured on devices, as rows of text."""

from typing import Any

from edgekiln.console import human_size

FOLDER = "metrics/devices"
HEADER = ("target", "device", "latency_ms", "p10 to p90", "speedup", "threads", "peak memory", "score", "check")


def device_rows(devices: dict[str, dict[str, Any]], scores: list[str]) -> list[tuple[str, ...]]:
    """With a header, or empty. `devices` is by target and label. Of `scores`, a row shows the first that it has."""
    rows = [_row(name, label, each, scores) for name, by_label in devices.items() for label, each in by_label.items()]
    return [HEADER, *rows] if rows else []


def _row(name: str, label: str, device: dict[str, Any], scores: list[str]) -> tuple[str, ...]:
    found = device["metrics"]

    def figure(key: str) -> str:
        return str(found.get(key, "-"))

    score = next((key for key in scores if key in found and key not in HEADER), None)
    return (
        *(name, label),
        figure("latency_ms") + (f" (float {figure('float_latency_ms')})" if "float_latency_ms" in found else ""),
        f"{figure('latency_p10_ms')} to {figure('latency_p90_ms')}",
        *(figure("speedup"), figure("threads")),
        human_size(found["peak_memory_bytes"]) if "peak_memory_bytes" in found else "-",
        f"{score} {figure(score)}{' (stale)' if device['scores_stale'] else ''}" if score else "-",
        "STALE" if device["stale"] else "pass" if found.get("check_passed") else "FAIL",
    )
