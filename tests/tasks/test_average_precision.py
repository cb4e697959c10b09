import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from stages.tasks.detection import average_precision as module
from stages.tasks.detection.average_precision import BoxStore, average_precision
from stages.tasks.detection.boxes import Detections, corner_and_size, iou, suppress


def random_boxes(random, count, classes=3):
    start = random.uniform(-20, 40, (count, 2))
    boxes = np.hstack([start, start + random.uniform(10, 40, (count, 2))]).astype("f4")
    return Detections(boxes, random.random(count, "f4"), random.integers(0, classes, count))


def test_class_by_class_from_disk_equals_one_whole_coco_evaluation(monkeypatch):
    monkeypatch.setattr("stages.tasks.detection.average_precision.ROWS_A_READ", 64)
    monkeypatch.setattr(module, "IMAGES_AT_ONCE", 7)
    random, stores, annotations = np.random.default_rng(0), (BoxStore(), BoxStore()), ([], [])
    for image in range(30):
        truth = random_boxes(random, 6)
        near = truth[random.integers(0, 6, 15)]
        found = Detections(near.boxes + random.normal(0, 2, (15, 4)).astype("f4"), random.random(15, "f4"), near.labels)
        crowds = random.random(6) < 0.1, np.zeros(15, bool)
        for store, rows, each, crowd in zip(stores, annotations, (truth, found), crowds, strict=True):
            store.add(image, each, crowd)
            for box, score, label, flag in zip(
                corner_and_size(each.boxes), each.scores, each.labels, crowd, strict=True
            ):
                row = {"id": len(rows) + 1, "image_id": image, "category_id": int(label), "bbox": box.tolist()}
                rows.append(row | {"score": float(score), "iscrowd": int(flag), "area": float(box[2] * box[3])})
    shared = {"images": [{"id": i} for i in range(30)], "categories": [{"id": i} for i in range(3)]}
    whole = COCOeval_faster(*(COCO(shared | {"annotations": rows}) for rows in annotations), "bbox")
    whole.run()

    classes = [average_precision(*(store.of_class(label) for store in stores)) for label in range(3)]
    ours = np.mean([each.by_threshold for each in classes], axis=0)
    assert 10 < ours.mean() < 90
    assert (ours.mean(), ours[0]) == pytest.approx((100 * whole.stats[0], 100 * whole.stats[1]))


def test_suppression_equals_the_plain_greedy_rule():
    found = random_boxes(np.random.default_rng(1), 300).best(300)
    overlapping = (iou(found.boxes, found.boxes) > 0.45) & (found.labels[:, None] == found.labels)
    kept = []
    for row in range(len(found)):
        if not overlapping[row, kept].any():
            kept.append(row)
    assert 20 < len(kept) < 200
    np.testing.assert_array_equal(suppress(found, 0.45).boxes, found.boxes[kept])
