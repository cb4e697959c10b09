import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from faster_coco_eval.core import mask as coco_masks

from stages.tasks.detection import average_precision as module
from stages.tasks.detection.average_precision import BOXES, BoxStore, Overlap, average_precision
from stages.tasks.detection.boxes import Detections, corner_and_size, iou, suppress
from stages.tasks.pose.scorer import as_shape


def random_boxes(random, count, classes=3):
    start = random.uniform(-20, 40, (count, 2))
    boxes = np.hstack([start, start + random.uniform(10, 40, (count, 2))]).astype("f4")
    return Detections(boxes, random.random(count, "f4"), random.integers(0, classes, count))


def shape_of(kind, box, is_visible):
    if kind == "segm":
        mask = np.zeros((110, 110), np.uint8, "F")
        left, top, right, bottom = (box + 25).astype(int).clip(0)
        mask[top:bottom, left:right] = 1
        return {"segmentation": coco_masks.encode(mask)}
    points = np.column_stack([box.reshape(2, 2), [is_visible] * 2])
    return as_shape(points, box.tolist()) if kind == "keypoints" else {}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("overlap", [BOXES, Overlap("segm"), Overlap("keypoints", sigmas=(0.1, 0.1), most=3)], ids=str)
def test_class_by_class_from_disk_equals_one_whole_coco_evaluation(monkeypatch, overlap, seed):
    """With crowds, tied scores, stray detections, images that lack a class, and a class that is never detected."""
    monkeypatch.setattr(module, "ROWS_A_READ", 64)
    monkeypatch.setattr(module, "IMAGES_AT_ONCE", 7)
    random, stores, annotations = np.random.default_rng(seed), (BoxStore(), BoxStore()), ([], [])
    for image in range(30):
        truth, stray = random_boxes(random, 5, classes=4), random_boxes(random, 6)
        near = truth[random.integers(0, 5, 12)]
        boxes = np.vstack([near.boxes + random.normal(0, 1.5, (12, 4)).astype("f4"), stray.boxes])
        found = Detections(boxes, random.random(18, "f4").round(1 + seed), np.append(near.labels, stray.labels))
        sides = truth, found[found.labels < 3]
        for store, rows, each, share in zip(stores, annotations, sides, (0.1, 0), strict=True):
            crowd = random.random(len(each)) < share
            shapes = [shape_of(overlap.kind, box, random.random() >= share) for box in each.boxes]
            store.add(image, each, crowd, shapes)
            columns = corner_and_size(each.boxes), each.scores, each.labels, crowd, shapes
            for box, score, label, flag, shape in zip(*columns, strict=True):
                row = {"id": len(rows) + 1, "image_id": image, "category_id": int(label), "bbox": box.tolist()}
                rows.append(row | {"score": float(score), "iscrowd": int(flag), "area": 1.0} | shape)
    images = [{"id": index, "height": 110, "width": 110} for index in range(30)]
    shared = {"images": images, "categories": [{"id": index} for index in range(4)]}
    datasets = (COCO(shared | {"annotations": rows}) for rows in annotations)
    whole = COCOeval_faster(*datasets, overlap.kind, kpt_oks_sigmas=overlap.sigmas)
    whole.params.maxDets = [overlap.most or 100]
    whole.evaluate()
    whole.accumulate()

    classes = [average_precision(*(store.of_class(label) for store in stores), overlap) for label in range(4)]
    ours = np.column_stack([each.by_threshold for each in classes])
    assert 5 < ours.mean() < 90
    np.testing.assert_allclose(ours, 100 * whole.eval["precision"][..., 0, 0].mean(axis=1), atol=1e-9)


def test_suppression_equals_the_plain_greedy_rule():
    found = random_boxes(np.random.default_rng(1), 300).best(300)
    overlapping = (iou(found.boxes, found.boxes) > 0.45) & (found.labels[:, None] == found.labels)
    kept = []
    for row in range(len(found)):
        if not overlapping[row, kept].any():
            kept.append(row)
    assert 20 < len(kept) < 200
    np.testing.assert_array_equal(suppress(found, 0.45).boxes, found.boxes[kept])
