"""A margin is right if, over many holdouts drawn alike, 95% of the intervals hold the true drop."""

import numpy as np
import pytest

from stages.lib.scoring.margins import Bootstrap, Mean, resampled_margin, share_margin
from stages.tasks.detection.average_precision import BOXES, Objects, Tally, resampled_means
from stages.tasks.detection.boxes import Detections
from stages.tasks.segmentation.scorer import IouSums


def shares(random, count):
    lost, gained, _ = random.multinomial(count, [0.05, 0.02, 0.93])
    return 100 * (lost - gained) / count, share_margin(lost, gained, count)


def means(random, count):
    mean = Mean()
    for figure in random.gamma(9, 4, count):
        mean.add(figure)
    return mean.value, mean.margin()


def overlaps(random, count):
    sides, bootstrap = (IouSums(), IouSums()), Bootstrap()
    for _ in range(count):
        truth, weights = random.uniform(50, 1000, 4) * (random.random(4) < 0.6), bootstrap.weights(1)
        right = random.uniform(0.6, 0.9, 4)
        for sums, share in zip(sides, (right, right + random.normal(-0.02, 0.04, 4)), strict=True):
            sums.add(np.column_stack([truth, truth, truth * share]), weights)
    drops = sides[0].means(0) - sides[1].means(0)
    return drops[0], resampled_margin(drops[1:], count)


def tally_of(random, count):
    tally = Tally(BOXES, BOXES, 0.25)
    for _ in range(count):
        start, labels = random.uniform(0, 200, (3, 2)), random.integers(0, 2, 3)
        boxes, error, scores = np.hstack([start, start + 40]), random.normal(0, 3, (3, 4)), random.random(3)
        reference = Detections(boxes + error, scores, labels)
        candidate = Detections(boxes + error + random.normal(0, 1.5, (3, 4)), scores + random.normal(0, 0.1, 3), labels)
        tally.add(Objects(Detections(boxes, np.ones(3), labels)), Objects(reference), Objects(candidate))
    return tally


def precisions(random, count):
    tally = tally_of(random, count)
    return tally.mean("float") - tally.mean("artifact"), tally.margin()


@pytest.mark.parametrize(
    ("draw", "count", "draws"),
    [(shares, 200, 2000), (means, 10, 2000), (overlaps, 40, 1000), (precisions, 40, 150)],
)
def test_the_interval_covers_about_95_percent(draw, count, draws):
    random = np.random.default_rng(0)
    drops, margins = np.array([draw(random, count) for _ in range(draws)]).T
    covered = (np.abs(drops - drops.mean()) <= margins).mean()
    print(f"{draw.__name__}: {covered:.1%}")
    assert 0.92 <= covered <= 0.985


def test_resampling_each_image_once_gives_the_librarys_precision():
    tally = tally_of(np.random.default_rng(1), 60)
    matches = [each.matches for each in tally.by_class("float").values()]
    # The library samples the curve at 101 recalls, and resampling takes its whole area.
    assert resampled_means(matches, np.ones((60, 1), "f4"))[0] == pytest.approx(tally.mean("float"), abs=0.4)
