"""A sweep's result in the terminal: one table, the Pareto front as a chart, and the choice in words."""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from edgekiln.console import print_wide_table
from edgekiln.project.params_text import flow
from edgekiln.review.tables import VERDICTS, beside_float, number
from edgekiln.sweep.choice import TIMED, TIMING_SHARE, Metric, Ranking, Row

WIDTH, HEIGHT = 60, 13
FLATTERED = "The holdout chose this winner, and so flatters it a little. Expect a slightly lower score on new images."


def as_json(ranking: Ranking) -> dict[str, Any]:
    front, choice = ranking.front(), ranking.choice()
    nearest = None if choice else ranking.nearest()
    rows = [
        {
            "number": row.combination.number,
            "settings": row.combination.settings,
            "built": bool(row.metrics),
            "on_front": row in front,
            "metrics": row.metrics,
            "verdict": row.verdict,
        }
        for row in ranking.rows
    ]
    return {
        "prefer": ranking.preferred["name"],
        "choice": choice and choice.combination.number,
        "tied": [row.combination.number for row in ranking.tied() if row is not choice],
        "nearest": nearest and nearest.combination.number,
        "rows": rows,
    }


def print_result(ranking: Ranking, name: str) -> None:
    front, choice = ranking.front(), ranking.choice()
    if (reference := choice or ranking.nearest()) is None:
        return print("No combination could be built. The errors are above.")
    print_wide_table(_table(ranking, front, reference))
    axes = " and ".join(each["name"] for each in ranking.axes)
    print(f"* marks the Pareto front of {axes}. After +/- comes the margin of a 95% interval.")
    if ranking.cost["name"] in TIMED:
        drift = f", or {ranking.timing_share:.0%} between float models" * (ranking.timing_share > TIMING_SHARE + 0.005)
        print(f"Times are ranked beside float's, and must differ by {TIMING_SHARE:.0%}{drift}.")
    print("A difference within its margin is not ranked.\n")
    scored = [*filter(ranking.is_scored, ranking.rows)]
    if ranking.accuracy and len(scored) > 1:
        print(*chart(ranking, scored, ranking.cost, ranking.accuracy), "", sep="\n")
    for message, rows in _findings(ranking.rows, reference).items():
        print(message.replace("{}", ", ".join(map(str, rows)), 1))
    print(*(_chosen(ranking, choice, scored) if choice else _unchosen(reference, name)), sep="\n")


def _table(ranking: Ranking, front: Sequence[Row], reference: Row) -> list[list[str]]:
    gated = (gate["metric"] for row in ranking.rows for gate in row.gates)
    wanted = [*(each["name"] for each in (ranking.accuracy, ranking.cost) if each), "size_bytes", *gated]
    score, *others = [
        key for key in dict.fromkeys(wanted) if any(key in row.metrics for row in ranking.rows)
    ] or wanted[:1]
    compared = ranking.accuracy if ranking.is_scored(reference) else None
    table = [
        [
            "",
            *ranking.rows[0].combination.settings,
            score,
            *[f"against {reference}"] * bool(compared),
            *others,
            "verdict",
        ]
    ]
    for row in ranking.rows:
        verdict = VERDICTS[row.verdict["passed"]] if row.metrics else "not built"
        table.append(
            [
                f"{row}{'*' * (row in front)}",
                *map(flow, row.combination.settings.values()),
                beside_float(row.metrics, score),
                *([_difference(ranking, row, reference, compared)] if compared else []),
                *(
                    number(row.metrics.get(key)) if key == "size_bytes" else beside_float(row.metrics, key)
                    for key in others
                ),
                verdict + " (params.yaml has this)" * row.is_current,
            ]
        )
    return table


def _difference(ranking: Ranking, row: Row, reference: Row, metric: Metric) -> str:
    if row is reference or not ranking.is_scored(row):
        return "-"
    drop, margin = ranking.worse_by(row, reference, metric)
    change, digits = drop if metric["lower_is_better"] else -drop, max(metric["digits"], 2)
    return f"{round(change, digits) + 0.0:+.{digits}f} +/- {margin:.{digits}f}"


def _findings(rows: Sequence[Row], reference: Row) -> dict[str, list[Row]]:
    """Why each row fails, without the advice that follows, and what is called out of the one that matters."""
    found: dict[str, list[Row]] = {}
    for row in rows:
        for each in row.verdict["notes"] if row is reference else row.verdict["reasons"]:
            message = (
                f"warning: {{}}: {each['message']}"
                if row is reference
                else f"FAIL: {{}}: {each['message'].split('. ')[0].rstrip('.')}."
            )
            found.setdefault(message, []).append(row)
    return found


def _chosen(ranking: Ranking, choice: Row, scored: Sequence[Row]) -> Iterator[str]:
    preferred, accuracy = ranking.preferred, ranking.accuracy
    better = f"{'lower' if preferred['lower_is_better'] else 'higher'} {preferred['name']}"
    yield f"The choice is {choice}, {choice.combination}. No row that passes has a clearly {better}."
    if others := [row for row in ranking.tied() if row is not choice]:
        stay = ", so params.yaml's settings stay" * choice.is_current
        yield f"It cannot be told from {', '.join(map(str, others))}{stay}."
    if accuracy:
        name, most = accuracy["name"], ranking.best(scored, accuracy)
        if ranking.is_worse(choice, most, accuracy):
            drop = ranking.worse_by(choice, most, accuracy)[0]
            yield f"Its {name} is {drop:.3g} worse than that of {most}. A `min` gate on {name} limits that."
        if not accuracy["needs_labels"] and any(
            key[0] == "models" or key[2] == "model" for key in choice.combination.edits
        ):
            yield f"warning: {name} compares each row with its own float model. Only labels show what that loses."
    if len(scored) > 1:
        yield FLATTERED


def _unchosen(nearest: Row, name: str) -> Iterator[str]:
    yield f"No combination passes. The nearest is {nearest}, {nearest.combination}:"
    yield from (f"  {each['message']}" for each in nearest.verdict["reasons"])
    settings = shlex.join(f"{key}={flow(value)}" for key, value in nearest.combination.settings.items())
    yield f"To go on from there, add another key to `edgekiln sweep {name} {settings}`, or change `gates.{name}`."


def chart(ranking: Ranking, rows: Sequence[Row], across: Metric, up: Metric) -> Iterator[str]:
    """Each row is its number. Dots join those of the front."""
    front = ranking.front()
    xs, ys = ([ranking.value(row, metric) for row in rows] for metric in (across, up))
    # The chart is at least three margins high, so that chance does not fill it.
    least = min(row.metrics.get("margin", 0) for row in rows) * 3
    spare = max(least - (max(ys) - min(ys)), 0) / 2
    low, high, right = min(ys) - spare, max(ys) + spare, max(xs)
    left = min(min(xs), 0.8 * right)
    places = {
        row: (
            round((x - left) / (right - left or 1) * (WIDTH - 1)),
            round((high - y) / (high - low or 1) * (HEIGHT - 1)),
        )
        for row, x, y in zip(rows, xs, ys, strict=True)
    }
    cells = [[" "] * (WIDTH + 5 * len(rows)) for _ in range(HEIGHT)]
    corners = sorted(places[row] for row in front)
    for (x0, y0), (x1, y1) in itertools.pairwise(corners):
        for x in range(x0, x1, 2):
            cells[round(y0 + (y1 - y0) * (x - x0) / (x1 - x0))][x] = "."
    taken = [0] * HEIGHT
    for row in sorted(rows, key=places.__getitem__):
        (x, y), label = places[row], f"{row}{'*' * (row in front)} "
        x = max(x, taken[y])
        cells[y][x : x + len(label)], taken[y] = label, x + len(label)
    scale = [f"{high:.4g}", *[""] * (HEIGHT - 2), f"{low:.4g}"]
    indent = max(map(len, scale))
    yield up["name"]
    yield from (f"{tick:>{indent}} | {''.join(line)}".rstrip() for tick, line in zip(scale, cells, strict=True))
    yield f"{'':{indent}} +{'-' * (WIDTH + 3)}"
    start, end = (number(float(f"{each:.4g}")) for each in (left, right))
    yield f"{'':{indent}}   {start}{across['name']:^{WIDTH + 2 - len(start) - len(end)}}{end}"
