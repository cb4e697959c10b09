"""A review as tables: in the terminal, and in Markdown for a comment on a pull request."""

import re
from collections.abc import Mapping
from typing import Any

from edgekiln.console import human_size, print_wide_table
from edgekiln.review.gather import Review

Row = tuple[str, ...]
VERDICTS = {True: "pass", False: "FAIL", None: "not judged"}
DEVICE_HEADER = (
    "target",
    "device",
    "latency_ms",
    "p10 to p90",
    "fps",
    "speedup",
    "threads",
    "peak memory",
    "score",
    "check",
)
MARKS = {"pass": "✅ pass", "FAIL": "❌ FAIL"}
# An underscore between two letters or digits is no markup, and metric names are full of them.
MARKUP = re.compile(r"[\\|*\[\]<>&`~$#!]|(?<![^\W_])_|_(?![^\W_])")
# GitHub links these even where they are escaped: mentions, issues, commits, addresses and emoji.
LINK_STARTS = re.compile(
    r"[@#]|:(?=\S)|\bwww(?=\.)|\bGH(?=-\d)|\b[0-9a-f]{3}(?=[0-9a-f]*[a-f])(?=[0-9a-f]{4,37}\b)", re.I
)


def print_review(review: Review, *, with_gates: bool = False) -> None:
    _print_rows(verdict_rows(review) if with_gates else [], keys=2)
    _print_rows(result_rows(review), *result_notes(review))
    print_devices_and_verdicts(review)


def print_devices_and_verdicts(review: Review) -> None:
    _print_rows(device_rows(review["devices"], review["summary"]), keys=2)
    for fails, names, message in grouped_notices(review):
        print(f"{'FAIL' if fails else 'warning'}: {names}: {message}")
    print(headline(review))


def _print_rows(rows: list[Row], *notes: str, keys: int = 1) -> None:
    if rows:
        print_wide_table(rows, keys)
        print(*notes, "", sep="\n")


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
        if review["against"]
        or (base["metrics"] and _shown_of(review, base["metrics"]) != _shown_of(review, review["metrics"][name]))
    }


def _shown_of(review: Review, metrics: dict[str, Any]) -> list[Any]:
    return [metrics.get(key) for key in (*review["summary"], "samples", "holdout_id", "source_id", "artifact_id")]


def verdict_rows(review: Review) -> list[Row]:
    """With a header, or empty."""
    has_base = any(verdict["bound"] == "max_regression" for verdict in review["verdicts"])
    rows = [
        (
            *(verdict["target"], verdict["metric"], number(verdict["value"]), number(verdict["baseline"])),
            *(f"{verdict['bound']} {number(verdict['limit'])}", VERDICTS[verdict["passed"]], verdict["note"]),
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
        (name, *(beside_float(metrics, key) for key in columns), verdicts.get(name, ""))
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
        notes.append(f"{name}: {_since(base, is_stale, review['headline'].get(name, ''))}")
    return notes


def _since(base: dict[str, Any], is_stale: bool, headline: str) -> str:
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
    comparison = images[base["same_images"]]
    if pair := base.get("paired", {}).get(headline):
        then, now, margin = (number(round(pair[key], 2)) for key in ("then", "now", "margin"))
        comparison = f" On the {pair['shared']} samples that they share, {headline} went from {then} to {now}, "
        comparison += f"with a margin of {margin}."
    return (changed if base["changed"] else f"no change to its inputs was found since {revision}.") + comparison


def beside_float(metrics: Mapping[str, Any], key: str) -> str:
    reference = metrics.get(f"float_{key}")
    return number(metrics.get(key)) + ("" if reference is None else f" (float {number(reference)})")


def number(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, int | float) else "-"


def device_rows(devices: dict[str, dict[str, Any]], scores: list[str]) -> list[tuple[str, ...]]:
    """With a header, or empty. `devices` is by target and label. Of `scores`, a row shows the first that it has."""
    rows = [
        _device_row(name, label, each, scores) for name, by_label in devices.items() for label, each in by_label.items()
    ]
    return [DEVICE_HEADER, *rows] if rows else []


def _device_row(name: str, label: str, device: dict[str, Any], scores: list[str]) -> tuple[str, ...]:
    found = device["metrics"]

    def figure(key: str) -> str:
        return str(found.get(key, "-"))

    score = next((key for key in scores if key in found and key not in DEVICE_HEADER), None)
    return (
        *(name, label),
        figure("latency_ms") + (f" (float {figure('float_latency_ms')})" if "float_latency_ms" in found else ""),
        f"{figure('latency_p10_ms')} to {figure('latency_p90_ms')}",
        *(figure("fps"), figure("speedup"), figure("threads")),
        human_size(found["peak_memory_bytes"]) if "peak_memory_bytes" in found else "-",
        f"{score} {figure(score)}{' (stale)' if device['scores_stale'] else ''}" if score else "-",
        "STALE" if device["stale"] else "pass" if found.get("check_passed") else "FAIL",
    )


def markdown(review: Review) -> str:
    parts = [f"### edgekiln: {headline(review)}"]
    if rows := verdict_rows(review):
        parts.append(_table([(*row[:5], MARKS.get(row[5], row[5]), row[6]) for row in rows]))
    if notices := sorted(grouped_notices(review), key=lambda each: not each[0]):
        lines = (f"- {'❌' if fails else '⚠️'} **{as_text(names)}**: {as_text(text)}" for fails, names, text in notices)
        parts.append("\n".join(lines))
    if rows := result_rows(review):
        parts += [
            _table([(*row[:-1], MARKS.get(row[-1], row[-1])) for row in rows]),
            *map(as_text, result_notes(review)),
        ]
    if rows := device_rows(review["devices"], review["summary"]):
        parts.append(_table(rows))
    return "\n\n".join(parts)


def as_text(text: str) -> str:
    """A model's own names can reach a message. They must not become markup, link to anything or mention anyone."""
    escaped = MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return LINK_STARTS.sub("\\g<0>\N{WORD JOINER}", escaped)


def _table(rows: list[Row]) -> str:
    header, *body = (f"| {' | '.join(map(as_text, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])
