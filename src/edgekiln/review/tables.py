"""A review as rows of text, for the terminal and for Markdown alike."""

from typing import Any

from edgekiln.console import print_table
from edgekiln.review.devices import device_rows
from edgekiln.review.gather import Review

Row = tuple[str, ...]
VERDICTS = {True: "pass", False: "FAIL", None: "not judged"}


def print_gates(review: Review) -> None:
    if rows := verdict_rows(review):
        print_table(rows)
        print()


def print_results(review: Review) -> None:
    if rows := result_rows(review):
        print_table(rows)
        print(*result_notes(review), "", sep="\n")
    print_devices(review)


def print_devices(review: Review) -> None:
    if rows := device_rows(review["devices"], review["summary"]):
        print_table(rows)
        print()


def print_notices(review: Review) -> None:
    for notice in review["notices"]:
        print(f"warning: {notice['target']}: {notice['message']}")


def print_after_build(review: Review) -> None:
    print_results(review)
    print_notices(review)
    if review["verdicts"]:
        failed = any(verdict["passed"] is False for verdict in review["verdicts"])
        print(headline(review) + (" `edgekiln check` has the figures." if failed else ""))


def headline(review: Review) -> str:
    outcomes = [verdict["passed"] for verdict in review["verdicts"]]
    if not outcomes:
        return "No gates are set. Add some under `gates` in params.yaml."
    failed, open_count = outcomes.count(False), outcomes.count(None)
    judged = len(outcomes) - open_count
    text = f"{failed} of {judged} gates failed." if failed else f"{judged} of {judged} gates passed."
    return text + (f" {open_count} more {'was' if open_count == 1 else 'were'} not judged." if open_count else "")


def verdict_rows(review: Review) -> list[Row]:
    """With a header, or empty."""
    has_base = any(verdict["bound"] == "max_regression" for verdict in review["verdicts"])
    rows = [
        (
            *(verdict["target"], verdict["metric"], _number(verdict["value"]), _number(verdict["baseline"])),
            *(f"{verdict['bound']} {_number(verdict['limit'])}", VERDICTS[verdict["passed"]], verdict["note"]),
        )
        for verdict in review["verdicts"]
    ]
    header = "target", "metric", "value", "float or base" if has_base else "float", "gate", "verdict", ""
    return [header, *rows] if rows else []


def result_rows(review: Review) -> list[Row]:
    """With a header, or empty. A target's figures at the base revision are in the row under its own."""
    named: dict[str, dict[str, Any]] = {}
    for name, metrics in review["metrics"].items():
        named |= {name: metrics} if metrics else {}
        if (base := review.get("base", {}).get(name)) and base["metrics"]:
            named[f"{name} at {review['against']}"] = base["metrics"]
    keys = (*review["summary"], "samples", "margin")
    columns = [key for key in keys if any(key in metrics for metrics in named.values())]
    rows = [(name, *(_beside_float(metrics, key) for key in columns)) for name, metrics in named.items()]
    return [("target", *columns), *rows] if rows else []


def result_notes(review: Review) -> list[str]:
    """What a reader must know before comparing the rows."""
    notes = []
    by_holdout: dict[str, list[str]] = {}
    for name, metrics in review["metrics"].items():
        if "holdout_id" in metrics:
            by_holdout.setdefault(metrics["holdout_id"], []).append(name)
    if any("margin" in metrics for metrics in review["metrics"].values()):
        notes.append("The margin is half the width of a 95% interval on how far a row's first score is from float's.")
    if len(by_holdout) > 1:
        groups = "; ".join(", ".join(names) for names in by_holdout.values())
        notes.append(f"These groups were scored on different images, so compare scores only within one: {groups}.")
    for name, base in review.get("base", {}).items():
        notes.append(f"{name}: {_since(base, review['against'])}")
    return notes


def _since(base: dict[str, Any], revision: str) -> str:
    if not base["metrics"]:
        return f"{revision} has no metrics for it."
    changed = f"changed since {revision}: {', '.join(base['changed'])}."
    images = {
        True: "",
        False: " Its two rows were scored on different images, so a difference may be due to those alone.",
        None: " It cannot be told whether its two rows were scored on the same images.",
    }
    return (changed if base["changed"] else f"no change to its inputs was found since {revision}.") + images[
        base["same_images"]
    ]


def _beside_float(metrics: dict[str, Any], key: str) -> str:
    reference = metrics.get(f"float_{key}")
    return _number(metrics.get(key)) + ("" if reference is None else f" (float {_number(reference)})")


def _number(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, int | float) else "-"
