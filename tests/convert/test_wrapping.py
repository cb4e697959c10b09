"""`input: image` and `nms`, in ONNX Runtime, LiteRT and OpenVINO."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from stages.lib.convert import pixels
from stages.lib.convert.decoder import BuiltInDecoder
from stages.lib.declare.errors import UserError
from stages.lib.graph.session import FileSession
from stages.tasks.detection.graph_decoder import GraphDecoder
from stages.tasks.detection.settings import DetectionTask
from tests.coreml.building import run_stage
from tests.coreml.test_nms import LAYOUTS, SIZE
from tests.hailo import graphs
from tests.litert.building import inside
from tests.support.converted import SECTIONS
from tests.support.models import classifier, parse
from tests.support.zoo import add_zoo_model

pytestmark = pytest.mark.pipeline

YOLOV5 = {"type": "detection", "format": "yolov5"}
FLOAT = {"quantize": {"mode": "fp16"}, "litert": {"precision": "fp32"}, "openvino": {"precision": "fp32"}}
PIXELS = {"input": "image"}
IMAGENET = {"mean": [123.7, 116.3, 103.5], "std": [58.4, 57.1, 57.4]}


def built(project, model, targets, score=True, **settings):
    """`targets` maps each name to its section and its keys."""
    if not isinstance(model, dict):
        model = {"onnx": project.add_model("data/m.onnx", model), "images": project.add_images("data/images", 12)}
    sections = {section: {} for section, _ in targets.values()}
    for name, (section, keys) in targets.items():
        sections[section][name] = {"model": "m"} | keys
    project.write_params({"models": {"m": model | settings}, **sections})
    project.run_stages("plan@m", "prepare@m", "calibrate@m")
    for name, (section, _) in targets.items():
        for stage in (section, SECTIONS[section])[: 1 + score]:
            run_stage(project, f"{stage}@{name}")
    return project


def in_float(keys, sections=SECTIONS):
    return {section: (section, FLOAT[section] | keys) for section in sections}


def scripted_detector(layout):
    """Each output is a different mix of the picture's colours, within its range."""
    random, nodes, weights = np.random.default_rng(0), ["a = GlobalAveragePool(image) colours = Flatten(a)"], {}
    for name, (shape, (low, high)) in layout.items():
        nodes.append(
            f"{name}1 = Gemm(colours, {name}w, {name}b) {name}2 = Sigmoid({name}1) {name}3 = Mul({name}2, {name}k) "
            f"{name}4 = Add({name}3, {name}o) {name} = Reshape({name}4, {name}s)"
        )
        mixes = random.normal(0, 1.5, (4, np.prod(shape))).astype("f4")
        parts = mixes[:3], mixes[3], np.float32(high - low), np.float32(low), np.array(shape)
        weights |= {name + suffix: part for suffix, part in zip("wbkos", parts, strict=True)}
    outputs = ", ".join(f"float{list(shape)} {name}" for name, (shape, _) in layout.items())
    return parse(
        f"g (float[1, 3, {SIZE[0]}, {SIZE[1]}] image) => ({outputs}) {{ {' '.join(nodes)} }}".replace(
            "a =", "pooled =", 1
        ).replace("(a)", "(pooled)", 1),
        **weights,
    )


# One of each format. OpenVINO takes the same graph as ONNX Runtime, and starts slowly.
IN_OPENVINO = {task["format"]: index for index, (task, _) in enumerate(LAYOUTS)}.values()


@pytest.mark.parametrize("index", range(len(LAYOUTS)), ids=lambda index: f"{LAYOUTS[index][0]['format']}-{index}")
def test_every_box_format_is_decoded_inside_as_scoring_decodes_it(project, index):
    """The build compares the saved file's boxes with those that scoring decodes, and stops if they differ."""
    task, layout = LAYOUTS[index]
    task = {
        "type": "detection",
        "max_detections": 5,
        "classes": list("abcd") if task["format"] == "boxes" else None,
    } | task
    targets = in_float({"nms": {"score_threshold": 0.3}}, SECTIONS if index in IN_OPENVINO else ("quantize", "litert"))
    built(project, scripted_detector(layout), targets, score=False, task=task)
    (rows,) = (
        FileSession(project.root / "artifacts/quantize/model.onnx")
        .run({"image": np.full((1, *SIZE, 3), 90, "u1")})
        .values()
    )
    assert rows.shape == (1, 5, 6) and rows[0, 0, 4] > 0.3 and (np.diff(rows[0, :, 4]) <= 0).all()


def test_int8_files_take_pixels_give_boxes_and_are_scored_and_timed_through_them(project):
    targets = {section: (section, {"nms": {"score_threshold": 0.2}}) for section in SECTIONS}
    built(project, graphs.yolov5(), targets, task=YOLOV5, preprocess={"color": "bgr"})
    for section, evaluate in SECTIONS.items():
        assert project.metrics(section)["agreement"] > 80 and "sqnr_db" not in project.metrics(section)
        run_stage(project, f"{evaluate.replace('evaluate', 'benchmark')}@{section}")
        assert project.metrics(f"{section}.speed")["float_latency_ms"] > 0

    size = [graphs.HEIGHT, graphs.WIDTH]
    graph = onnx.load(project.root / "artifacts/quantize/model.onnx").graph
    assert [onnx.helper.printable_value_info(each) for each in (*graph.input, *graph.output)] == [
        f"%image[UINT8, 1x{size[0]}x{size[1]}x3]",
        "%detections[FLOAT, 1x100x6]",
    ]
    file = inside("read", project.root / "artifacts/litert/model.tflite")
    assert (
        file["inputs"] == [("image", [1, *size, 3], "uint8")]
        and file["operators"][-1] == "TFLite_Detection_PostProcess"
    )
    assert [each[:2] for each in file["outputs"]] == [
        ("boxes", [1, 100, 4]),
        ("classes", [1, 100]),
        ("scores", [1, 100]),
        ("count", [1]),
    ]


@pytest.mark.parametrize(("objects", "most", "needed"), [(3, 100, 130), (8, 100, 430), (8, 2, 70)])
def test_only_the_candidates_up_to_the_last_box_that_is_kept_are_needed(objects, most, needed):
    """Each object has 60 candidates in one place, and all score higher than the next object's."""
    rows = np.zeros((1, 1000, 7), "f4")
    ranks = np.arange(60 * objects)
    rows[0, ranks, :6] = [[5 + rank // 60 * 10, 5, 6, 6, 0.9 - rank / 1000, 1] for rank in ranks]
    sample = {"y": rows[:, np.random.default_rng(0).permutation(1000)]}
    task = DetectionTask(**YOLOV5, max_detections=most)
    job = SimpleNamespace(task=task, settings={"nms": {"score_threshold": 0.01, "iou_threshold": 0.6}})
    body = ir.Graph([y := ir.val("y", ir.DataType.FLOAT, rows.shape)], [y], nodes=[])
    decoder = BuiltInDecoder(job, body, {"image": {"size": [96, 96]}, "batch": 1, "inputs": []}, [sample])
    assert decoder.candidates_needed([{"y": rows * 0}, sample], range(10, 1001, 10)) == needed


def test_an_image_with_nothing_in_it_gives_only_padding(project):
    built(project, graphs.yolov5(), in_float({"nms": {"score_threshold": 1}}), task=YOLOV5)
    frame = np.zeros((1, graphs.HEIGHT, graphs.WIDTH, 3), "u1")
    assert not FileSession(project.root / "artifacts/quantize/model.onnx").run({"image": frame})["detections"].any()


@pytest.mark.parametrize("section", SECTIONS)
def test_a_decoder_that_goes_wrong_in_the_saved_file_is_refused(project, monkeypatch, section):
    shortlist = GraphDecoder._shortlist

    def unlikeliest(self, rank, *tables, **options):
        return shortlist(self, self._build("Sub", 1.0, rank), *tables, **options)

    monkeypatch.setattr(GraphDecoder, "_shortlist", unlikeliest)
    monkeypatch.setattr("stages.targets.litert.for_apps._shortlist", lambda *_: 10)
    with pytest.raises(UserError, match=r"`nms`: model\.\w+ gives other boxes than scoring decodes"):
        built(project, graphs.yolov5(), in_float({"nms": {}}, [section]), task=YOLOV5)
    assert not (project.root / "artifacts" / section).exists()


def taking(declaration, first, channels=3):
    text = f"g ({declaration} image) => (float[1, 4, 8, 8] y) {{ {first} y = Conv <strides = [2, 2]> (x, w) }}"
    return parse(text, w=(4, channels, 2, 2), first=np.array([0]), full=np.float32(255))


INPUTS = {
    "plain": (taking("float[1, 3, 16, 16]", "x = Identity(image)"), {}),
    "centred": (taking("float[1, 3, 16, 16]", "x = Identity(image)"), {"mean": 127.5, "std": 127.5}),
    "bgr": (taking("float[1, 16, 16, 3]", "x = Transpose <perm = [0, 3, 1, 2]> (image)"), {"color": "bgr"} | IMAGENET),
    "gray": (taking("float[1, 1, 16, 16]", "x = Identity(image)", 1), {"color": "gray", "mean": 100, "std": 50}),
    "no batch": (taking("float[3, 16, 16]", "x = Unsqueeze(image, first)"), IMAGENET),
    "uint8": (taking("uint8[1, 3, 16, 16]", "f = Cast <to = 1> (image) x = Div(f, full)"), {"color": "bgr"}),
}


@pytest.mark.parametrize("case", INPUTS)
def test_every_kind_of_image_input_takes_rgb_pixels(project, case):
    model, preprocess = INPUTS[case]
    targets = in_float(PIXELS, SECTIONS if case in ("bgr", "gray") else ("quantize", "litert"))
    built(project, model, targets | {"integer": ("litert", PIXELS | {"integer_only": True})}, preprocess=preprocess)
    # Scoring rounds gray to 8 bits, and the file does not.
    assert min(project.metrics(name)["sqnr_db"] for name in targets) > (40 if case == "gray" else 55)
    assert project.metrics("integer")["sqnr_db"] > 25
    for name in ("litert", "integer"):
        assert inside("read", project.root / f"artifacts/{name}/model.tflite")["inputs"] == [
            ("image", [1, 16, 16, 3], "uint8")
        ]


def test_pixels_that_are_prepared_wrongly_are_refused(project, monkeypatch):
    prepared = pixels._prepared
    monkeypatch.setattr(pixels, "_prepared", lambda given, image, build: build("Neg", prepared(given, image, build)))
    with pytest.raises(UserError, match=r"model.onnx computes something else"):
        built(project, classifier(), {"a": ("quantize", PIXELS)})


def test_open_axes_and_a_tail_stay_as_they_are(project):
    model = parse(
        "g (float[1, 3, h, w] image) => (float[1, 4, h, w] y) { [conv] a = Conv(image, k) y = Exp(a) }", k=(4, 3, 1, 1)
    )
    target = ("quantize", PIXELS | {"cut": {"outputs": ["conv"]}})
    built(project, model, {"a": target}, preprocess={"size": [16, 16]}, open_axes=["height", "width"])
    run_stage(project, "benchmark@a")
    (found,) = (
        FileSession(project.root / "artifacts/a/model.onnx").run({"image": np.zeros((1, 5, 9, 3), "u1")}).values()
    )
    assert found.shape == (1, 4, 5, 9) and project.metrics("a")["sqnr_db"] > 30


@pytest.mark.parametrize(
    ("section", "keys", "settings", "message"),
    [
        ("openvino", {"nms": {}}, {"task": {"type": "pose", "format": "yolov5"}}, "must be `detection`"),
        ("litert", {"nms": {}, "cut": {"outputs": "auto"}}, {}, "Remove `cut.outputs`"),
        ("litert", {"nms": {}, "runs_on": ["micro"]}, {}, r"`runs_on: \[micro\]` allows no float operator"),
        ("quantize", {"nms": {}, "from": "data/m.onnx"}, {}, "copies a file as it is"),
        ("quantize", {"nms": {}}, {"open_axes": ["batch"]}, "decodes for one size"),
        ("quantize", PIXELS | {"cut": {"inputs": "auto"}}, {}, "does not start at the image"),
        ("litert", PIXELS, {"preprocess": {"color": "rgba"}}, "has four"),
    ],
)
def test_settings_that_do_not_fit_get_a_message(project, section, keys, settings, message):
    with pytest.raises(UserError, match=message):
        built(project, graphs.yolov5(), {"a": (section, keys)}, **{"task": YOLOV5} | settings)


def test_a_batch_is_refused_before_any_work(project):
    with pytest.raises(UserError, match=r"takes one image at a time, and 'image' has the shape \[2, 3, 16, 16\]"):
        built(project, classifier(batch=2), {"a": ("litert", PIXELS)})


@pytest.mark.zoo
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("yolov5n_320", "yolov5n_raw_416", "yolox_nano", "nanodet_m_320", "picodet_s_320", "ultraface_rfb320"),
        *("deimv2_atto_opset18_raw", "deimv2_atto_opset18"),
    ],
)
def test_a_real_detector_in_float_finds_what_scoring_decodes(project, name):
    model = add_zoo_model(project, name, samples=4, holdout_samples=12)
    built(project, model, in_float({"nms": {"score_threshold": 0.05}}))
    assert min(project.metrics(section)["agreement"] for section in SECTIONS) > 97
