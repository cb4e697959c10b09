import json
from types import SimpleNamespace

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph.session import Chain
from stages.lib.samples.samples import Samples
from stages.lib.scoring import score as scoring
from stages.lib.step.job import Job
from stages.lib.step.predictor import Decoded
from tests.support.scripted import HEIGHT, SIDE, WIDTH, details, doubts, evaluate, write

CATEGORIES = {3: "cat", 7: "dog", 90: "owl"}
LETTERBOX = {"resize": "letterbox"}
# Centre and size in the pixels of the input, then class and score. The image fills rows 16 to 48, at half scale.
SCENES = [
    [(12, 28, 16, 12, 0, 0.9), (44, 36, 20, 16, 2, 0.8)],
    [(20, 36, 24, 12, 1, 0.7)],
    [(52, 28, 12, 16, 0, 0.6)],
]
ANCHORS = [[10, 12, 20, 14], [30, 30, 40, 44]]


def logit(value):
    return np.log(value / (1 - np.asarray(value)))


def table(scenes, objectness):
    rows = np.zeros((len(scenes), 10, 7 + objectness))
    for image, scene in enumerate(scenes):
        for row, (*box, label, score) in enumerate(scene):
            rows[image, row, :4] = box
            rows[image, row, 4 + objectness + label] = score**0.5 if objectness else score
            if objectness:
                rows[image, row, 4] = score**0.5
    return rows


def yolov5(scenes):
    return {"out": table(scenes, True)}


def yolov8(scenes):
    return {"out": table(scenes, False).transpose(0, 2, 1)}


def heads(scenes, style="v5", layout="nchw"):
    maps = [np.full((len(scenes), 2, 8, side, side), -20.0) for side in (8, 4)]
    for image, scene in enumerate(scenes):
        for x, y, width, height, label, score in scene:
            level = int(label == 2)
            stride, ratio = 8 << level, np.array([width, height]) / ANCHORS[level][2:]
            inside = np.array([x, y]) / stride % 1
            cell = maps[level][image, 1, :, y // stride, x // stride]
            cell[:2] = logit((inside + 0.5) / 2 if style == "v5" else inside)
            cell[2:4] = logit(np.sqrt(ratio) / 2) if style == "v5" else np.log(ratio)
            cell[[4, 5 + label]] = logit(score**0.5)
    flat = [each.reshape(len(scenes), 16, *each.shape[3:]) for each in maps]
    laid = {
        "nchw": flat,
        "nhwc": [m.transpose(0, 2, 3, 1) for m in flat],
        "5d": [m.transpose(0, 1, 3, 4, 2) for m in maps],
    }
    return dict(zip(("fine", "coarse"), laid[layout], strict=True))


def detr(scenes):
    rows = table(scenes, False)
    return {"pred_boxes": rows[..., :4] / SIDE, "logits": logit(rows[..., 4:].clip(1e-6))}


def detr_softmax(scenes):
    rows = table(scenes, False)
    nothing = 1 - rows[..., 4:].sum(-1, keepdims=True)
    return {"logits": np.log(np.concatenate([rows[..., 4:], nothing], -1) + 1e-9), "pred_boxes": rows[..., :4] / SIDE}


def boxes(scenes, scale=1):
    rows = table(scenes, False)
    corners = np.concatenate([rows[..., :2] - rows[..., 2:4] / 2, rows[..., :2] + rows[..., 2:4] / 2], -1)
    return {"a": rows[..., 4:].max(-1), "b": corners * scale, "c": rows[..., 4:].argmax(-1)}


def six_columns(scenes):
    parts = boxes(scenes)
    return {"out": np.concatenate([parts["b"], parts["a"][..., None], parts["c"][..., None]], -1)}


def coco(project, scenes=SCENES, categories=CATEGORIES, crowd=()):
    annotations = [
        {"image_id": 100 + image, "category_id": list(categories)[label], "iscrowd": int((image, label) in crowd)}
        | {"bbox": [2 * x - width, 2 * (y - 16) - height, 2 * width, 2 * height]}
        for image, scene in enumerate(scenes)
        for x, y, width, height, label, _ in scene
    ]
    document = {
        "images": [
            {"id": 100 + i, "file_name": f"{i}.png", "width": WIDTH, "height": HEIGHT} for i in range(len(scenes))
        ],
        "annotations": annotations,
        "categories": [{"id": key, "name": name} for key, name in reversed(categories.items())],
    }
    return write(project, "data/labels.json", json.dumps(document))


def detect(project, reference, candidate=None, labels=None, **task):
    labelled = {"labels": labels} if labels else {}
    return evaluate(project, reference, candidate, preprocess=LETTERBOX, task={"type": "detection", **task}, **labelled)


FORMATS = {
    "yolov5": (yolov5, {"format": "yolov5"}),
    "yolov8": (yolov8, {"format": "yolov8"}),
    "heads v5": (heads, {"format": "heads", "anchors": ANCHORS}),
    "heads v4": (lambda s: heads(s, "v4"), {"format": "heads", "anchors": ANCHORS, "style": "v4"}),
    "heads nhwc": (lambda s: heads(s, layout="nhwc"), {"format": "heads", "anchors": ANCHORS}),
    "heads 5d": (lambda s: heads(s, layout="5d"), {"format": "heads", "anchors": ANCHORS}),
    "heads reordered": (heads, {"format": "heads", "anchors": ANCHORS[::-1], "outputs": ["coarse", "fine"]}),
    "detr": (detr, {"format": "detr"}),
    "detr softmax": (detr_softmax, {"format": "detr", "activation": "softmax", "outputs": ["logits", "pred_boxes"]}),
    "boxes": (boxes, {"format": "boxes"}),
    "boxes normalised": (lambda s: boxes(s, 1 / SIDE), {"format": "boxes", "box_frame": [1, 1]}),
    "boxes in one output": (six_columns, {"format": "boxes"}),
}


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_finds_the_labelled_boxes_through_the_letterbox(project, format):
    encode, task = FORMATS[format]
    without_the_dog = [SCENES[0], [], SCENES[2]]
    metrics = detect(project, encode(SCENES), encode(without_the_dog), coco(project), **task)
    assert (metrics["float_map"], metrics["float_map50"]) == (100, 100)
    assert (metrics["map"], metrics["map50"], metrics["agreement"]) == (66.67, 66.67, 66.67)
    assert {row["class"]: row["ap"] for row in project.read_json("plots/t/classes.json")} == {
        "cat": 100,
        "dog": 0,
        "owl": 100,
    }
    assert details(project)["worst"][0]["name"] == "data/val/1.png"
    assert doubts(project) == []


def test_raw_maps_beside_the_decoded_rows_leave_no_doubt(project):
    outputs = yolov5(SCENES) | heads(SCENES, layout="5d")
    assert detect(project, outputs, labels=coco(project), format="yolov5")["map"] == 100


def test_a_loose_box_counts_only_at_the_lower_overlaps(project):
    # 17.4 / 24 = 0.725, which passes five of the ten thresholds.
    loose = [[(20, 36, 17.4, 12, 0, 0.7)]]
    truth = [[(20, 36, 24, 12, 0, 0.7)]]
    metrics = detect(project, yolov8(truth), yolov8(loose), coco(project, truth), format="yolov8")
    assert (metrics["map"], metrics["map50"]) == (50, 100)


def test_nms_is_within_a_class_and_can_be_turned_off(project):
    truth = [[(20, 36, 24, 12, 0, 0.9), (20, 36, 24, 12, 1, 0.8), (50, 30, 8, 8, 0, 0.5)]]
    doubled = yolov8([[*truth[0], (21, 36, 24, 12, 0, 0.7)]])
    assert detect(project, doubled, labels=coco(project, truth), format="yolov8")["map"] == 100
    assert detect(project, doubled, labels=coco(project, truth), format="yolov8", nms=False)["map"] < 95


def test_threshold_and_most_detections_apply(project):
    labels = coco(project)
    assert detect(project, yolov5(SCENES), labels=labels, format="yolov5", max_detections=1)["map"] == 66.67
    # Of the two cats, one is left: precision 1 at 51 of COCO's 101 recall points.
    assert detect(project, yolov5(SCENES), labels=labels, format="yolov5", score_threshold=0.65)["map"] == 83.5


def test_a_crowd_is_neither_missed_nor_a_false_alarm(project):
    labels = coco(project, crowd={(2, 0)})
    metrics = detect(project, yolov5(SCENES), yolov5([*SCENES[:2], []]), labels, format="yolov5")
    assert (metrics["map"], metrics["float_map"]) == (100, 100)


def test_yolo_text_labels_score_as_coco_does(project):
    for image, scene in enumerate(SCENES):
        lines = [f"{label} {x / 64} {(y - 16) / 32} {w / 64} {h / 32}\n" for x, y, w, h, label, _ in scene]
        write(project, f"data/labels/{image}.txt", "".join(lines))
    metrics = detect(project, yolov5(SCENES), yolov5([SCENES[0], [], SCENES[2]]), "data/labels", format="yolov5")
    assert (metrics["float_map"], metrics["map"]) == (100, 66.67)


def test_with_no_labels_there_is_agreement_which_ignores_faint_detections(project):
    faint = [[*SCENES[0], (30, 20, 6, 6, 1, 0.1)], *SCENES[1:]]
    metrics = detect(project, yolov5(faint), yolov5(SCENES), format="yolov5")
    assert metrics["agreement"] == 100
    assert "map" not in metrics


@pytest.mark.parametrize("format", ["detr", "boxes", "boxes in one output"])
def test_rows_in_another_order_are_matched(project, format):
    encode, task = FORMATS[format]
    shuffled = {name: value[:, ::-1] for name, value in encode(SCENES).items()}
    metrics = detect(project, encode(SCENES), shuffled, **task)
    assert (metrics["max_abs_diff"], metrics["agreement"]) == (0, 100)
    moved = [[(x + 1, *rest) for x, *rest in reversed(scene)] for scene in SCENES]
    assert detect(project, encode(SCENES), encode(moved), **task)["max_abs_diff"] in (1, pytest.approx(1 / SIDE, 1e-3))


def test_a_function_decodes_what_we_do_not_know(project):
    source = "def decode(outputs):\n    rows = outputs['out'][0]\n    return rows[:, :4], rows[:, 4], rows[:, 5]\n"
    function = write(project, "data/mine.py", source) + ":decode"
    assert detect(project, six_columns(SCENES), labels=coco(project), function=function)["map"] == 100
    write(project, "data/mine.py", "def decode(outputs):\n    return outputs['out']\n")
    with pytest.raises(UserError, match=r"must return boxes \[N, 4\], scores"):
        detect(project, six_columns(SCENES), function=function)


def test_an_artifact_with_its_own_nms_is_scored_by_its_boxes(project, monkeypatch, tmp_path):
    detect(project, yolov5(SCENES), labels=coco(project), format="yolov5")
    monkeypatch.chdir(project.root)
    job = Job.load(project.root / "build/config/evaluate/t.json", tmp_path)
    found = SimpleNamespace(**boxes([SCENES[0], [], SCENES[2]]))

    def on_chip(sample):
        image = int(sample.name[-5])
        return Decoded(boxes=found.b[image], scores=found.a[image], labels=found.c[image])

    scoring.score_body(job, Samples.of(job, "holdout"), Chain.load(job.artifact_folder), on_chip, [], {})
    metrics = json.loads((tmp_path / "out/metrics/t.json").read_text())
    assert (metrics["map"], metrics["float_map"], "sqnr_db" in metrics) == (66.67, 100, False)


def test_confidences_rounded_to_one_level_are_a_collapse(project):
    varied = [[(12, 28, 16, 12, 0, 0.5 + image / 100)] for image in range(20)]
    level = [[(12, 28, 16, 12, 0, 0.75), (12, 28, image, 1, 1, 0)] for image in range(20)]
    assert detect(project, boxes(varied), boxes(level), format="boxes")["collapsed"] == "every detection scores 0.75"
    assert "collapsed" not in detect(project, boxes(level), format="boxes")


def test_zeroed_confidences_are_a_collapse(project, capsys):
    blind = [[(*rest, 0) for *rest, _ in scene] for scene in SCENES]
    metrics = detect(project, yolov5(SCENES), yolov5(blind), format="yolov5")
    assert (metrics["collapsed"], metrics["agreement"]) == ("no detections", 0)
    assert "t: collapsed: no detections" in capsys.readouterr().err


@pytest.mark.parametrize("format", ["yolov5", "heads v4", "detr", "boxes in one output"])
def test_an_artifact_full_of_nan_is_scored_and_called_out(project, format):
    encode, task = FORMATS[format]
    wrecked = {name: value * np.nan for name, value in encode(SCENES).items()}
    metrics = detect(project, encode(SCENES), wrecked, coco(project), **task)
    assert (metrics["map"], metrics["collapsed"]) == (0, "NaN or infinity on 3 of 3 images")


def test_category_ids_can_be_the_classes_themselves(project):
    sparse = {0: "cat", 2: "owl"}
    labels = coco(project, [[(*row[:4], row[4] // 2, 1) for row in SCENES[0]]], sparse)
    assert detect(project, yolov5(SCENES[:1]), labels=labels, format="yolov5")["map"] == 50
    assert "has 2 classes and the model has 3" in doubts(project)[0]
    for setting in ("direct", [0, 5, 2]):
        assert detect(project, yolov5(SCENES[:1]), labels=labels, format="yolov5", category_ids=setting)["map"] == 100


def test_a_class_that_the_model_lacks_is_named(project):
    labels = coco(project, [[(20, 36, 24, 12, 3, 1)]], CATEGORIES | {91: "yak"})
    with pytest.raises(UserError, match=r"0.png is labelled with class 3, out of range for a model with 3 classes"):
        detect(project, yolov5(SCENES[:1]), labels=labels, format="yolov5")
    assert not (project.root / "metrics/t.json").exists()


@pytest.mark.parametrize(("scale", "cause"), [(1 / SIDE, "as if they were normalised"), (20, "far outside its input")])
def test_a_models_boxes_in_other_units_are_named_not_scored_as_zero(project, scale, cause):
    with pytest.raises(UserError, match=f"{cause}. Set `task.box_frame`"):
        detect(project, boxes(SCENES, scale), labels=coco(project), format="boxes")


@pytest.mark.parametrize(
    ("outputs", "task", "message"),
    [
        ({"out": np.zeros((1, 84, 2100))}, {"format": "yolov5"}, "looks like `task.format: yolov8`"),
        ({"out": np.zeros((1, 2100, 85))}, {"format": "yolov8"}, "looks like `task.format: yolov5`"),
        (heads(SCENES), {"format": "yolov5"}, "reads one output.*`task.outputs`"),
        (heads(SCENES), {"format": "heads", "anchors": ANCHORS[:1]}, "one list for each output"),
        (heads(SCENES), {"format": "heads", "anchors": [[1, 2] * 3] * 2}, "no map of 3 anchors"),
        (yolov5(SCENES), {"format": "detr"}, "Format detr expects"),
        (yolov5(SCENES), {"format": "boxes"}, "Format boxes expects"),
        (yolov5(SCENES), {"format": "yolov5", "outputs": ["ou"]}, "Did you mean 'out'"),
        (yolov5(SCENES), {"format": "heads"}, "anchors: `heads` needs one list of anchors"),
        (yolov5(SCENES), {"format": "yolov5", "anchors": ANCHORS}, "applies only to `format: heads`"),
    ],
)
def test_a_format_that_does_not_fit_is_explained(project, outputs, task, message):
    with pytest.raises(UserError, match=message):
        detect(project, outputs, **task)
