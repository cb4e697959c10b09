"""What an app developer sees of a package: its features, descriptions and weights."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.graph.runtime import Session
from tests.coreml.building import CLASSES, build, checks_of, package_of, tiny_project
from tests.coreml.toolchains import TOOLCHAINS, call
from tests.support.inputs import add_pairs, four_channels, stereo
from tests.support.models import classifier, parse

pytestmark = pytest.mark.pipeline

NAMES = [f"class {index}" for index in range(CLASSES)]
MEAN, STD = [120, 110, 100], [60, 50, 40]


def described(project, name):
    found = call("describe", package_of(project, name))
    return found, {feature["name"]: feature for feature in found["input"] + found["output"]}


def test_by_default_it_describes_its_source_and_preprocessing_and_credits_no_converter(project):
    build(tiny_project(project, {"a": {}}, preprocess={"resize": "letterbox", "mean": MEAN, "std": STD}))
    found, features = described(project, "a")
    metadata = found["metadata"]
    assert not {"author", "license"} & set(metadata)
    assert "m.onnx" in metadata["shortDescription"]
    assert "(pixel - [120, 110, 100]) / [60, 50, 40]" in features["image"]["shortDescription"]
    assert json.loads(metadata["userDefined"]["edgekiln.preprocess"])["resize"] == "letterbox"
    source = project.read_json("artifacts/a/provenance.json")["source"]
    assert metadata["userDefined"]["edgekiln.source_sha256"] == source["sha256"]
    assert features["logits"]["type"]["multiArrayType"] == {"shape": ["1", str(CLASSES)], "dataType": "FLOAT32"}


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_names_classes_and_metadata_reach_the_package(project, toolchain):
    metadata = {"author": "Zoë", "license": "MIT", "version": "1.10", "description": "Sorts.", "user": {"k": "v"}}
    target = {"toolchain": toolchain, "rename": {"image": "photo", "logits": "scores"}, "classes": "data/names.txt"}
    target |= {"input": "image", "metadata": metadata | {"descriptions": {"photo": "In.", "scores": "Out."}}}
    (project.root / "data/names.txt").write_text("\r\n".join(NAMES), encoding="utf-8-sig")
    build(tiny_project(project, {"a": target}, task={"type": "classification"}))

    found, features = described(project, "a")
    shown = [found["metadata"][key] for key in ("author", "license", "versionString", "shortDescription")]
    assert shown == ["Zoë", "MIT", "1.10", "Sorts."]
    assert found["metadata"]["userDefined"]["k"] == "v"
    assert json.loads(found["metadata"]["userDefined"]["classes"]) == NAMES
    assert set(features) == {"photo", "scores", "classLabel", "classLabel_probs"}
    assert [features[name]["shortDescription"] for name in ("photo", "scores")] == ["In.", "Out."]
    assert (found["predictedFeatureName"], found["predictedProbabilitiesName"]) == ("classLabel", "classLabel_probs")

    results = call("run", package_of(project, "a"), {"photo": np.full((1, 3, 16, 16), 200, "f4")})
    assert results["classLabel"] == NAMES[results["scores"].argmax()]
    assert sum(results["classLabel_probs"].values()) == pytest.approx(1, abs=0.01)
    assert project.metrics("a")["agreement"] == 100
    pins = project.read_json("artifacts/a/provenance.json")["toolchains"][toolchain]["packages"]
    assert ("pytorch" in pins) == (toolchain == "coreml-torch")


def channels_last(kind):
    return parse(
        f"""g ({kind}[1, 16, 12, 3] image) => (float[1, 4, 14, 10] y) {{
            a = Cast <to = 1> (image)
            b = Transpose <perm = [0, 3, 1, 2]> (a)
            y = Conv(b, w)
        }}""",
        w=(4, 3, 3, 3),
    )


def gray():
    return parse("g (float[1, 1, 16, 12] image) => (float[1, 4, 14, 10] y) { y = Conv(image, w) }", w=(4, 1, 3, 3))


@pytest.mark.parametrize(
    ("model", "preprocess", "space", "to_tensor"),
    [
        (classifier(), {"mean": MEAN, "std": STD}, "RGB", lambda x: ((x - MEAN) / STD).transpose(2, 0, 1).astype("f4")),
        (channels_last("float"), {"color": "bgr", "mean": MEAN}, "BGR", lambda x: ((x - MEAN) / 255).astype("f4")),
        (channels_last("uint8"), {}, "RGB", lambda x: x),
        (gray(), {"color": "gray"}, "GRAYSCALE", lambda x: (x / 255).transpose(2, 0, 1).astype("f4")),
    ],
    ids=["nchw", "nhwc-bgr", "uint8", "gray"],
)
def test_an_image_input_is_normalised_inside(project, model, preprocess, space, to_tensor):
    build(tiny_project(project, {"a": {"input": "image", "precision": "fp32"}}, model, preprocess=preprocess))
    kind = described(project, "a")[1]["image"]["type"]["imageType"]
    assert kind["colorSpace"] == space
    picture = Image.open(project.root / "data/images/0000.png").resize((int(kind["width"]), int(kind["height"])))
    pixels = np.atleast_3d(picture.convert("L" if space == "GRAYSCALE" else "RGB"))
    ((name, expected),) = Session(project.root / "data/m.onnx").run({"image": to_tensor(pixels)[None]}).items()
    actual = call("run", package_of(project, "a"), {"image": pixels.transpose(2, 0, 1)[None]})[name]
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.ptp(expected))
    assert project.metrics("a")["sqnr_db"] > 40


def test_each_image_input_becomes_an_image_feature(project):
    build(tiny_project(project, {"a": {"input": "image"}}, stereo(), images=add_pairs(project)))
    found = described(project, "a")[0]["input"]
    assert [(each["name"], *each["type"]) for each in found] == [("left", "imageType"), ("right", "imageType")]
    assert project.metrics("a")["sqnr_db"] > 40


def test_a_fourth_channel_needs_a_tensor_input(project):
    tiny_project(project, {"a": {}}, four_channels(), preprocess={"color": "rgba"})
    build(project, "a")
    assert "as RGBA in NHWC order" in described(project, "a")[1]["image"]["shortDescription"]
    with pytest.raises(UserError, match="An image has one or three channels"):
        build(tiny_project(project, {"b": {"input": "image"}}, four_channels(), preprocess={"color": "rgba"}))


def test_the_sources_metadata_and_the_cut_are_recorded(project):
    model = classifier()
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}", "stride": "32"})
    target = {"cut": {"outputs": ["relu2"]}, "metadata": {"user": {"stride": "8"}}}
    build(tiny_project(project, {"a": target}, model), evaluate=False)

    assert (
        described(project, "a")[0]["metadata"]["userDefined"].items() >= {"names": "{0: 'cat'}", "stride": "8"}.items()
    )
    cut = project.read_json("artifacts/a/provenance.json")["cut"]
    assert cut == {"inputs": ["image"], "outputs": ["d"], "head_nodes": 0, "tail_nodes": 3}


def test_a_convolution_with_computed_weights_is_warned_of(project, capsys):
    text = "g (float[1, 3, 8, 8] image) => (float[1, 1, 1, 1] y) { w = Relu(image)  [matching] y = Conv(image, w) }"
    build(tiny_project(project, {"a": {}}, parse(text)), evaluate=False)
    assert "convolution(s) matching are computed at run time" in capsys.readouterr().err


def test_a_transformer_from_the_dynamo_exporter_converts(project):
    text = """g (float[1, 3, 4, 8] image) => (float[1, 3, 4, 8] y) {
        normed = RMSNormalization(image, scale)
        turned = RotaryEmbedding(normed, cos, sin)
        mixed = Attention(turned, turned, normed)
        y = Gelu <approximate = "tanh"> (mixed)
    }"""
    build(tiny_project(project, {"a": {}}, parse(text, opset=23, scale=(8,), cos=(1, 4, 4), sin=(1, 4, 4))))
    assert project.metrics("a")["cosine"] > 0.999


def test_names_that_core_ml_refuses_are_changed_and_recorded(project):
    model = parse('g (float[1, 3, 8, 8] "input.1") => (float[1, 3, 8, 8] "758") { "758" = Relu("input.1") }')
    build(tiny_project(project, {"a": {}}, model))
    assert list(described(project, "a")[1]) == ["input_1", "var_758"]
    assert project.read_json("artifacts/a/provenance.json")["features"]["outputs"][0]["tensor"] == "758"


@pytest.mark.parametrize(("target", "version"), [("iOS15", 6), ("iOS16", 7), ("iOS17", 8), ("iOS18", 9), ("iOS26", 10)])
def test_deployment_targets(project, target, version):
    methods = ["none"] if target == "iOS15" else ["int8", "palette6"]
    build(tiny_project(project, {each: {"deployment_target": target, "compress": each} for each in methods}))
    for name in methods:
        assert described(project, name)[0]["version"] == version
        assert project.metrics(name)["sqnr_db"] > 25


def test_compression_shrinks_the_weights_and_is_scored(project):
    methods = ("none", "int8", "palette8", "palette6", "palette4")
    build(tiny_project(project, {each: {"compress": each} for each in methods}, classifier(classes=1000)))
    sizes, scores = ([project.metrics(each)[key] for each in methods] for key in ("size_bytes", "sqnr_db"))
    assert sizes[0] > sizes[1] > sizes[2] > sizes[3] > sizes[4]
    assert scores[0] > scores[2] > scores[3] > scores[4] > 15
    assert call("weight_ops", package_of(project, "int8")) == ["constexpr_affine_dequantize"]
    assert call("weight_ops", package_of(project, "palette4")) == ["constexpr_lut_to_dense"]
    assert list(checks_of(project, "int8")) == [
        "the rewritten ONNX graph",
        "the MIL program in fp32",
        "the package before compression",
        "the saved package",
    ]


def test_a_palette_comes_near_the_best_possible():
    # Lloyd and Max: 16 levels leave 0.0095 of a normal distribution's variance.
    count, error = call("palette_error", np.random.default_rng(0).standard_normal(50_000).astype("f4"), 4)
    assert (count, error) == (16, pytest.approx(0.0095, rel=0.05))
    assert call("palette_error", np.float32([1, 2, 2, 5]), 6) == (64, 0)


def test_opening_it_with_coremltools_changes_no_byte(project):
    build(tiny_project(project, {"a": {}}), evaluate=False)
    files = [path for path in package_of(project, "a").rglob("*") if path.is_file()]
    before = [path.read_bytes() for path in files]
    call("reload", package_of(project, "a"))
    assert [path.read_bytes() for path in files] == before
    assert all(path.stat().st_mode & 0o004 for path in files)


@pytest.mark.parametrize(
    ("target", "model", "message"),
    [
        ({"rename": {"logit": "x"}}, None, "not an input or output. Did you mean 'logits'"),
        ({"rename": {"logits": "image"}}, None, "two tensors would be named 'image'"),
        ({"rename": {"logits": "tensor"}}, None, "keeps the name 'tensor' for itself"),
        ({"rename": {"logits": "my scores"}}, None, "Swift name"),
        ({"rename": {"logits": "x"}, "metadata": {"descriptions": {"logits": "L"}}}, None, "After `rename`.* image, x"),
        ({"classes": ["a", "b"]}, None, "has 2 names, and the output 'logits' has 200"),
        ({"classes": "data/absent.txt"}, None, "data/absent.txt"),
        ({"input": "image"}, classifier(batch=2), "one image at a time"),
        ({"input": "image", "cut": {"inputs": "auto"}}, None, "does not start at the image"),
        ({"compress": "int8"}, classifier(), "nothing would shrink"),
        ({"compress": "int8", "deployment_target": "iOS15"}, None, "iOS16"),
        ({"keep_fp32": ["Conv"]}, None, "Did you mean 'conv'"),
        ({"keep_fp32": [], "precision": "fp32"}, None, "Remove one"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_no_package(project, target, model, message):
    with pytest.raises(UserError, match=message):
        build(tiny_project(project, {"a": target}, model, task={"type": "classification"}))
    assert not (project.root / "artifacts").exists()
