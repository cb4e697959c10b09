"""How a sweep ranks its rows, and how it edits params.yaml."""

import pytest

from edgekiln.errors import UserError
from edgekiln.project.params_text import with_values
from edgekiln.sweep.choice import Ranking, Row
from edgekiln.sweep.grid import Combination
from edgekiln.sweep.showing import print_result
from stages.lib.declare.metrics import LATENCY
from stages.tasks.detection.settings import MAP


def ranking(*figures, prefer=LATENCY, failing=(), current=None):
    """Each row is its mAP and latency and, if it shares its float model, that one's latency."""
    rows = []
    for number, (score, latency, *of_float) in enumerate(figures, 1):
        metrics = {"map": score, "margin": 0.3, "latency_ms": latency} | dict(
            zip(["float_latency_ms"], of_float, strict=False)
        )
        fails = number in failing
        verdict = {
            "passed": not fails,
            "reasons": [{"kind": "gate", "message": "Too slow. Try this."}] * fails,
            "notes": [],
        }
        gates = [{"metric": "latency_ms", "passed": not fails, "bound": "max", "limit": 5, "value": latency}]
        combination = Combination(number, {"key": number}, {("section", "t", "key"): number})
        rows.append(Row(combination, number == current, "shared" if of_float else str(number), metrics, verdict, gates))
    return Ranking(rows, prefer.to_json(), MAP.to_json(), LATENCY.to_json(), {})


def numbers(rows):
    return [row.combination.number for row in rows]


@pytest.mark.parametrize(
    ("found", "choice", "tied", "front"),
    [
        (ranking((20, 10), (24, 15), (23, 20)), 1, [1], [1, 2]),
        (ranking((20, 10), (24, 15), (23, 20), failing=[1]), 2, [2], [1, 2]),
        # 2% of the time is chance, so the score decides.
        (ranking((20, 10), (24, 10.2)), 2, [2], [2]),
        # And so is 0.2 of mAP, so the time decides.
        (ranking((24.2, 20), (24, 10), prefer=MAP), 2, [2], [2]),
        (ranking((24.2, 10), (24, 10.2), current=2), 2, [1, 2], [1, 2]),
        # The machine was slower while the second was timed.
        (ranking((24, 10, 20), (24, 12, 30)), 2, [2], [2]),
        # That shows how little another float model's time can be trusted.
        (ranking((24, 10, 20), (24, 15, 30), (24, 9)), 3, [1, 2, 3], [1, 2, 3]),
    ],
)
def test_only_clear_differences_are_ranked(found, choice, tied, front):
    assert (found.choice().combination.number, numbers(found.tied()), numbers(found.front())) == (choice, tied, front)


def test_with_no_choice_the_nearest_is_named_with_what_to_try(capsys):
    print_result(ranking((24, 15), (20, 6), (23, 9), failing=[1, 2, 3]), "t")
    printed = capsys.readouterr().out
    assert "FAIL: #1, #3: Too slow.\nNo combination passes. The nearest is #2, key=2:\n  Too slow. Try this." in printed
    assert "flatters" not in printed and all(printed.count(f"#{number}*") == 2 for number in (1, 2, 3))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("m:\n  n: {a: 1}  # why\n", "m:\n  n: {a: 1, p: {size: 9}}  # why\n"),
        ("m:\n  n: {p: {}}", "m:\n  n: {p: {size: 9}}"),
        (
            "m:\n    n:\n        a: 1 # why\n\n# next\nq: 2\n",
            "m:\n    n:\n        a: 1 # why\n        p: {size: 9}\n\n# next\nq: 2\n",
        ),
        (
            "m:\n  n:\n    p:\n      size:\n      - 1\n      - 2\n      # mean\n      b: 1",
            "m:\n  n:\n    p:\n      size: 9\n      # mean\n      b: 1",
        ),
        (
            "\ufeffm:\r\n  n:\r\n    p:\r\n      size: [1, 2]  # é\r\n",
            "\ufeffm:\r\n  n:\r\n    p:\r\n      size: 9  # é\r\n",
        ),
        ("m:\n  n:\n    p:\n    a: |\n      x\n", "m:\n  n:\n    p: {size: 9}\n    a: |\n      x\n"),
        ("m:\n  n:\n    a: |\n      x\nq: 1\n", "m:\n  n:\n    a: |\n      x\n    p: {size: 9}\nq: 1\n"),
        ("m:\n  o: {p: &p {b: 1}}\n  n: {p: *p}\n", "m:\n  o: {p: &p {b: 1}}\n  n: {p: {b: 1, size: 9}}\n"),
        (
            "m:\n  o: &o {p: {b: 1}}\n  n:\n    <<: *o\n",
            "m:\n  o: &o {p: {b: 1}}\n  n:\n    <<: *o\n    p: {b: 1, size: 9}\n",
        ),
    ],
)
def test_only_the_value_changes_in_params_yaml(before, after):
    assert with_values(before.encode(), {("m", "n", "p", "size"): 9}).decode() == after


def test_a_value_that_others_share_is_left_alone():
    with pytest.raises(UserError, match="share it through an anchor"):
        with_values(b"m:\n  n: {p: &p {b: 1}}\n  o: {p: *p}\n", {("m", "n", "p", "size"): 9})
