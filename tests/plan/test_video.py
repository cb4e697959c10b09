"""Frames of video files as samples."""

import itertools

import cv2
import numpy as np
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.samples.clips import read_frame
from tests.support.models import classifier


def write_clip(path, count, codec="mp4v", start=0):
    """Frame i is a flat grey of level 2 * (start + i)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 25, (32, 32))
    for index in range(count):
        writer.write(np.full((32, 32, 3), 2 * (start + index), np.uint8))
    writer.release()


@pytest.fixture
def plan(project, monkeypatch):
    monkeypatch.chdir(project.root)

    def run(images="data/clips", **settings):
        model = {"onnx": project.add_model("data/net.onnx", classifier()), "images": images} | settings
        project.write_params({"models": {"net": model}, "quantize": {"t": {"model": "net"}}})
        project.run_stages("plan@net")
        return [
            project.read_json(f"build/models/net/plan/{each}.json")["samples"] for each in ("calibration", "holdout")
        ]

    return run


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "mp4v"), ("é b.MOV", "mp4v"), ("a.avi", "MJPG"), ("a.mkv", "FFV1"), ("a.webm", "VP80")],
)
def test_the_frame_that_was_planned_is_the_one_that_is_read(project, plan, name, codec):
    write_clip(project.root / "data" / name, 60, codec)
    calibration, holdout = plan(f"data/{name}", samples=10)
    assert len(calibration) == 10 and {each["frame"] for each in holdout} == set(range(48, 60))
    assert max(each["frame"] for each in calibration) < 45
    entries = sorted(calibration + holdout, key=lambda each: each["frame"])
    capture = cv2.VideoCapture(f"data/{name}")
    every = [capture.read()[1][..., ::-1] for _ in range(60)]
    assert all(np.array_equal(read_frame(each), every[each["frame"]]) for each in entries)


def test_the_holdout_takes_whole_clips_and_a_new_clip_displaces_few_frames(project, plan):
    for index in range(5):
        write_clip(project.root / f"data/clips/{index}.mp4", 20, start=20 * index)
    calibration, holdout = plan(samples=30)
    assert len(held := {each["path"] for each in holdout}) == 1 and len(holdout) == 20
    assert held.isdisjoint(each["path"] for each in calibration)
    project.add_images("data/val", 2)
    before = plan(samples=30, holdout="data/val")[0]
    write_clip(project.root / "data/clips/new.mp4", 3, start=110)
    after = plan(samples=30, holdout="data/val")[0]
    assert sum(each not in after for each in before) <= 3


def test_a_clip_builds_and_is_not_called_an_overlap(project, plan):
    write_clip(project.root / "data/clips/a.avi", 50, "MJPG")
    plan(samples=8)
    project.build()
    assert project.metrics("t")["samples"] == 10 and "calibrated_on" not in project.metrics("t")


def test_a_damaged_clip_is_named_or_skipped(project, plan, capsys):
    folder = project.root / "data/clips"
    write_clip(folder / "sound.mp4", 20)
    for name, codec in (("cut.avi", "MJPG"), ("cut.mp4", "mp4v")):
        write_clip(folder / name, 100, codec)
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(content[: len(content) * 2 // 3])
    (folder / "empty.mkv").touch()
    with pytest.raises(UserError) as error:
        plan()
    assert all(name in str(error.value) for name in ("cut.avi", "cut.mp4", "empty.mkv"))
    assert {each["path"] for each in itertools.chain(*plan(bad_images="skip"))} == {"data/clips/sound.mp4"}
    assert "cut.avi" in capsys.readouterr().err


def test_a_folder_labels_every_frame_of_its_clips(project, plan):
    for index, name in enumerate(("cat", "dog")):
        write_clip(project.root / f"data/clips/{name}/a.mp4", 5, start=9 * index)
    project.add_images("data/images", 2)
    holdout = plan("data/images", holdout="data/clips", labels="folders", task={"type": "classification"})[1]
    assert sorted((each["path"][11:14], each["label"]) for each in holdout) == [("cat", 0)] * 5 + [("dog", 1)] * 5
