"""What `edgekiln inspect` and `init` read off a graph."""

import numpy as np
import pytest
from PIL import Image

from stages.tools.inspect.trials import ROUNDS
from tests.support.models import classifier, parse
from tests.support.zoo import MODELS, ZOO, model_path

FIRST_ROUND = ROUNDS[0][0]
# The demo's model is not in the zoo.
NOT_GUESSED = {"resnet18"}


def test_the_facts_are_the_files_own(inspect):
    found = inspect(classifier(batch="N", opset=11))
    assert found["inputs"] == [{"name": "image", "dtype": "float32", "shape": ["N", 3, 16, 16]}]
    assert (found["opset"], found["nodes"], found["ops"]["Conv"], found["cut"]) == (11, 7, 2, None)
    assert found["guess"]["task"] == {"type": "classification"}


def test_every_guess_is_marked_and_what_the_graph_settles_is_not(inspect):
    text = "g (float[1, 1, H, W] x, float[1] strength) => (float[1, 1, H, W] y) { a = Conv(x, w) y = Mul(a, strength) }"
    guess = inspect(parse(text, w=(1, 1, 1, 1)))["guess"]
    assert (guess["preprocess"]["color"], guess["inputs"], guess["task"]) == (
        "gray",
        {"strength": 1},
        {"type": "image"},
    )
    assert {"preprocess.size", "preprocess.std", "inputs.strength"} <= set(guess["notes"])
    assert "preprocess.color" not in guess["notes"]
    assert "preprocess.size" not in inspect(parse(text, w=(1, 1, 1, 1)), size=[8, 8])["guess"]["notes"]


def test_a_graph_that_normalises_is_given_raw_pixels(inspect):
    text = "g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { a = Div(x, k) y = Conv(a, w) }"
    found = inspect(parse(text, k=np.float32(255), w=(3, 3, 1, 1)))
    assert (found["guess"]["preprocess"]["std"], found["cut"]["inputs"]) == (1, ["a"])


def test_a_model_that_cannot_be_built_still_gets_its_facts(inspect):
    found = inspect(parse("g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = custom.Magic(x) }"))
    assert found["ops"] == {"Magic": 1}
    assert "custom::Magic" in found["problem"]


def test_a_size_that_was_guessed_and_does_not_run_is_blamed(inspect):
    text = "g (float[1, 3, H, W] x) => (float[1, 5] y) { a = Flatten(x) y = MatMul(a, w) }"
    assert "--size" in inspect(parse(text, w=(48, 5)))["problem"]
    assert inspect(parse(text, w=(48, 5)), size=[4, 4])["problem"] is None


@pytest.mark.zoo
@pytest.mark.parametrize("name", sorted(set(MODELS) - NOT_GUESSED))
def test_the_task_of_a_real_model_is_guessed(project, inspect, name):
    photos = sorted((ZOO / "data/coco_people/images").iterdir())
    for photo in photos[:6]:
        project.link(f"data/photos/{photo.name}", photo)
    guess = inspect(project.link("data/anonymous.onnx", model_path(name)), images="data/photos")["guess"]
    expected = {key: value for key, value in MODELS[name]["task"].items() if key != "category_ids"}
    assert (guess["task"], guess["inputs"], guess["warnings"]) == (expected, MODELS[name].get("inputs", {}), [])


def test_labels_find_the_preprocessing_that_a_model_was_trained_with(project, inspect, monkeypatch):
    """Its class is the brightest channel in BGR order, or a fourth class when the input is too faint."""
    weights = np.vstack([np.eye(3), [[0.3] * 3]]).astype("f4")
    text = """g (float[1, 3, 8, 8] x) => (float[1, 4] y) {
        a = GlobalAveragePool(x)  b = Flatten(a)  y = Gemm <transB = 1> (b, w, bias) }"""
    model = parse(text, w=weights, bias=np.array([0, 0, 0, 0.6], "f4"))
    for index in range(FIRST_ROUND + 8):
        colour = [0, 0, 0]
        colour[2 - index % 3] = 160
        (folder := project.root / f"data/images/{index % 3}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 12 + index), tuple(colour)).save(folder / f"{index}.png")

    trials = inspect(model, images="data/images", labels="folders")["trials"]
    assert (trials[0]["score"], trials[0]["preprocess"]["color"], trials[0]["samples"]) == (100, "bgr", FIRST_ROUND + 8)
    assert (trials[-1]["score"], trials[-1]["samples"]) == (0, FIRST_ROUND)
    assert all(trial["score"] < 50 for trial in trials if trial["name"].startswith("RGB"))

    monkeypatch.setattr("stages.tools.inspect.guessing.LIGHT_MODEL", weights.size / 2)
    heavy = inspect(model, images="data/images", labels="folders")["trials"]
    assert (heavy[0]["preprocess"], heavy[-1]["samples"]) == (trials[0]["preprocess"], 8)
