"""What DVC reruns after each kind of edit. One project takes them in turn, since the first build costs most."""

import json

import pytest

from tests.host.in_process import run_in_process
from tests.host.team import command
from tests.host.test_build import ran
from tests.support.models import classifier

pytestmark = pytest.mark.pipeline


def test_each_edit_reruns_only_what_it_touches(project, monkeypatch):
    monkeypatch.setenv("EDGEKILN_RUNTIME", "local")
    run_in_process(monkeypatch)
    model = {
        "onnx": project.add_model("data/net.onnx", classifier()),
        "images": project.add_images("data/train", 8),
        "holdout": project.add_images("data/val", 4, seed=1),
        "task": {"type": "classification"},
    }
    small = {"model": "net", "method": "minmax", "keep_float": []}
    params = {"models": {"net": model}, "quantize": {"small": small, "half": {"model": "net", "mode": "fp16"}}}
    params["gates"] = {"small": {"size_bytes": {"max": 10**6}}}

    def rerun():
        project.write_params(params)
        return ran(command(project.root, "build")) - {"data.dvc"}

    def of_target(name):
        return {f"quantize@{name}", f"evaluate@{name}", f"benchmark@{name}"}

    project.init_dvc()
    of_model = {"plan@net", "prepare@net", "check-float@net", "calibrate@net"}
    assert rerun() == {"folders", "guard", "configure", *of_model, *of_target("small"), *of_target("half"), "report"}
    project.commit()

    # A gate, which here also fails, and fails no stage.
    params["gates"]["small"]["size_bytes"]["max"] = 1
    assert rerun() == {"configure", "report"}

    # Defaults spelt out, and Finder's litter.
    small["format"], model["samples"], model["preprocess"] = "qdq", 256, {"mean": 0, "std": 255.0}
    (project.root / "data/train/.DS_Store").write_text("litter")
    project.add_images("data/val/drafts", 2, seed=3)
    with (project.root / ".dvcignore").open("a") as rules:
        rules.write("drafts/\n")
    assert rerun() == {"configure"}

    # A method, and the same setting changed back.
    before = (project.root / "artifacts/small/model.onnx").read_bytes()
    small["method"] = "entropy"
    assert rerun() == {"configure", *of_target("small"), "report"}
    changed = json.loads(project.dvc("metrics", "diff", "--json").stdout)
    assert changed["metrics/small.json"]["sqnr_db"]["diff"] != 0
    assert "metrics/half.json" not in changed
    small["method"] = "minmax"
    assert rerun() == set()
    assert (project.root / "artifacts/small/model.onnx").read_bytes() == before

    # A holdout image.
    project.add_images("data/val", 1, seed=2)
    assert rerun() == {"plan@net", "check-float@net", "evaluate@small", "evaluate@half", "report"}
    assert len(project.read_json("build/models/net/plan/holdout.json")["samples"]) == 4

    # Another toolchain's lock.
    with (project.root / "docker/coreml/requirements.txt").open("a") as lock:
        lock.write("# edited\n")
    assert rerun() == {"configure"}
