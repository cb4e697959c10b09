import shutil
from dataclasses import replace

import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.step.job import Job
from stages.plan.__main__ import main
from tests.support.models import classifier, parse


@pytest.fixture
def plan(project):
    project.add_model("data/net.onnx", classifier())
    project.add_images("data/images", 20)

    def run(which="calibration", **settings):
        model = {"onnx": "data/net.onnx", "images": "data/images"} | settings
        project.write_params({"models": {"net": model}, "quantize": {"small": {"model": "net"}}})
        project.run_stages("plan@net")
        return [sample["path"] for sample in project.read_json(f"build/models/net/plan/{which}.json")["samples"]]

    return run


def test_a_disjoint_fifth_is_held_out_whatever_the_seed(plan, capsys):
    calibration, holdout = plan(), plan("holdout")
    assert (len(calibration), len(holdout), len({*calibration, *holdout})) == (16, 4, 20)
    assert "16 samples, all there are, of the 256 asked for" in capsys.readouterr().err
    assert plan("holdout", seed=1) == holdout
    assert set(plan(samples=5, seed=1)) != set(plan(samples=5)) == set(calibration[:5])


@pytest.mark.parametrize(
    ("images", "hidden"),
    [("data/images", "data/net.onnx"), ("data/images", "data/images"), ("data/list.txt", "data/images/0001.png")],
)
def test_a_named_file_that_dvc_ignores_is_refused(project, plan, images, hidden):
    (project.root / "data/list.txt").write_text("images/0000.png\nimages/0001.png\n")
    plan(images=images)
    with pytest.raises(UserError, match=rf"{hidden} is hidden by \.dvcignore"):
        project.run_stage("plan@net", lambda _, *paths: main(replace(Job.load(*paths), ignored=[hidden])))


def test_a_new_file_displaces_at_most_one_sample(project, plan):
    project.add_images("data/other", 2, seed=1)
    before = plan(samples=10, holdout="data/other")
    project.add_images("data/images", 21)
    assert len(set(before) - set(plan(samples=10, holdout="data/other"))) <= 1


def test_any_suffix_case_script_and_link_is_found_and_litter_is_not(project, plan):
    folder, image = project.root / "data/odd", project.root / "data/images/0000.png"
    names = {"a.PNG", "b c.Jpeg", "deep/er/é 猫.png"}
    for name in (*names, "._a.PNG", ".DS_Store", "Thumbs.db", "__MACOSX/a.png", ".hidden/a.png", "labels.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(image.read_bytes() if name in names else b"litter")
    (folder / "link.png").symlink_to("../images/0001.png")
    assert set(plan("holdout", holdout="data/odd")) == {f"data/odd/{name}" for name in (*names, "link.png")}


def test_bad_files_are_all_listed_or_skipped_and_replaced_when_asked(project, plan, capsys):
    ranking = plan(samples="all")
    (project.root / ranking[0]).write_bytes((project.root / ranking[0]).read_bytes()[:200])
    (project.root / ranking[2]).write_bytes(b"")
    with pytest.raises(UserError, match=rf"(?s)2 calibration file.*`bad_images: skip`.*{ranking[0]}.*{ranking[2]}"):
        plan(samples=3)
    assert plan(samples=3, bad_images="skip") == [ranking[1], ranking[3], ranking[4]]
    assert "skipped 2 calibration file(s)" in capsys.readouterr().err


def test_a_format_that_cannot_be_read_is_reported_even_if_it_would_not_be_picked(project, plan):
    (project.root / "data/images/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(UserError, match=r"phone\.HEIC: edgekiln cannot read HEIC"):
        plan(samples=1)


def test_a_folder_with_no_images_is_an_error(project, plan):
    (project.root / "data/none").mkdir()
    with pytest.raises(UserError, match="`images`: data/none holds no images"):
        plan(images="data/none")


@pytest.mark.parametrize(
    "content",
    [
        b"images/0001.png\nimages/0002.png\n",
        b"\xef\xbb\xbfdata\\images\\0001.png\r\n\r\n.\\Images\\0002.PNG",
        b'file;\n"images/0002.png";\n# a remark\nimages/0001.png;\nimages/0001.png;\n',
        "images/0001.png\r\nimages/0002.png\r\n".encode("utf-16"),
    ],
)
def test_a_list_as_people_save_it_names_the_same_files(project, plan, content):
    (project.root / "data/list.txt").write_bytes(content)
    assert sorted(plan("holdout", holdout="data/list.txt")) == ["data/images/0001.png", "data/images/0002.png"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("images/9999.png", "do not exist: line 2: images/9999.png"),
        ("../../outside.png", r"list\.txt:2: .* is not under data/"),
        ("/tmp/outside.png", r"list\.txt:2: .* is not under data/"),
    ],
)
def test_a_list_may_name_only_files_under_data(project, plan, line, expected):
    (project.root / "data/list.txt").write_text(f"images/0001.png\n{line}\n")
    with pytest.raises(UserError, match=expected):
        plan(holdout="data/list.txt")


def test_calibrating_on_the_holdout_is_warned_of(plan, capsys):
    plan(holdout="data/images")
    assert "20 holdout sample(s) are also calibrated on" in capsys.readouterr().err


def test_an_image_that_changes_after_planning_is_caught(project, plan):
    first, second, *_ = plan()
    shutil.copyfile(project.root / second, project.root / first)
    with pytest.raises(UserError, match=f"{first} has changed since `plan` ran"):
        project.run_stages("prepare@net", "calibrate@net")
    assert not (project.root / "build/models/net/statistics").exists()


def test_a_changed_sidecar_changes_the_plan(project, plan):
    project.add_model("data/net.onnx", classifier(), save_as_external_data=True, location="net.bin", size_threshold=0)
    plan()
    before = project.read_json("build/models/net/plan/source.json")
    (project.root / "data/net.bin").write_bytes((project.root / "data/net.bin").read_bytes()[::-1])
    plan()
    after = project.read_json("build/models/net/plan/source.json")
    assert (after["sha256"] == before["sha256"], after["external"] == before["external"]) == (True, False)


def test_arrays_take_a_model_with_no_image_from_plan_to_metrics(project):
    text = "g (float[N, 16] a, float[N, 16] b) => (float[N, 8] y) { c = Add(a, b)  y = MatMul(c, w) }"
    project.add_model("data/net.onnx", parse(text, w=(16, 8)))
    (project.root / "data/rows").mkdir()
    for index, (a, b) in enumerate(np.random.default_rng(0).random((30, 2, 16))):
        np.savez(project.root / f"data/rows/{index}.npz", a=a, b=b)
    model = {"onnx": "data/net.onnx", "images": "data/rows"}
    target = {"model": "net", "method": "minmax", "keep_float": []}
    project.write_params({"models": {"net": model}, "quantize": {"small": target}})
    project.build()
    assert 20 < project.metrics("small")["sqnr_db"] < 70
