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
    for fails, names, message in grouped_notices(review):
        print(f"{'FAIL' if fails else 'warning'}: {names}: {message}")


def print_verdicts(review: Review) -> None:
    print_notices(review)
    print(headline(review))


def print_after_build(review: Review) -> None:
    print_results(review)
    print_verdicts(review)


def grouped_notices(review: Review) -> list[tuple[bool, str, str]]:
    """Whether each fails, the targets that it concerns, and its message. Those that fail come last."""
    concerned: dict[tuple[bool, str], list[str]] = {}
    for fails, key in ((False, "notes"), (True, "reasons")):
        for name, verdict in review["targets"].items():
            for each in verdict[key]:
                concerned.setdefault((fails, each["message"]), []).append(name)
    return [(fails, ", ".join(names), message) for (fails, message), names in concerned.items()]


def headline(review: Review) -> str:
    judged = {name: each["passed"] for name, each in review["targets"].items() if each["built"] or not each["passed"]}
    if not judged:
        return "No target is built yet, so nothing was checked."
    text = _count(list(judged.values()), "targets")
    if unbuilt := len(review["targets"]) - len(judged):
        text += f" {unbuilt} more {'is' if unbuilt == 1 else 'are'} not built."
    outcomes = [gate["passed"] for gate in review["verdicts"]]
    if decided := [passed for passed in outcomes if passed is not None]:
        text += f" {_count(decided, 'gates')}"
    if waiting := outcomes.count(None):
        text += f" {waiting} {'gate has' if waiting == 1 else 'gates have'} no base yet."
    return text


def _count(outcomes: list[bool], what: str) -> str:
    failed = outcomes.count(False)
    return f"{failed or len(outcomes)} of {len(outcomes)} {what} {'failed' if failed else 'passed'}."


def compared_bases(review: Review) -> dict[str, dict[str, Any]]:
    """Those worth showing: all if a base was asked for, and otherwise those whose metrics have changed."""
    return {
        name: base
        for name, base in review["base"].items()
        if review["against"] or (base["metrics"] and base["metrics"] != review["metrics"][name])
    }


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
    bases, verdicts = (
        compared_bases(review),
        {name: VERDICTS[each["passed"]] for name, each in review["targets"].items()},
    )
    for name, metrics in review["metrics"].items():
        named |= {name: metrics} if metrics else {}
        if (base := bases.get(name)) and base["metrics"]:
            named[f"{name} at {base['revision']}"] = base["metrics"]
    keys = (*review["summary"], "samples", "margin")
    columns = [key for key in keys if any(key in metrics for metrics in named.values())]
    rows = [
        (name, *(_beside_float(metrics, key) for key in columns), verdicts.get(name, ""))
        for name, metrics in named.items()
    ]
    return [("target", *columns, "verdict"), *rows] if rows else []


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
    for name, base in compared_bases(review).items():
        is_stale = any(each["kind"] == "stale" for each in review["targets"][name]["reasons"])
        notes.append(f"{name}: {_since(base, is_stale)}")
    return notes


def _since(base: dict[str, Any], is_stale: bool) -> str:
    revision = base["revision"]
    if not base["metrics"]:
        return f"{revision} has no metrics for it."
    if is_stale:
        return f"its row is out of date, so it does not show what has changed since {revision}."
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
