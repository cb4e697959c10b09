"""Outputs that are no exclusive classes of objects: a background, an angle, independent tags and distances."""

import json

import numpy as np
import pytest
from PIL import Image

from stages.lib.declare.errors import UserError
from tests.support.scripted import doubts, evaluate, write
from tests.tasks import outputs as scripted
from tests.tasks.outputs import COUNT, TAGS

SSD = {"type": "detection", "format": "ssd"}


def kinds(project):
    return {each.kind for each in project.verdict("t").notices if each.fails}


@pytest.mark.parametrize("background", ["first", "last"])
@pytest.mark.parametrize("form", [np.asarray, np.log])
def test_an_artifact_that_sees_only_the_background_fails(project, background, form):
    found = scripted.priors()
    blind = found | {"scores": np.broadcast_to(found["scores"][0, 1], found["scores"].shape)}
    found, blind = (
        each | {"scores": form(np.roll(each["scores"], -(background == "last"), 2))} for each in (found, blind)
    )
    metrics = evaluate(project, found, blind, task=SSD | {"background": background}, labels=scripted.coco(project))
    assert (metrics["float_map50"], metrics["map50"], metrics["agreement"]) == (100, 0, 0)
    assert metrics["collapsed"] == "no detections"


def test_a_background_that_is_taken_for_an_object_voids_the_score(project):
    evaluate(project, scripted.priors(), task=SSD | {"background": "none"})
    assert any("Set `task.background: first`" in message for message in doubts(project)) and kinds(project)


def test_an_angle_is_no_class(project):
    rows = scripted.rows(2, np.full((COUNT, 1), 0.3))
    rows[:, -1, 1:] = np.random.default_rng(0).uniform(-0.78, 2.35, (COUNT, 127))
    with pytest.raises(UserError, match=r"it is an angle.*oriented boxes"):
        evaluate(project, {"rows": rows}, task={"type": "detection", "format": "yolov8"})


def test_a_difficult_object_forgives_only_a_box_that_matches_it(project):
    """Each image has a false alarm inside a large difficult object, with the best score."""
    rows = scripted.rows(1, np.zeros((COUNT, 0)))
    rows[:, :, 1] = 60, 60, 4, 4, 0.95
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    for index, (x, y, width, height) in enumerate(scripted.BOXES * [2, 1, 2, 1]):
        objects = ["<object><name>cat</name>", box.format(x, y, x + width, y + height)]
        objects += ["<object><name>cat</name><difficult>1</difficult>", box.format(100, 0, 128, 64)]
        write(project, f"data/voc/{index}.xml", f"<annotation>{''.join(objects)}</annotation>")
    metrics = evaluate(project, {"rows": rows}, task={"type": "detection", "format": "yolov8"}, labels="data/voc")
    assert metrics["map50"] == 50


def test_a_score_that_leaves_out_most_objects_is_void(project):
    document = project.read_json(scripted.coco(project))
    for annotation in document["annotations"][4:]:
        annotation["iscrowd"] = 1
    labels = write(project, "data/labels.json", json.dumps(document))
    metrics = evaluate(project, scripted.priors(), task=SSD, labels=labels)
    assert (metrics["scored_objects"], metrics["unscored_objects"]) == (4, COUNT - 4) and kinds(project)


def test_f1_counts_every_pair_of_an_image_and_a_tag(project):
    first_only = TAGS & (TAGS.cumsum(axis=1) == 1)
    settings = {"task": {"type": "multilabel"}, "labels": scripted.tag_table(project)}
    metrics = evaluate(project, scripted.tags(), {"logits": 8.0 * first_only - 4}, **settings)
    expected = round(200 * first_only.sum() / (first_only.sum() + TAGS.sum()), 2)
    assert (metrics["float_f1"], metrics["f1"], metrics["agreement"]) == (100, expected, expected)
    assert metrics["label_map"] < metrics["float_label_map"] == 100 and kinds(project)


def test_tags_in_another_order_void_the_score(project):
    swapped = {"logits": scripted.tags()["logits"][:, [1, 0, 2, 3, 4]]}
    evaluate(project, swapped, task={"type": "multilabel"}, labels=scripted.tag_table(project))
    assert any("another order" in message for message in doubts(project)) and kinds(project)


def test_distances_that_are_all_too_large_fail(project):
    far = {"metres": 1.5 * scripted.distances()["metres"]}
    metrics = evaluate(project, scripted.distances(), far, task={"type": "depth"}, labels=scripted.depth_files(project))
    assert (metrics["agreement"], metrics["delta1"], metrics["float_delta1"]) == (0, 0, 100)
    assert metrics["abs_rel"] == pytest.approx(50, abs=0.2) and metrics["float_abs_rel"] < 0.2


@pytest.mark.parametrize(("scale", "form"), [("relative", lambda x: 9 * x + 4), ("inverse", lambda x: 70 / x + 3)])
def test_relative_depth_is_aligned_first(project, scale, form):
    outputs, labels = {"depth": form(scripted.distances()["metres"])}, scripted.depth_files(project)
    stated = evaluate(project, outputs, task={"type": "depth", "scale": scale}, labels=labels)
    assert stated["abs_rel"] < 0.3 and not doubts(project)
    assert evaluate(project, outputs, task={"type": "depth"}, labels=labels)["abs_rel"] == stated["abs_rel"]
    assert f"`task.scale: {scale}`" in doubts(project)[0]
    with pytest.raises(UserError, match=r"does not fit the float model.*`task\.scale`"):
        evaluate(project, {"depth": 9 * outputs["depth"]}, task={"type": "depth", "scale": "metric"}, labels=labels)


def test_every_form_of_a_depth_map_gives_the_same_score(project):
    """Each has a hole, as sensors leave them."""
    metres = scripted.distances()["metres"][:, 0].repeat(2, 2)
    forms = {
        "png": (1000, 0, lambda file, x: Image.fromarray(x.round().astype("u2")).save(f"{file}.png")),
        "kitti": (256, 65535, lambda file, x: Image.fromarray(x.round().astype("u2")).save(f"{file}_depth.png")),
        "npy": (1, np.nan, lambda file, x: np.save(file, np.asfortranarray(x[None], ">f8"))),
        "half": (1, np.inf, lambda file, x: np.save(file, x[::2, ::2, None].astype("f2"))),
    }
    for name, (units, hole, save) in forms.items():
        (project.root / "data" / name).mkdir()
        for index, each in enumerate(metres * units):
            each[:8, :8] = hole
            save(project.root / f"data/{name}/{index}", each)
        task = {"type": "depth"} | ({"label_units": units} if name == "kitti" else {})
        metrics = evaluate(project, scripted.distances(), task=task, labels=f"data/{name}")
        assert metrics["delta1"] == 100 and metrics["abs_rel"] < 0.6, name


def test_a_picture_of_depth_is_no_label(project):
    with pytest.raises(UserError, match="no 16-bit grey PNG"):
        evaluate(project, scripted.distances(), task={"type": "depth"}, labels=scripted.png_masks(project))
