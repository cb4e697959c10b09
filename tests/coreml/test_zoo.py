"""Real models, and the example."""

import json
import shutil

import pytest

from tests.coreml.building import build, checks_of, package_of
from tests.coreml.toolchains import TOOLCHAINS, call
from tests.support.project import REPOSITORY
from tests.support.zoo import MODELS, add_zoo_model

pytestmark = pytest.mark.pipeline

EXAMPLE = REPOSITORY / "examples/coreml-dfine"
DFINE = "deimv2_atto_opset18"
# With the example, these cover both routes and both precisions.
USUAL = {(DFINE, "coreml-torch", "fp32"), ("espcn_x3_224", "coreml-torch", "fp16")}


def cases():
    for case in ((name, each, precision) for name in MODELS for each in TOOLCHAINS for precision in ("fp32", "fp16")):
        yield pytest.param(*case, marks=() if case in USUAL else pytest.mark.slow)


@pytest.mark.parametrize(("name", "toolchain", "precision"), list(cases()))
def test_every_model_converts(project, zoo, name, toolchain, precision):
    scored = (name, precision) == (DFINE, "fp16")
    target = {"model": "m", "toolchain": toolchain, "precision": precision, "holdout_samples": 100 if scored else 6}
    target |= {"cut": {"outputs": "auto"}} if name == DFINE else {}
    model = add_zoo_model(project, name, samples=8, holdout_samples=100, **({} if scored else {"labels": None}))
    project.write_params({"models": {"m": model}, "coreml": {"a": target}})
    build(project)

    metrics, outputs = project.metrics("a"), checks_of(project, "a")["the saved package"].values()
    worst = max(row["max_abs_diff"] / row["range"] for row in outputs)
    print(f"{name} {toolchain} {precision}: {worst:.1e} of the range; {metrics}")
    if precision == "fp32":
        assert worst < 1e-3
        assert metrics.get("agreement", 100) >= 99
    else:
        assert min(row["sqnr_db"] for row in outputs) > 30
    if scored:
        assert abs(metrics["map"] - metrics["float_map"]) <= 0.5


@pytest.mark.slow
@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_dfine_converts_with_its_post_processor_too(project, zoo, toolchain):
    target = {"model": "m", "toolchain": toolchain, "holdout_samples": 8}
    project.write_params({"models": {"m": add_zoo_model(project, DFINE, labels=None)}, "coreml": {"a": target}})
    build(project)
    assert list(checks_of(project, "a")["the saved package"]) == ["labels", "boxes", "scores"]
    assert project.metrics("a")["agreement"] >= 99


def test_the_dfine_example(project, zoo):
    shutil.copy(EXAMPLE / "params.yaml", project.root)
    project.link("data/classes.txt", EXAMPLE / "classes.txt")
    project.link("data/dfine.onnx", zoo / f"models/{DFINE}.onnx")
    project.link("data/instances.json", zoo / "data/coco_val/instances.json")
    for folder in ("train", "val"):
        project.link(f"data/{folder}", zoo / f"data/coco_{folder}/images")
    build(project)

    names = ("dfine-fp32", "dfine-fp16", "dfine-int8")
    for name in names:
        found = call("describe", package_of(project, name))
        assert found["version"] == 8
        assert [each["name"] for each in found["input"] + found["output"]] == ["image", "logits", "boxes"]
        assert all(each["shortDescription"].startswith("For each query") for each in found["output"])
        assert json.loads(found["metadata"]["userDefined"]["classes"])[::79] == ["person", "toothbrush"]
    full, half, small = (project.metrics(name) for name in names)
    print(full, half, small, sep="\n")
    assert full["size_bytes"] > half["size_bytes"] > small["size_bytes"]
    assert full["agreement"] >= 99
    assert project.read_json("build/results/dfine-fp16/details.json")["samples"] == 100
    assert abs(half["map"] - half["float_map"]) <= 0.5
    assert small["agreement"] >= 90
    assert "overflows fp16" in str(project.read_json("artifacts/dfine-fp16/provenance.json")["kept_fp32"])
