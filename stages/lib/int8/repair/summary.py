"""What the build prints about the check and the repairs, from their entries in layers.json."""

from typing import Any

MOST_LINES = 5
_DONE = {"rescaled": "evened out the channels", "widened": "widened the range", "kept float": "kept it in float"}


def named(row: dict[str, Any]) -> str:
    return f"the weights of {row['node']!r}" if row["kind"] == "weights" else repr(row["tensor"])


def summary(findings: dict[str, Any]) -> list[str]:
    repairs, check = findings["repairs"], findings["check"]
    lines = [*map(_repair_line, repairs[:MOST_LINES])]
    if len(repairs) > MOST_LINES:
        lines.append(f"repair: layers.json lists {len(repairs) - MOST_LINES} more")
    figures = "".join(f", {name} {value}" for name, value in check["metrics"].items())
    before = f"about {round(check['unrepaired_sqnr_db'])} dB before the repairs" if repairs else "nothing to repair"
    samples = f"{check['samples']} calibration sample(s)"
    return [*lines, f"check on {samples}: SQNR {check['sqnr_db']} dB at the last layers{figures} ({before})"]


def _repair_line(row: dict[str, Any]) -> str:
    share = f"{row['share']:.0%}" if row["share"] >= 0.01 else "under 1%"
    done = _DONE[row["action"]]
    if row["action"] == "kept float" and row["nodes"]:
        done = f"kept {len(row['nodes'])} layer(s) in float"
    return f"repair: rounding at and around {named(row)} caused {share} of the noise; {done}"
