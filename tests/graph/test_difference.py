import numpy as np
import pytest

from stages.lib.graph.difference import MAX_DB, Difference


def test_figures_match_their_definitions_over_several_samples():
    random = np.random.default_rng(0)
    reference = random.standard_normal((3, 50)).astype("f4")
    candidate = reference + random.standard_normal((3, 50)).astype("f4") / 10
    found = Difference()
    for pair in zip(reference, candidate, strict=True):
        found.add(*pair)
    assert found.sqnr_db == pytest.approx(10 * np.log10((reference**2).sum() / ((reference - candidate) ** 2).sum()))
    assert found.cosine == pytest.approx(
        (reference * candidate).sum() / np.linalg.norm(reference) / np.linalg.norm(candidate)
    )
    assert found.max_abs_diff == pytest.approx(np.abs(reference - candidate).max())


@pytest.mark.parametrize(
    ("reference", "candidate", "sqnr_db", "cosine"),
    [
        ([1, 2], [1, 2], MAX_DB, 1),
        ([0, 0], [0, 0], MAX_DB, 1),
        ([], [], MAX_DB, 1),
        ([1, -np.inf], [1, -np.inf], MAX_DB, 1),
        ([1, 2], [1, np.nan], -MAX_DB, 0),
        ([0, 0], [0, 1], -MAX_DB, 0),
    ],
)
def test_figures_stay_finite(reference, candidate, sqnr_db, cosine):
    found = Difference().add(np.array(reference, "f4"), np.array(candidate, "f4"))
    assert (found.sqnr_db, found.cosine) == pytest.approx((sqnr_db, cosine))
    assert np.isfinite(found.max_abs_diff)
