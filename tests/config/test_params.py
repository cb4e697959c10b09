import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.config.document import MAX_BYTES, Document
from stages.config.params import validate
from stages.lib.declare.errors import UserError
from stages.tools.schema.__main__ import json_schema
from tests.support.models import classifier
from tests.support.project import REPOSITORY

GOOD = """\
models:
  net:
    onnx: data/net.onnx
    images: data/images
    preprocess: {std: 255}
cut: {}
quantize:
  small: {model: net}
coreml: {}
hailo: {}
gates: {}
"""


def read(folder, text):
    path = folder / "params.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return validate(Document.read(path))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("images:", "imagse:", r":4: models.net.imagse: unknown key. Did you mean 'images'"),
        ("onnx: ", "onnx:\xa0", r"Line 3 holds a no-break space"),
        ("onnx:", "onx:", r":3: models.net.onx: unknown key. Did you mean 'onnx'\?$"),
        ("{std: 255}", "{sdt: 255}", r":5: models.net.preprocess.sdt: unknown key. Did you mean 'std'"),
        ("{model: net}", "{model: net, per_channel: no}", r":8: .*expected true or false, not 'no'"),
        ("{model: net}", "{model: net, method: minmx}", r":8: .*Did you mean 'minmax'"),
        ("{model: net}", "{model: nett}", r":8: quantize.small.model: .*Did you mean 'net'"),
        ("{model: net}", "{}", r":8: quantize.small.model: this key is required"),
        ("{model: net}", "{model: net, cut: {}}", r"a cut needs `inputs` or `outputs`"),
        ("{model: net}", "{model: net, cut: {outputs: [758]}}", r"put numbers in quotes"),
        ("{std: 255}", "{std: 0}", r"std: .*cannot be 0"),
        ("{std: 255}", "{std: .nan}", r"std: expected a number"),
        ("{std: 255}", "{mean: [1, 2]}", r"3 channel\(s\), and this has 2"),
        ("{std: 255}", "{short_side: 256}", r"only to `resize: crop`"),
        ("{std: 255}", "{size: [320]}", r"expected \[height, width\]"),
        ("{std: 255}", "{function: data/f.py}", r"expected FILE.py:NAME"),
        ("    images: data/images\n", "", r"Set `models.net.images`"),
        ("data/images", "images", r"not under data/"),
        ("data/images", "data/../../etc", r"not a path inside the project"),
        ("data/images", "/etc", r"not a path inside the project"),
        ("data/images", r"C:\data\images", r"not a path inside the project"),
        ("hailo: {}", "hailo:", r":10: hailo: expected a mapping"),
        ("cut: {}", "cut: {Small: {model: net}}", r":8: quantize.small: this name is taken by cut.Small"),
        ("gates: {}", "gates: {smal: {cosine: {min: 1}}}", r":11: gates.smal: .*Did you mean 'small'"),
        ("gates: {}", "gates: {}\ncut: {}", r":12: 'cut' is already set on line 6"),
        ("  small:", "  010:", r":8: YAML does not read the key 010 as text. Quote it"),
        ("    images", "\timages", r":4: .*spaces, not tabs"),
        ("{model: net}", "{model: net", r"not valid YAML"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, expected):
    with pytest.raises(UserError, match=expected):
        read(tmp_path, GOOD.replace(old, new))


@pytest.mark.parametrize("name", ["a b", "a/b", "..", "$(touch x)", "a;b", "-rf", "a@b", "`x`", "a.speed", "é", "a\n"])
def test_a_name_that_is_unsafe_in_a_path_or_a_command_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="not safe"):
        read(tmp_path, GOOD.replace("small", json.dumps(name)))


def test_yaml_is_read_as_version_1_2(tmp_path):
    params = read(tmp_path, GOOD.replace("small", "no").replace("{std: 255}", "{mean: 1e-5, std: 010}"))
    assert list(params.targets) == ["no"]
    assert (params.models["net"].preprocess.mean, params.models["net"].preprocess.std) == (1e-5, 10)


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + GOOD.encode(),
        GOOD.replace("\n", "\r\n\r\n"),
        GOOD.replace("data/", ".\\data\\").replace("images\n", "images\\\n"),
        GOOD.replace("{model: net}", "{<<: {model: net}, mode: static, method: auto}"),
    ],
)
def test_the_file_as_people_save_it_means_the_same(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, GOOD)


def test_utf16_is_refused_since_dvc_cannot_read_it(tmp_path):
    with pytest.raises(UserError, match="UTF-8"):
        read(tmp_path, GOOD.encode("utf-16"))


def test_a_missing_file_gets_its_line_and_a_near_match(tmp_path):
    (tmp_path / "data/images").mkdir(parents=True)
    (tmp_path / "data/Net.onnx").touch()
    with pytest.raises(UserError, match=r":3: models.net.onnx: data/net.onnx does not exist. Did you mean 'Net.onnx'"):
        read(tmp_path, GOOD)


LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("#" * (MAX_BYTES + 1), "the limit"), ("[" * 100_000, "nested"), ("a: &a [*a]", "nested"), (LAUGHS, "expands")],
    ids=["size", "depth", "cycle", "aliases"],
)
def test_a_file_past_a_limit_is_refused(tmp_path, text, expected):
    with pytest.raises(UserError, match=expected):
        read(tmp_path, text)


def test_normalisation_meant_for_0_to_1_is_warned_of(project, capsys):
    (project.root / "data").rmdir()
    project.write_params(GOOD.replace("255", "[0.229, 0.224, 0.225]"))
    project.run_stages()
    assert "params.yaml:5: models.net.preprocess.std: `mean` and `std` apply" in capsys.readouterr().err


SCHEMA = json_schema()


def keys_of(schema):
    return sorted({key for section in (schema, *schema["$defs"].values()) for key in section.get("properties", ())})


WORDS = st.sampled_from([*keys_of(SCHEMA), "auto", "all", "net", "small", "data/x", "detection", "hailo8", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)
PLACES = ["models.net", "models.net.preprocess", "models.net.task", "quantize.q", "coreml.c", "hailo.h", "gates.q", ""]


@settings(max_examples=150)
@given(st.sampled_from(PLACES), WORDS, VALUES)
def test_any_value_anywhere_gives_a_result_or_a_users_error(tmp_path, place, key, value):
    params = {
        "models": {"net": {"onnx": "data/m.onnx", "images": "data/i"}},
        "cut": {},
        "quantize": {"q": {"model": "net"}},
        "coreml": {"c": {"model": "net"}},
        "hailo": {"h": {"model": "net", "arch": "hailo8"}},
        "gates": {},
    }
    section = params
    for part in filter(None, place.split(".")):
        section = section.setdefault(part, {})
    section[key] = value
    try:
        assert read(tmp_path, json.dumps(params)).models is not None
    except UserError as error:
        assert "params.yaml:1" in str(error)


SCRAPS = [
    "",
    ":",
    "[",
    "{",
    "*a",
    "&a ",
    "!!int ",
    "!!binary ",
    "!x ",
    "\t",
    "? ",
    "- ",
    "<<: ",
    "---\n",
    "\x00",
    "%YAML 3",
]


@settings(max_examples=150)
@given(st.integers(0, len(GOOD)), st.integers(0, 12), st.sampled_from(SCRAPS) | st.text(max_size=4))
def test_any_damage_gives_a_result_or_a_users_error(tmp_path, start, length, scrap):
    try:
        assert read(tmp_path, GOOD[:start] + scrap + GOOD[start + length :]).models is not None
    except UserError as error:
        assert "params.yaml" in str(error)


@pytest.mark.parametrize(
    "path",
    [REPOSITORY / "params.yaml", *sorted(REPOSITORY.glob("examples/*/params.yaml"))],
    ids=lambda p: p.parent.name,
)
def test_the_json_schema_accepts_our_own_files_and_refuses_an_unknown_key(path):
    content = Document.read(path).content
    validator = jsonschema.Draft202012Validator(SCHEMA)
    validator.validate(content)
    assert not validator.is_valid(content | {"quantize": {"q": {"model": "m", "metod": "mse"}}})


def test_the_json_schema_is_valid():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)


def test_only_models_is_required(tmp_path):
    assert read(tmp_path, "models: {}").targets == {}
    with pytest.raises(UserError, match=r"Add `models: \{\}`"):
        read(tmp_path, "gates: {}")


def test_a_key_of_another_task_is_let_through_only_at_its_default(tmp_path):
    def task(text):
        return read(tmp_path, GOOD.replace("preprocess: {std: 255}", f"task: {text}")).models["net"].task

    assert task("{type: classification, score_threshold: 0.01, range: [0, 1]}") == task("{type: classification}")
    with pytest.raises(UserError, match=r":5: models.net.task.score_threshold: this applies only to `type: detection`"):
        task("{score_threshold: 0.5}")
    with pytest.raises(UserError, match=r"task.type: .*Did you mean 'detection'"):
        task("{type: detect}")
    with pytest.raises(UserError, match=r"task.formt: unknown key. Did you mean 'format'"):
        task("{type: detection, formt: boxes}")
    with pytest.raises(UserError, match=r":5: models.net.task.max_detections: expected a whole number"):
        task("{type: detection, format: boxes, max_detections: many}")


def test_settings_reach_a_step_as_they_were_validated(tmp_path):
    text = GOOD.replace("{model: net}", "{model: net, cut: {outputs: x}, from: data/other.onnx}")
    validated = read(tmp_path, text).targets["small"].settings
    assert type(validated).from_json(json.loads(json.dumps(validated.to_json()))) == validated
    assert (validated.cut.outputs, validated.to_json()["from"]) == (["x"], "data/other.onnx")


def test_a_key_that_a_job_leaves_out_cannot_be_read_as_its_default(tmp_path):
    validated = read(tmp_path, GOOD).targets["small"].settings
    part = type(validated).from_json(validated.to_json("mode"))
    assert part.mode == "static"
    with pytest.raises(AttributeError, match="method"):
        _ = part.method


def test_float_is_scored_with_the_thresholds_that_are_fixed_in_an_artifact(project):
    model = {"onnx": project.add_model("data/m.onnx", classifier()), "task": {"type": "detection", "format": "yolov8"}}
    project.write_params({"models": {"m": model}, "coreml": {"a": {"model": "m", "nms": {}}, "b": {"model": "m"}}})
    project.run_stages()
    tasks = [project.read_json(f"build/config/evaluate-coreml/{name}.json")["task"] for name in "ab"]
    assert [(task["score_threshold"], task["iou_threshold"]) for task in tasks] == [(0.25, 0.7), (0.01, 0.6)]
