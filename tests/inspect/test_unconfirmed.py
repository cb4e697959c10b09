"""What `init` settles, what it leaves unconfirmed, and how it finds the pixel values with no labels."""

import numpy as np
import onnx
import pytest
from PIL import Image

from benchmarks.preprocessing import guessed, is_same
from tests.sabotage import subjects
from tests.support.models import classifier, parse
from tests.support.zoo import MODELS, ZOO, model_path
from tests.tasks import outputs as scripted
from tests.tasks.outputs import COUNT


def subject(project, task, count=24):
    subjects.write_pictures(task, project.root / "data/val", range(count))
    labels = subjects.write_labels(task, project.root / "data", range(count))
    return {"images": "data/val", "labels": labels.relative_to(project.root).as_posix()}


def test_labels_the_metadata_and_the_user_settle_a_guess(project, inspect):
    model, given = subjects.model("detection"), subject(project, "detection")
    assert inspect(model, **given)["guess"]["unconfirmed"] == []
    assert inspect(model, images="data/val")["guess"]["unconfirmed"] == ["preprocess"]
    stated = {"mean": 0, "std": 255, "color": "rgb", "resize": "letterbox"}
    assert inspect(model, images="data/val", preprocess=stated)["guess"]["unconfirmed"] == []
    assert inspect(model, images="data/val", preprocess={"color": "bgr"})["guess"]["unconfirmed"] == ["preprocess"]
    onnx.helper.set_model_props(model, {"task": "detect", "stride": "8", "names": "{0: 'a', 1: 'b', 2: 'c'}"})
    assert inspect(model, images="data/val")["guess"]["unconfirmed"] == []
    onnx.helper.set_model_props(model, {})
    assert inspect(model, images="data/val")["guess"]["unconfirmed"] == ["preprocess", "task"]


@pytest.mark.parametrize(("better_by", "color", "unconfirmed"), [(2, "rgb", ["preprocess"]), (16, "bgr", [])])
def test_a_choice_must_beat_the_usual_one_by_the_margin(project, inspect, better_by, color, unconfirmed):
    """The classes are green and not green, but a few images are told right only in BGR."""
    text = """g (float[1, 3, 8, 8] x) => (float[1, 2] y) {
        a = GlobalAveragePool(x)  b = Flatten(a)  c = Gemm <transB = 1> (b, w, bias)  y = Softmax(c) }"""
    model = parse(text, w=np.array([[0, 0, 0], [9, 9, 0]], "f4"), bias=np.array([4, 0], "f4"))
    for index in range(60):
        colour = (0, 0, 200) if index < better_by else (0, 200 * (index % 2), 0)
        (folder := project.root / f"data/val/{int(any(colour))}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), colour).save(folder / f"{index}.png")
    found = inspect(model, images="data/val", labels="folders", preprocess={"mean": 0, "std": 255})["guess"]
    assert (found["preprocess"]["color"], found["unconfirmed"]) == (color, unconfirmed)


@pytest.mark.parametrize(
    ("mean", "std", "expected"), [(0.45, 0.225, 255), (0.5, 0.5, 255), (114, 58, 1), (127.5, 127.5, 1), (0, 255, 1)]
)
def test_the_constants_at_the_input_show_its_range(project, inspect, mean, std, expected):
    text = "g (float[1, 3, 8, 8] x) => (float[1, 4, 8, 8] y) { a = Sub(x, mean) b = Div(a, std) y = Conv(b, w) }"
    model = parse(text, mean=np.float32(mean), std=np.float32(std), w=(4, 3, 1, 1))
    found = inspect(model, images=project.add_images("data/val", 6))["guess"]["preprocess"]
    assert (found["mean"], found["std"]) == (0, expected)


@pytest.mark.zoo
@pytest.mark.parametrize("name", ["mobilenetv3_small_224", "reid_retail_0288", "mobilenetv1_025_128", "yolov5n_320"])
def test_the_layers_of_a_real_model_show_its_scaling(name):
    photos = sorted((ZOO / "data/coco_val/images").iterdir())[:24]
    assert is_same(guessed(model_path(name), photos), MODELS[name]["preprocess"])


def test_maps_of_features_are_no_detector(guess):
    """As a feature matcher gives them: descriptors, a keypoint's place in its cell, and a reliability."""
    random = np.random.default_rng(0)
    outputs = {name: random.normal(0, 2, (COUNT, size, 8, 8)) for name, size in (("feats", 64), ("places", 65))}
    assert guess(outputs | {"heat": random.random((COUNT, 1, 8, 8)) / 10})["guess"]["task"] == {"type": "tensors"}


def test_the_new_kinds_of_output_are_recognised(guess):
    assert guess(scripted.priors())["guess"]["task"] == {"type": "detection", "format": "ssd", "background": "first"}
    assert guess({"y": 0.02 + 0.96 * scripted.TAGS})["guess"]["task"] == {"type": "multilabel", "activation": "none"}
    assert guess(scripted.distances())["guess"]["task"] == {"type": "depth"}


def test_labels_that_ignore_exif_are_noticed(project, inspect):
    given, exif = subject(project, "detection"), Image.Exif()
    exif[274] = 6
    for file in sorted((project.root / "data/val").iterdir())[::3]:
        Image.open(file).copy().save(file, exif=exif)
    found = inspect(subjects.model("detection"), **given)
    assert found["guess"]["preprocess"]["exif"] is False and found["trials"][0]["score"] > 99

    model = {"onnx": "data/net.onnx", "holdout": "data/val", "labels": given["labels"], "task": found["guess"]["task"]}
    project.write_params({"models": {"m": model}, "quantize": {"t": {"model": "m", "mode": "fp16"}}})
    project.build()
    assert any("`preprocess.exif: false`" in each.message for each in project.verdict("t").notices if each.fails)


def test_a_state_is_recognised(inspect):
    text = """g (float[1, 3, 8, 8] x, float[1, 5, 8, 8] r1i) => (float[1, 5, 8, 8] y, float[1, 5, 8, 8] r1o) {
        a = Conv(x, w)  r1o = Add(a, r1i)  y = Relu(r1o) }"""
    found = inspect(parse(text, w=(5, 3, 1, 1)))["guess"]
    assert found["inputs"] == {"r1i": {"from": "r1o"}} and "inputs" in found["unconfirmed"]


def test_advice_on_a_loss_names_an_open_guess_first(project):
    model = {"onnx": project.add_model("data/m.onnx", classifier()), "images": project.add_images("data/images", 20)}
    target = {"model": "m", "from": project.add_model("data/other.onnx", classifier(seed=1))}
    project.write_params({"models": {"m": model | {"unconfirmed": ["preprocess"]}}, "quantize": {"t": target}})
    project.build()
    first, loss = (each for each in project.verdict("t").notices if each.fails)
    assert first.kind == "unconfirmed" and "`preprocess`" in loss.message
