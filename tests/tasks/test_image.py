import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from stages.lib.declare.errors import UserError
from stages.tasks.image.scorer import ssim
from tests.support.scripted import details, doubts, evaluate

PICTURES = np.random.default_rng(0).uniform(0.2, 0.8, (2, 3, 16, 20))


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 255)])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_psnr_is_relative_to_the_range(project, low, high, axes):
    errors = np.array([0.1, 0.01]).reshape(2, 1, 1, 1)
    reference, candidate = (
        {"y": (low + each * (high - low)).transpose(axes)} for each in (PICTURES, PICTURES + errors)
    )
    metrics = evaluate(project, reference, candidate, task={"type": "image", "range": [low, high]})
    assert metrics["psnr_db"] == (20 + 40) / 2
    assert 0.98 < metrics["ssim"] < 1
    assert [case["psnr_db"] for case in details(project)["worst"]] == [20, 40]


def test_identical_outputs_give_finite_figures(project):
    metrics = evaluate(project, {"y": PICTURES}, task={"type": "image"})
    assert (metrics["psnr_db"], metrics["ssim"], metrics["sqnr_db"], metrics["max_abs_diff"]) == (100, 1, 120, 0)


def test_a_wrong_range_is_pointed_out(project):
    evaluate(project, {"y": PICTURES * 255}, {"y": PICTURES * 200}, task={"type": "image"})
    assert "100% of the float model's values lie well outside `task.range` [0, 1]" in doubts(project)[0]


def test_an_output_that_is_no_picture_is_refused(project):
    with pytest.raises(UserError, match="needs a picture"):
        evaluate(project, {"y": np.ones((2, 2, 2, 4, 4))}, task={"type": "image"})


def test_ssim_equals_the_papers_formula():
    random = np.random.default_rng(1)
    x = random.random((30, 40, 2))
    y = (0.7 * x + random.normal(0.1, 0.2, x.shape)).clip(0, 1)
    bell = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    window = np.outer(bell, bell) / bell.sum() ** 2

    def mean(values):
        return (sliding_window_view(values, (11, 11), axis=(0, 1)) * window).sum((-1, -2))

    luminance = (2 * mean(x) * mean(y) + 0.01**2) / (mean(x) ** 2 + mean(y) ** 2 + 0.01**2)
    variances = mean(x * x) - mean(x) ** 2 + mean(y * y) - mean(y) ** 2
    structure = (2 * (mean(x * y) - mean(x) * mean(y)) + 0.03**2) / (variances + 0.03**2)
    assert ssim(x.astype("f4"), y.astype("f4")) == pytest.approx((luminance * structure).mean(), abs=1e-5)
