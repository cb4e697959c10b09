"""The comparison of outputs passes what kernels do to a result, and fails what faults do to it."""

from dataclasses import replace

import numpy as np
import pytest

from stages.lib.convert.compare import AS_ACCURATE, FLOAT, ROUNDED, compare
from stages.lib.convert.proof import SAME, Proof

CLASSES = 20


def candidates(noise=0.0, seed=1, count=600):
    """A YOLO's rows: a box in pixels, an objectness and class scores. `noise` is added before the sigmoid."""
    logits = np.random.default_rng(0).normal([0] * 4 + [-4] + [-3] * CLASSES, 1.5, (1, count, 5 + CLASSES))
    values = 1 / (1 + np.exp(-logits - noise * np.random.default_rng(seed).standard_normal(logits.shape)))
    return (values * ([640] * 4 + [1] * (1 + CLASSES))).astype("f4")


def detections(noise=0.0, seed=1, top=50):
    rows = candidates(noise, seed)[0]
    best = np.argsort(-rows[:, 4])[:top]
    return {"labels": (best % CLASSES)[None], "boxes": rows[None, best, :4], "scores": rows[None, best, 4]}


def failures(expected, actual, tolerance, exact=None, picked=()):
    found = compare([expected], [actual], tolerance, exact=exact and [exact], picked=picked)
    return [str(finding) for finding in found if not finding.passed]


def with_columns(array, columns):
    return array[..., [*columns, *range(len(columns), array.shape[-1])]]


FAULTS = {
    "objectness is zero": lambda rows: rows * (np.arange(rows.shape[-1]) != 4),
    "classes are zero": lambda rows: rows * (np.arange(rows.shape[-1]) < 5),
    "x and y are swapped": lambda rows: with_columns(rows, [1, 0]),
    "two classes are swapped": lambda rows: with_columns(rows, [0, 1, 2, 3, 4, 6, 5]),
    "rows are shifted": lambda rows: np.roll(rows, 1, axis=1),
}
LEVELS = {"float": (FLOAT, 1e-5, False), "rounded": (ROUNDED, 0.08, False), "beside float": (AS_ACCURATE, 0.15, True)}


@pytest.mark.parametrize("fields_first", [False, True])
@pytest.mark.parametrize("level", LEVELS)
def test_pixels_hide_no_fault_in_a_score(level, fields_first):
    tolerance, noise, beside_float = LEVELS[level]

    def output(rows):
        return {"y": rows.transpose(0, 2, 1) if fields_first else rows}

    def check(rows):
        return failures(
            output(candidates(noise)), output(rows), tolerance, output(candidates()) if beside_float else None
        )

    assert check(candidates(noise, seed=2)) == []
    assert [name for name, fault in FAULTS.items() if not check(fault(candidates(noise, seed=2)))] == []


def test_a_finding_names_the_field():
    (message,) = failures({"y": candidates()}, {"y": FAULTS["objectness is zero"](candidates())}, FLOAT)
    assert message.startswith("'y'[..., 4] is off by ")


@pytest.mark.parametrize(
    ("gains", "passes"), [((1.48, 1, 1, 1), True), ((1.12,) * 4, False), ((3, 1, 1, 1), False)], ids=str
)
def test_a_field_may_stray_in_one_sample_but_not_as_far_in_all(gains, passes):
    exact, simulated, actual = (
        [{"rows": candidates(0.05 * bool(run), 4 * run + n)} for n in range(4)] for run in range(3)
    )
    for sample, gain in zip(actual, gains, strict=True):
        sample["rows"][..., 9] *= gain
    [finding] = compare(simulated, actual, AS_ACCURATE, exact=exact)
    assert (finding.part, finding.passed) == ("[..., 9]", passes)


def test_twice_the_expected_noise_is_found_only_beside_float():
    exact, expected, actual = ({"y": candidates(*each)} for each in ((0, 0), (0.05, 1), (0.15, 2)))
    assert failures(expected, actual, AS_ACCURATE, exact)
    assert not failures(expected, actual, ROUNDED)


@pytest.mark.parametrize("level", LEVELS)
def test_picked_rows_are_paired_across_outputs(level):
    tolerance, noise, beside_float = LEVELS[level]
    expected, actual = detections(noise), detections(noise, seed=2)

    def check(**changes):
        return failures(expected, actual | changes, tolerance, detections() if beside_float else None, picked=expected)

    assert check() == []
    assert check(boxes=actual["boxes"][..., [1, 0, 3, 2]])
    assert check(boxes=actual["boxes"][:, ::-1])
    assert check(labels=(actual["labels"] + 1) % CLASSES)
    assert check(scores=0 * actual["scores"])
    assert "order" in check(**{name: array[:, ::-1] for name, array in actual.items()})[0]


def test_in_float_only_a_tie_may_move_or_replace_a_row():
    expected = detections()
    expected["scores"][0, 11] = expected["scores"][0, 10]

    def changed(order, replaced):
        actual = {name: array[:, order] for name, array in expected.items()}
        actual["boxes"][0, replaced] += 100
        return failures(expected, actual, FLOAT, picked=expected)

    swapped = [*range(10), 11, 10, *range(12, 50)]
    assert not changed(swapped, -1)
    assert changed(swapped, 20)
    assert failures(expected, {name: array[:, swapped] for name, array in expected.items()}, FLOAT)


@pytest.mark.parametrize(("stepped", "lost", "passes"), [(True, 1, True), (True, 4, False), (False, 1, False)])
def test_a_peak_that_a_comparison_of_floats_decides_may_give_way_to_another(stepped, lost, passes):
    places, scores = np.random.default_rng(0).permutation(4000)[:208].reshape(1, -1, 2), np.linspace(1, 0, 104)[None]

    def top(rows):
        return {"places": places[:, rows], "scores": scores[:, rows].astype("f4")}

    proof = Proof([{}], [top(range(100))], picked=["places", "scores"], stepped=stepped)
    assert proof.passes(lambda _: top([*range(20), *range(20 + lost, 100 + lost)]), SAME) == passes


@pytest.mark.parametrize(
    ("expected", "actual", "passes"), [(12, 11, True), (12, 5, False), (1, 0, True), (3, 0, False)]
)
def test_rounding_may_cost_an_nms_a_few_rows(expected, actual, passes):
    first, second = ({name: array[0] for name, array in detections(top=top).items()} for top in (expected, actual))
    assert (not failures(first, second, ROUNDED, picked=first)) == passes
    assert "shape" in failures(first, second, FLOAT, picked=first)[0]


@pytest.mark.parametrize("tolerance", [FLOAT, ROUNDED])
def test_the_values_of_one_row_are_never_reordered(tolerance):
    row = np.array([[40, 300, 90, 420, 0.8, 2]], "f4")
    assert not failures({"y": row}, {"y": row}, tolerance, picked=["y"])
    for wrong in (with_columns(row, [1, 0, 3, 2]), row * [1, 1, 1, 1, 0, 1]):
        assert failures({"y": row}, {"y": wrong}, tolerance, picked=["y"])


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        ([1.0, -np.inf, np.nan], [1.0, -np.inf, np.nan], None),
        ([], [], None),
        (3.0, 3.0, None),
        ([0.0, 0.0], [0.0, 1e-7], None),
        ([1e-7, 3e-7], [2e-7, 1e-7], None),
        ([1e-7, -3e-7], [2e-7, -1e-7], "is off by"),
        ([1.0, -np.inf], [1.0, 0.0], "is off by"),
        ([1.0, 2.0], [1.0, np.nan], "holds NaN or infinity"),
        ([1.0, 2.0], [[1.0, 2.0]], "has the shape [1, 2] in place of [2]"),
        ([1000, 2000], [1000, 2001], "is off by"),
    ],
)
def test_odd_values(expected, actual, message):
    found = failures({"y": np.array(expected)}, {"y": np.array(actual)}, FLOAT)
    assert message in found[0] if message else not found


def test_a_threshold_may_flip_a_few_values():
    mask = (np.arange(4000) % 2).astype("f4").reshape(1, 1, 40, 100)
    one, many = (np.where(np.arange(4000).reshape(mask.shape) < count, 1 - mask, mask) for count in (1, 40))
    stepped = replace(FLOAT, stray_values=1e-3)
    assert failures({"y": mask}, {"y": one}, FLOAT) and not failures({"y": mask}, {"y": one}, stepped)
    assert failures({"y": mask}, {"y": many}, stepped)
