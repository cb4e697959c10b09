import json
import shutil

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from edgekiln.project.new_model import flow
from edgekiln.project.sources import Sources, separate_holdout
from stages.lib.declare.plugins import target_names
from tests.host.team import at, command, hashes
from tests.support.models import classifier, parse

pytestmark = [pytest.mark.pipeline, pytest.mark.usefixtures("in_process")]

FROM_SOURCES = ("--model", "model.onnx", "--images", "photos")


def read_yaml(path):
    return YAML(typ="safe", pure=True).load(path)


def test_a_new_project_is_committed_and_marks_its_guesses(sources):
    sources.add_model("Mödel v1.2.onnx", classifier(), save_as_external_data=True, location="w.bin", size_threshold=0)
    said = command(sources.root, "init", "new one", "--model", "Mödel v1.2.onnx", "--images", "photos")
    assert "cd 'new one'" in said

    project = at(sources.root / "new one")
    params = read_yaml(project.root / "params.yaml")
    assert params["models"]["Model-v1-2"]["task"] == {"type": "classification"}
    assert params["quantize"] == {"Model-v1-2-int8": {"model": "Model-v1-2"}}
    assert "resize: crop  # GUESS" in (project.root / "params.yaml").read_text()
    assert (project.root / "data/models/w.bin").read_bytes() == (sources.root / "w.bin").read_bytes()
    assert project.run("git", "status", "--porcelain").stdout == ""
    assert len(project.run("git", "ls-files").stdout.splitlines()) < 60
    assert not (project.root / "stages").exists()
    assert set(params) == {"models", "quantize"}
    assert "# gates:\n#   Model-v1-2-int8: {agreement:" in (project.root / "params.yaml").read_text()

    schema = project.read_json(".edgekiln/params.schema.json")
    jsonschema.validate(params, schema)
    params["quantize"]["Model-v1-2-int8"]["methd"] = "mse"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(params, schema)
    assert "is a project already" in command(sources.root, "init", "new one", *FROM_SOURCES, status=1)


def test_stated_preprocessing_is_no_guess(sources):
    stated = "--mean", "124,116,104", "--std", "58", "--color", "bgr", "--resize", "letterbox"
    command(sources.root, "init", "new", *FROM_SOURCES, *stated)
    model = read_yaml(sources.root / "new/params.yaml")["models"]["model"]
    assert model["preprocess"] == {"mean": [124, 116, 104], "std": 58, "color": "bgr", "resize": "letterbox"}
    assert model["unconfirmed"] == ["task"]


def test_a_source_that_would_not_build_starts_no_project(sources):
    sources.add_model("odd.onnx", parse("g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = custom.Magic(x) }"))
    said = command(sources.root, "init", "new", "--model", "odd.onnx", "--images", "photos", status=1)
    assert "custom::Magic" in said and "dvc repro" not in said and not (sources.root / "new").exists()


def test_a_data_set_may_list_its_images_and_only_count_its_classes(sources):
    sources.add_images("set/images", 6)
    for name, some in (("train", (0, 1, 2)), ("val", (4, 5))):
        (sources.root / f"set/{name}2017.txt").write_text("".join(f"./images/{index:04}.png\n" for index in some))
    (sources.root / "set/labels").mkdir()
    (sources.root / "set/labels/0004.txt").write_text("0 .5 .5 .5 .5")
    (sources.root / "set/data.yaml").write_text("path: ../datasets/x\ntrain: train2017.txt\nval: val2017.txt\nnc: 5\n")
    command(sources.root, "init", "new", "--model", "model.onnx", "--labels", "set/data.yaml")
    copied = (
        [file.stem for file in sorted(sources.root.glob(f"new/data/{key}/*.png"))] for key in ("images", "holdout")
    )
    assert list(copied) == [["0000", "0001", "0002"], ["0004", "0005"]]


def test_an_existing_repository_is_joined_and_nothing_overwritten(sources):
    sources.run("git", "init", "-q")
    sources.dvc("init", "-q")
    (sources.root / "params.yaml").write_text("lr: 0.1\n")
    (sources.root / "edge").mkdir()
    (sources.root / "edge/.gitignore").write_text("*.log")
    sources.commit()
    before = hashes(sources.root)
    assert "already has params.yaml" in command(sources.root, "init", ".", *FROM_SOURCES, status=1)
    assert hashes(sources.root) == before

    assert "git commit" in command(sources.root, "init", "edge", *FROM_SOURCES, "--github")
    assert sources.run("git", "diff", "--name-only", "HEAD").stdout == ".dvc/config\nedge/.gitignore\n"
    assert "analytics = false" in (sources.root / ".dvc/config").read_text()
    assert (sources.root / "edge/.gitignore").read_text().startswith("*.log\n")
    assert not (sources.root / "edge/.dvc").exists()
    workflow = read_yaml(sources.root / ".github/workflows/edgekiln.yml")
    assert workflow["defaults"]["run"]["working-directory"] == "edge"
    stages = ("folders", "guard", "configure", "plan@model")
    assert sources.repro("edge/dvc.yaml:plan@model") == [f"edge/dvc.yaml:{stage}" for stage in stages]


def test_data_that_is_tracked_already_is_not_lost(sources):
    sources.run("git", "init", "-q")
    sources.add_images("data", 1)
    sources.commit()
    assert "git tracks files in" in command(sources.root, "init", ".", status=1)

    sources.run("git", "rm", "-rq", "--cached", "data")
    sources.dvc("init", "-q")
    sources.dvc("add", "-q", "data")
    shutil.rmtree(sources.root / "data")
    recorded = (sources.root / "data.dvc").read_text()
    assert "dvc pull data.dvc" in command(sources.root, "init", ".", status=1)
    assert (sources.root / "data.dvc").read_text() == recorded


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--model", "absent.onnx"], "absent.onnx is not there"),
        (["--model", "labels.csv"], "ONNX"),
        (["--model", "model.onnx", "--images", "labels.csv"], "--images takes a folder"),
        (["--model", "model.onnx", "--images", "."], "would lie inside"),
        (["--model", "model.onnx", "--labels", "labels.csv"], "add --images"),
        (["--images", "photos"], "add --model"),
        ([*FROM_SOURCES, "--name", "a;b"], "a;b"),
        ([*FROM_SOURCES, "--target", "corml"], "Did you mean 'coreml'?"),
        (["--model", "model.onnx", "--target", "hailo"], "add --images"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(sources, capfd, arguments, message):
    said = command(sources.root, "init", "deep/new", *arguments, status=1) + capfd.readouterr().err
    assert message in said
    assert "Traceback" not in said
    assert not (sources.root / "deep").exists()


def test_every_kind_of_target_can_be_the_first(sources):
    kinds = [part for kind in target_names() for part in ("--target", kind)]
    command(sources.root, "init", "new", *FROM_SOURCES, "--labels", "labels.csv", *kinds)
    params = read_yaml(sources.root / "new/params.yaml")
    assert [kind for kind in target_names() if len(params[kind]) != 1] == []
    assert "gates" not in params


def test_labels_that_cannot_be_read_leave_a_project_to_fix_them_in(sources):
    (sources.root / "labels.csv").write_text("absent.png,1\n")
    said = command(sources.root, "init", "new", *FROM_SOURCES, "--labels", "labels.csv")
    assert "warning: the labels could not be tried" in said and "labels.csv" in said
    assert read_yaml(sources.root / "new/params.yaml")["models"]["model"]["labels"] == "data/labels.csv"


def test_data_that_is_tracked_in_pieces_stays_so(sources, tmp_path):
    """As existing DVC users keep it: one folder added, one imported, and the new model beside them."""
    registry = at(tmp_path / "registry")
    registry.add_model("models/other.onnx", classifier())
    registry.run("git", "init", "-q")
    registry.commit()
    repository = at(tmp_path / "repository")
    repository.add_images("data/train", 6)
    repository.run("git", "init", "-q")
    repository.dvc("init", "-q")
    repository.dvc("add", "-q", "data/train")
    repository.dvc("import", "-q", registry.root, "models", "-o", "data/models")
    repository.commit()
    before = hashes(repository.root, "data")

    command(repository.root, "init", ".", "--model", sources.root / "model.onnx", "--images", "data/train")
    added = {"data/model/models/model.onnx", "data/model/models/model.onnx.dvc", "data/model/models/.gitignore"}
    after = hashes(repository.root, "data")
    assert {path: after[path] for path in before} == before and set(after) - set(before) == added
    assert not (repository.root / "data.dvc").exists()
    assert "plan@model built" in command(repository.root, "build", "plan")


@pytest.mark.parametrize(
    "images, holdout, calibrated, scored",
    [
        ("photos", "some", 15, 5),
        ("some", "photos", 5, 15),
        ("photos", "photos", 20, None),
        ("copy", "photos", 20, None),
    ],
)
def test_no_holdout_image_is_also_calibrated_on(sources, images, holdout, calibrated, scored):
    sources.add_images("some", 5)
    shutil.copytree(sources.root / "photos", sources.root / "copy")
    (sources.root / "some/0001.png").rename(sources.root / "some/renamed.png")
    found = Sources.gather(sources.root / "model.onnx", sources.root / images, sources.root / holdout)
    separate_holdout(found, sources.root / "new")
    counts = {key: len(found.files_in(place)) for key, place in found.settings.items()}
    assert (counts["images"], counts.get("holdout")) == (calibrated, scored)
    assert set(found.files) == set(found.settings.values())


def test_a_folder_name_never_becomes_an_expression_in_the_workflow(sources):
    sources.run("git", "init", "-q")
    said = command(sources.root, "init", "a ${{ secrets.KEY }}", "--github", status=1)
    assert "as an expression" in said
    assert not (sources.root / ".github").exists()


def test_inspect_needs_no_project(sources):
    said = command(sources.root, "inspect", "model.onnx")
    assert "image  float32  [1, 3, 16, 16]" in said
    assert "type: classification" in said

    said = command(sources.root, "inspect", "model.onnx", "--json", "--images", "photos", "--labels", "labels.csv")
    facts = json.loads(said[said.index("{") :])
    assert facts["ops"]["Conv"] == 2
    assert {trial["metric"] for trial in facts["trials"]} == {"top1"}


@given(st.text() | st.sampled_from(["no", "010", "1e-5", "a: b", "a #b", "Null", "a\n"]))
def test_any_name_is_written_so_that_yaml_reads_it_back(text):
    assert read_yaml(f"key: {flow({text: [text]})}") == {"key": {text: [text]}}
