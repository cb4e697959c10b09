"""Saved files in the runtimes that applications have: TensorFlow Lite 2.14, and MediaPipe Tasks."""

import contextlib

import numpy as np
import pytest

from stages.lib.samples.decode import decode_image
from stages.lib.samples.samples import Samples
from stages.lib.scoring.comparison import Comparison
from stages.lib.step.job import Job
from stages.lib.step.predictor import Decoded
from tests.convert.test_wrapping import IMAGENET, built
from tests.litert.building import converted, in_an_app, inside
from tests.quantize.networks import Net
from tests.support.models import classifier
from tests.support.zoo import add_zoo_model

pytestmark = pytest.mark.pipeline


def litert(project, model, keys, **settings):
    built(project, model, {"a": ("litert", keys)}, **settings)
    return project.root / "artifacts/a/model.tflite"


def holdout(project):
    """Its samples, their whole photos, and a scorer."""
    with contextlib.chdir(project.root):
        job = Job.load(project.root / "build/config/evaluate-litert/a.json", project.root)
        samples = Samples.of(job, "holdout")
        photos = [decode_image((project.root / entry["path"]).read_bytes()) for entry in samples.entries]
        return list(samples), photos, Comparison(job.task, samples, labelled=True).scorer, samples


def test_the_file_says_how_to_feed_it_what_it_gives_and_which_runtime_it_needs(project):
    names = ["cat", "dog", "größere Maus", "two\nlines", "fox"]
    path = litert(project, classifier(), {}, preprocess=IMAGENET, task={"type": "classification", "classes": names})
    described, labels = in_an_app("metadata", path)
    (image,), (scores,) = described["input_tensor_metadata"], described["output_tensor_metadata"]
    assert image["content"]["content_properties"] == {"color_space": "RGB"}
    assert image["process_units"][0]["options"] == {key: pytest.approx(value) for key, value in IMAGENET.items()}
    assert scores["associated_files"][0]["type"] == "TENSOR_AXIS_LABELS" and "for each class" in scores["description"]
    assert labels == ["cat", "dog", "größere Maus", "two lines", "fox"]

    file, oldest = inside("read", path), project.read_json("artifacts/a/provenance.json")["min_runtime_version"]
    assert "FULLY_CONNECTED" not in file["operators"]
    assert ("DEQUANTIZE", 5) in file["versions"] and oldest == "2.7.0"
    assert file["records"]["min_runtime_version"] == b"2.7.0" + bytes(11)
    project.run_stages("report")
    assert "needs runtime 2.7.0 or later" in (project.root / "report/index.html").read_text()


@pytest.mark.parametrize(("preprocess", "refusal"), [({"color": "bgr"}, "ImageProperties"), (IMAGENET, "Per-channel")])
def test_mediapipe_takes_as_pixels_what_it_cannot_prepare_itself(project, preprocess, refusal):
    settings = {"preprocess": preprocess, "task": {"type": "classification"}}
    built(project, classifier(), {"tensor": ("litert", {}), "pixels": ("litert", {"input": "image"})}, **settings)
    frames = [np.zeros((20, 20, 3), "u1")]
    answers = [
        in_an_app("mediapipe", "ImageClassifier", project.root / f"artifacts/{name}/model.tflite", frames)
        for name in ("tensor", "pixels")
    ]
    assert refusal in answers[0] and len(answers[1]) == 1


@pytest.mark.parametrize(
    ("last", "precision", "expected"),
    [
        (lambda net, x: net.MatMul(x, net.normal(8, 64)), "int8", ("CONV_2D", 5)),
        (lambda net, x: net.LeakyRelu(x), "integer_only", ("LEAKY_RELU", 1)),
        (lambda net, x: net.Mul(x, net.Sigmoid(x)), "integer_only", ("MUL", 2)),
        (lambda net, x: net.conv(x, 4, 4, 3, group=2), "fp32", ("CONV_2D", 6)),
        (lambda net, x: net.Resize(x, "", np.float32([1, 1, 2, 2]), mode="linear"), "fp32", ("RESIZE_BILINEAR", 3)),
    ],
)
def test_an_operator_has_the_version_that_its_features_came_with(tmp_path, last, precision, expected):
    net = Net([1, 3, 8, 8])
    program = converted(net.model(last(net, net.conv("x", 3, 4))), precision).program
    (tmp_path / "model.tflite").write_bytes(inside("file_of", program))
    assert expected in inside("read", tmp_path / "model.tflite")["versions"]


@pytest.mark.zoo
def test_mediapipe_classifies_with_the_default_file(project):
    model = add_zoo_model(project, "mobilenetv1_025_128", samples=16, holdout_samples=100)
    path = litert(project, model, {})
    samples, *_, feeder = holdout(project)
    names, key = feeder.plan["labels"]["names"], feeder.plan["labels"]["key"]
    answers = in_an_app("mediapipe", "ImageClassifier", path, [each.pixels_by_input.popitem()[1] for each in samples])
    top1 = sum(
        answer == (each.entry[key], names[str(each.entry[key])]) for answer, each in zip(answers, samples, strict=True)
    )
    assert top1 == pytest.approx(project.metrics("a")["top1"], abs=3) and top1 > 35


@pytest.mark.zoo
def test_mediapipe_segments(project):
    path = litert(
        project, add_zoo_model(project, "deeplab_v3_257", samples=2, holdout_samples=12), {"precision": "fp16"}
    )
    samples, _, scorer, _ = holdout(project)
    answers = in_an_app(
        "mediapipe", "ImageSegmenter", path, [next(iter(each.pixels_by_input.values())) for each in samples]
    )
    with contextlib.chdir(project.root):
        for sample, (mask, _) in zip(samples, answers, strict=True):
            outputs = {"mask": np.eye(21, dtype="f4")[mask][None]}
            scorer.record(scorer.measure(sample, outputs, outputs))
    assert (
        scorer.metrics()["miou"] == pytest.approx(project.metrics("a")["miou"], abs=1) and scorer.metrics()["miou"] > 20
    )
    assert answers[0][1][15] == "person"


@pytest.mark.zoo
def test_yolov5n_with_nms_keeps_its_score_in_tflite_2_14_and_from_whole_photos_in_mediapipe(project):
    model = add_zoo_model(project, "yolov5n_320", samples=12, holdout_samples=40, preprocess={})
    path = litert(project, model, {"nms": {"score_threshold": 0.01, "iou_threshold": 0.6}})
    provenance, names = project.read_json("artifacts/a/provenance.json"), in_an_app("metadata", path)[1]
    assert (len(names), names[0]) == (80, "person")

    def score(results):
        samples, _, scorer, _ = holdout(project)
        nothing = {"output0": np.zeros((1, 1, 85), "f4")}
        for sample, found in zip(samples, results, strict=True):
            scorer.record(scorer.measure_decoded(sample, nothing, found))
        return scorer.metrics()["map"]

    def on_the_input(sample, found):
        boxes, scores, labels = map(np.array, zip(*found, strict=True))
        boxes = sample.geometry.to_input(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]))
        return Decoded(boxes=boxes, scores=scores, labels=np.array([*map(names.index, labels)]))

    samples, photos, _, feeder = holdout(project)
    in_old = in_an_app("run", path.read_bytes(), provenance, [feeder.pixels_for(each, provenance) for each in samples])
    in_mediapipe = map(on_the_input, samples, in_an_app("mediapipe", "ObjectDetector", path, photos))
    scores = project.metrics("a")["map"], score(in_old), score(in_mediapipe)
    print(scores)
    assert min(scores) > 20 and max(scores) - min(scores) < 1.5
