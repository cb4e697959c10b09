"""Which jobs an edit to the pipeline's code reaches."""

import shutil
import sys

import pytest

from stages.config.code import Code
from stages.config.document import Document
from stages.config.jobs import _JobWriter
from stages.config.params import validate
from stages.lib.declare.errors import UserError
from tests.support.project import REPOSITORY

PARAMS = """
models:
  sorter: {onnx: data/a.onnx, images: data/i, task: {type: classification}}
  finder: {onnx: data/b.onnx, images: data/i, task: {type: detection, format: yolov8}}
quantize: {sorter-q: {model: sorter}, finder-q: {model: finder, mode: fp16}}
coreml: {ios: {model: finder}}
hailo: {chip: {model: finder, arch: hailo8}}
"""


def files_by_job(tmp_path, text=PARAMS):
    (tmp_path / "params.yaml").write_text(text)
    params = validate(Document.read(tmp_path / "params.yaml"))
    writer = _JobWriter(params, {folder.name: "0" for folder in (REPOSITORY / "docker").iterdir()})
    return {
        f"{work.stage.name}@{name}": writer.job(work, name, target.settings.model, target.section)
        for name, target in params.targets.items()
        for work in target.jobs()
    }


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("targets/hailo/preflight.py", {"hailo-parse@chip"}),
        ("report/gallery.py", set()),
        ("lib/labels/coco.py", set()),
        ("tasks/classification/labels.py", set()),
        ("tasks/detection/results.py", {"evaluate@finder-q", "evaluate-coreml@ios", "evaluate-hailo@chip"}),
        ("targets/coreml/direct.py", {"coreml@ios"}),
    ],
)
def test_a_file_is_in_the_hash_of_just_the_jobs_that_can_run_it(tmp_path, file, expected):
    jobs = files_by_job(tmp_path)
    assert {label for label, job in jobs.items() if f"stages/{file}" in job["code"]["files"]} == expected


@pytest.mark.parametrize("change", ["format: yolov8, score_threshold: 0.3", "format: yolov8, iou_threshold: 0.1"])
def test_a_threshold_changes_only_the_jobs_that_score(tmp_path, change):
    text = PARAMS.replace(", mode: fp16", "").replace("ios: {model: finder", "ios: {model: finder, classes: [a]")
    before, after = files_by_job(tmp_path, text), files_by_job(tmp_path, text.replace("format: yolov8", change))
    changed = {label for label in before if before[label] != after[label]}
    assert changed == {"evaluate@finder-q", "evaluate-coreml@ios", "evaluate-hailo@chip"}


TREE = ["__init__.py", "a/__init__.py", "a/sibling.py", "a/more/table.csv", "b/__init__.py", "b/one.py", "b/two.py"]
TREE += ["c/__init__.py", "c/three.py", "c/words.txt", "a/.DS_Store"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", set()),
        ("def late():\n    import stages.b.one", {"b/__init__.py", "b/one.py"}),
        ("from . import sibling\nfrom ..b.two import name", {"a/sibling.py", "b/__init__.py", "b/two.py"}),
        ("importlib.import_module('stages.b.one')", {"b/__init__.py", "b/one.py"}),
        ("import_module(f'stages.b.{name}')", {"b/__init__.py", "b/one.py", "b/two.py"}),
        ("__import__('stages.c.' + name)", {"c/__init__.py", "c/three.py", "c/words.txt"}),
        ("import_module('numpy')", set()),
        ("import_module(name)", set(TREE) - {"__init__.py", "a/__init__.py", "a/more/table.csv", "a/.DS_Store"}),
        ("open(ROOT / 'c/words.txt')", {"c/words.txt"}),
    ],
)
def test_imports_and_data_files_are_followed(tmp_path, source, expected):
    for name in [*TREE, "a/step.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source if name == "a/step.py" else "")
    record = Code(tmp_path).record(["stages.a.step"], [], [])
    always = {"__init__.py", "a/__init__.py", "a/step.py", "a/more/table.csv"}
    assert {path.removeprefix("stages/") for path in record["files"]} == always | expected
    (tmp_path / "a/more/table.csv").write_text("edited")
    assert Code(tmp_path).record(["stages.a.step"], [], [])["sha256"] != record["sha256"]


def test_a_syntax_error_is_named_with_its_line(tmp_path):
    (tmp_path / "__init__.py").write_text("x = 1\ndef (")
    with pytest.raises(UserError, match=r"stages/__init__.py:2: this is not valid Python"):
        Code(tmp_path).record(["stages"], [], [])


@pytest.mark.parametrize(
    ("line", "missed"),
    [
        ("open('stages/report/style' + chr(46) + 'css').close()", "stages/report/style.css"),
        ("exec('import stages' + chr(46) + 'config')", "stages/config/__init__.py"),
    ],
)
def test_a_step_that_uses_a_file_outside_its_hash_fails(project, line, missed):
    shutil.copytree(REPOSITORY / "stages", project.root / "stages", ignore=shutil.ignore_patterns("__pycache__"))
    (project.root / "stages/mine.py").write_text(f"def main(job):\n    {line}\n")
    record = Code(project.root / "stages").record(["stages.step", "stages.mine"], [], [])
    (project.root / "job.json").write_text(f'{{"stage": "s", "code": {record}}}'.replace("'", '"'))
    result = project.run(sys.executable, "-m", "stages.step", "stages.mine", "job.json", "scratch", check=False)
    assert (result.returncode, f"this stage used {missed}," in result.stdout) == (3, True)
