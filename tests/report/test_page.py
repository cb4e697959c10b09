"""The report as a reader meets it, in Chromium."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest

from tests.report.browser import CHROMIUM, chromium
from tests.support.models import classifier
from tests.support.needs import need
from tests.support.project import Project
from tests.support.scripted import evaluate, write
from tests.tasks import outputs as scripted

pytestmark = pytest.mark.pipeline

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b id=injected>&amp;"
LONG = "a_name_that_goes_on_" * 8
WIDE, NARROW = 1280, 360
SPEED = {"latency_ms": 5, "float_latency_ms": 10, "speedup": 2, "cpu": "Some CPU", "int8_saturates": True}


@pytest.fixture(scope="module")
def browser():
    need(CHROMIUM, "Chromium")
    with chromium() as started:
        yield started


def report(project):
    project.run_stages("report")
    return project.root / "report/index.html"


def classifier_page(project):
    """Really quantized and cut, with markup wherever a user's text gets in."""
    model = classifier()
    model.graph.node[0].name, model.graph.node[2].name = MARKUP, LONG
    model.graph.node[-1].output[0] = model.graph.output[0].name = f"out {MARKUP}"
    project.add_images("data/train", 4)
    project.add_images("data/val", 3, seed=1)
    (project.root / "data/val/0000.png").rename(project.root / f"data/val/{MARKUP}.png")
    rows = [f"0001.png\t0\t{MARKUP}", *(f"other.png\t{index}\t{LONG}" for index in range(1, 5))]
    settings = {"onnx": project.add_model("data/m.onnx", model), "images": "data/train", "holdout": "data/val"}
    settings |= {"labels": write(project, "data/l.csv", "\n".join(["file\tclass\tname", *rows]))}
    plain = {"model": "net", "method": "minmax", "keep_float": []}
    project.write_params(
        {
            "models": {"net": settings | {"task": {"type": "classification"}}},
            "cut": {"body": {"model": "net", "cut": {"outputs": ["d"]}}},
            "quantize": {"int8": {"model": "net"}, LONG[:60]: plain | {"keep_float": [LONG]}},
            "gates": {"int8": {"size_bytes": {"max": 10}, "cosine": {"min": 0.5}}},
        }
    )
    project.build()
    write(project, "metrics/int8.speed.json", json.dumps(SPEED))
    write(project, f"metrics/{LONG[:60]}.speed.json", json.dumps(SPEED | {"latency_ms": 15, "float_latency_ms": 30}))
    return report(project)


def detector_page(project):
    """The artifact keeps the first box, and loses the two that crowd the right edge."""
    found = np.array([[[8, 20, 24, 40, 0.9, 0], [44, 20, 64, 44, 0.8, 1], [46, 20, 63, 30, 0.7, 1]]])
    write(project, "data/labels/0.txt", "0 .25 .4375 .25 .625\n1 .84375 .5 .3125 .75")
    write(project, "data/labels/classes.txt", f"cat\n{MARKUP}\n")
    weakened = found.copy()
    weakened[0, 1:, 4] = 0
    task = {"type": "detection", "format": "boxes"}
    evaluate(
        project, {"y": found}, {"y": weakened}, labels="data/labels", preprocess={"resize": "letterbox"}, task=task
    )
    return report(project)


def image_page(project):
    pictures = np.random.default_rng(0).random((2, 3, 16, 20))
    evaluate(project, {"y": pictures}, {"y": np.zeros_like(pictures)}, task={"type": "image"})
    write(project, "metrics/t.speed.json", json.dumps(SPEED))
    return report(project)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Each is sent on its own, as to a colleague."""
    folder = tmp_path_factory.mktemp("pages")
    makers = {"classifier": classifier_page, "detector": detector_page, "image": image_page}
    return {name: shutil.copy(make(Project(folder / name)), folder / f"{name}.html") for name, make in makers.items()}


def unfold(browser):
    browser.each("details", "e.open = true")


@pytest.mark.parametrize("width", [WIDE, NARROW])
@pytest.mark.parametrize("page", ["classifier", "detector", "image"])
def test_it_fits_the_screen_and_needs_nothing_else(browser, pages, page, width):
    browser.open(pages[page], width)
    unfold(browser)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert max(browser.each(".scroll, .card, .artifact", "e.scrollWidth - e.clientWidth")) <= 1
    assert min(browser.each("img", "e.naturalWidth")) > 0
    fetched = {event["request"]["url"] for event in browser.events("Network.requestWillBeSent")}
    assert {url for url in fetched if not url.startswith("data:")} == {pages[page].as_uri()}
    assert browser.events("Log.entryAdded") == []
    assert all(browser.each("a", "document.getElementById(e.hash.slice(1)) !== null"))


def test_names_and_labels_stay_text(browser, pages):
    browser.open(pages["classifier"], WIDE)
    for selector in (".bars .key", ".numbers td", "figcaption", ".case .note"):
        assert any(MARKUP in text for text in browser.each(selector)), selector
    assert f"data/val/{MARKUP}.png" in browser.each("img", "e.alt")
    assert browser.each("#injected, [onerror], script") == []
    browser.open(pages["detector"], WIDE)
    assert f"{MARKUP} 0.80" in browser.each(".boxes title")
    assert browser.each("#injected, [onerror], script") == []


def test_every_artifact_stands_beside_float_with_its_verdicts(browser, pages):
    browser.open(pages["classifier"], WIDE)
    assert browser.each(".scores td:first-child b") == ["float", "body", "int8", LONG[:60]]
    assert browser.each(".scores td:last-child") == ["", "passed", "1 of 2 gates failed", "passed"]
    assert browser.each(".scores .missed", "e.parentElement.dataset.name") == ["Size"]
    assert browser.each(".gates td:first-child") == ["fail", "pass"]
    assert browser.each("header .pill") == ["1 of 3 artifacts failed", "1 of 2 gates failed"]
    [reason] = browser.each(".card .alerts .fail")
    assert reason.startswith("int8: it fails the gate max: 10 on size_bytes")
    assert browser.each("#target-int8 .alerts li") == [reason]
    assert browser.each("[aria-label*=size] circle.failed title")[0].startswith("int8: ")
    [alert] = [text for text in browser.each(".alerts li") if "saturate" in text]
    assert alert.startswith(f"int8, {LONG[:60]}: INT8 kernels saturate on Some CPU")
    assert {
        *("Top-1 against latency", "Top-1 against size", "What the model is given", "The images that got worst"),
        *("The tensors that lose most", "The layers that lose most", "What stayed in float", "Where it is cut"),
    } <= set(browser.each("h4"))
    digest = json.loads((pages["classifier"].with_suffix("") / "artifacts/int8/provenance.json").read_text())["files"]
    assert digest["model.onnx"] in browser.each("#target-int8 .provenance")[0]


def test_a_narrow_screen_shows_every_figure_under_its_name(browser, pages):
    browser.open(pages["classifier"], NARROW)
    cells = ".scores tr:nth-child(3) td:not(:first-child, :last-child)"
    names = [json.loads(name) for name in browser.each(cells, "getComputedStyle(e, '::before').content")]
    assert names == ["Top-1", "Top-5", "Agreement", "SQNR", "Size", "Latency"]
    assert all(0 < right <= NARROW for right in browser.each(cells, "e.getBoundingClientRect().right"))


def test_the_latency_figures_of_a_row_agree_with_each_other_and_with_the_chart(browser, pages):
    """The machine was three times as busy when the second target was timed."""
    browser.open(pages["classifier"], WIDE)
    cells = [text for text in browser.each(".scores td[data-name=Latency]") if "ms" in text]
    assert [" ".join(re.findall(r"[\d.]+", text)) for text in cells] == ["10 30", "5 2.00 10", "15 2.00 30"]
    origin = browser.each(".chart .grid", "e.x1.baseVal.value")[0]
    source, first, second = browser.each("[aria-label*=latency] circle", f"e.cx.baseVal.value - {origin}")
    assert [first, second] == pytest.approx([source * 5 / 20, source * 15 / 20], abs=0.2)


def test_boxes_lie_on_their_objects_and_lost_ones_stand_out(browser, pages):
    browser.open(pages["detector"], WIDE)
    on_picture = """(() => {
        const box = e.getBoundingClientRect(), all = e.closest('.boxes').querySelector('img').getBoundingClientRect();
        return [box.left - all.left, box.top - all.top, box.right - all.left, box.bottom - all.top]
            .map(pixels => Math.round(pixels / all.width * 64));
    })()"""
    assert browser.each(".pair figure:first-child .alone", on_picture) == [[44, 20, 64, 44], [46, 20, 63, 30]]
    assert browser.each(".pair figure:last-child rect:not(.alone, .truth)", on_picture) == [[8, 20, 24, 40]]
    assert browser.each(".pair figure:last-child .truth", on_picture) == [[8, 20, 24, 40], [44, 20, 64, 44]]
    assert "The operating point" in browser.each("h4")
    assert browser.each(".pair figcaption") == ["float, 3 found", "artifact, 1 found"]
    labels = browser.each(".pair figure:first-child text", on_picture)
    assert all(left >= 0 and right <= 64 for left, _, right, _ in labels)
    assert len({top for _, top, _, _ in labels}) == len(labels) == 3


def test_models_on_one_holdout_share_a_chart_with_error_bars_and_no_label_over_another(browser, project):
    given = scripted.classes()
    given["logits"][[1, 5]] = given["logits"][2]
    evaluate(project, scripted.classes(), given, task={"type": "classification"}, labels=scripted.class_table(project))
    params, names = project.params, [f"a-crowded-target-{index}" for index in range(6)]
    targets = {name: params["quantize"]["t"] | {"model": "mn"[index % 2]} for index, name in enumerate(names)}
    project.write_params(params | {"models": dict.fromkeys("mn", params["models"]["m"]), "quantize": targets})
    for name in names:
        shutil.copytree(project.root / "artifacts/t", project.root / "artifacts" / name)
    project.run_stages("plan@m", "plan@n", "prepare@n", *(f"evaluate@{name}" for name in names))
    browser.open(report(project), WIDE)
    assert browser.each("h2")[0] == "Side by side"
    chart = "section:first-child [aria-label*=size]"
    assert len(browser.each(f"{chart} .error")) == 6 and {*names} <= {*browser.each(f"{chart} .name")}
    boxes = browser.each(f"{chart} .name", "e.getBoundingClientRect().toJSON()")
    for one, other in itertools.combinations(boxes, 2):
        across = min(one["right"], other["right"]) - max(one["left"], other["left"])
        assert min(across, min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])) < 3


def test_a_collapse_is_the_first_thing_seen(browser, pages):
    browser.open(pages["image"], WIDE)
    assert browser.each("header .pill") == ["1 of 1 artifact failed", "collapsed: 1"]
    [alert] = browser.each(".card .alerts .fail")
    assert alert.startswith("t: collapsed: constant output. Do not ship it. ")
    assert browser.each(".case:first-child figcaption") == ["float", "artifact", "difference x8"]
    assert browser.each("[aria-label*=latency] .name") == ["float", "t"]


def test_a_score_that_a_doubt_voids_is_struck_out_and_not_drawn(browser, project):
    pictures = np.random.default_rng(0).random((2, 3, 16, 20)) * 255
    evaluate(project, {"y": pictures}, task={"type": "image"})
    browser.open(report(project), WIDE)
    assert browser.each("header .pill") == ["1 of 1 artifact failed", "score void: 1"]
    assert browser.each(".scores s", "e.parentElement.dataset.name") == ["PSNR", "SSIM", "SQNR"]
    assert browser.each(".chart") == []


def test_a_target_that_is_not_built_has_not_passed(browser, project):
    model = {"onnx": project.add_model("data/m.onnx", classifier())}
    project.write_params({"models": {"m": model}, "quantize": {"t": {"model": "m", "mode": "fp16"}}})
    browser.open(report(project), WIDE)
    assert browser.each("header .pill") == ["not built: 1"]


def test_a_score_that_is_not_from_the_real_runtime_says_so(project):
    assert "interpreter" not in image_page(project).read_text(encoding="utf-8")
    params = project.params
    project.write_params(params | {"quantize": {}, "coreml": {"t": {"model": "m"}}})
    write(project, "metrics/t.json", json.dumps(project.metrics("t") | {"runtime": "mil-interpreter"}))
    assert "interpreter, not on Apple" in report(project).read_text(encoding="utf-8")


def test_the_same_results_give_the_same_page_in_any_folder(pages, project):
    assert detector_page(project).read_bytes() == pages["detector"].read_bytes()


def test_a_project_with_no_targets_says_so(project):
    project.write_params({})
    assert "params.yaml has no targets yet." in report(project).read_text(encoding="utf-8")
