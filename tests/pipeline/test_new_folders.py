"""The target and the task that docs/architecture.md walks through, and what an edit to their code reruns."""

import contextlib
import re
import sys

import pytest
from dvc.repo import Repo

from tests.host.team import command, edit
from tests.support.models import classifier
from tests.support.project import REPOSITORY
from tests.support.scripted import write

pytestmark = pytest.mark.pipeline

DYNAMIC = """
import importlib, pathlib
importlib.import_module("stages.targets.zipped.extras." + "one")
pathlib.Path(__file__).with_name("table" + ".txt").read_text()
"""


def add_folders_from_the_docs(project):
    page = (REPOSITORY / "docs/architecture.md").read_text()
    for path, source in re.findall(r"```python\n# (stages/\S+)\n(.*?)```", page, re.DOTALL):
        write(project, path, source)
        write(project, path.rpartition("/")[0] + "/__init__.py", "")


def test_a_new_target_and_task_are_one_folder_each_and_rerun_only_with_their_own_code(project, monkeypatch):
    monkeypatch.setenv("EDGEKILN_RUNTIME", "local")
    model = {"onnx": project.add_model("data/net.onnx", classifier()), "images": project.add_images("data/images", 10)}
    decoder = "def decode(outputs):\n    return outputs['logits']\n"
    sorter = {"type": "classification", "function": write(project, "data/mine.py", decoder) + ":decode"}
    project.write_params(
        {
            "models": {"toy": model | {"task": {"type": "signs"}}, "net": model | {"task": sorter}},
            "zipped": {"z": {"model": "toy", "level": 9}},
            "quantize": {"q": {"model": "net"}},
            "gates": {"z": {"same_signs": {"max_drop": 0}}},
        }
    )
    project.init_dvc()
    add_folders_from_the_docs(project)
    edit(project.root / "stages/targets/zipped/build.py", "\n\ndef main", f"{DYNAMIC}\n\ndef main")
    for name in ("extras/__init__.py", "extras/one.py", "table.txt"):
        write(project, f"stages/targets/zipped/{name}", "")
    refused = project.edgekiln("run", "configure", check=False).stdout
    assert "dvc.yaml has no stage evaluate-zipped, zipped" in refused
    write(project, "dvc.yaml", project.run(sys.executable, "-m", "stages.tools.schema.dvc_yaml").stdout)

    printed = project.dvc("repro").stdout
    assert re.search(r"^target +same_signs .*\nz +100 .*1 of 1 gates passed", printed, re.DOTALL | re.MULTILINE)
    assert command(project.root, "check", "--strict").endswith("1 of 1 gates passed.\n")
    page = (project.root / "report/index.html").read_text()
    assert "Zipped ONNX" in page and "Same signs within 0.00 of float" in page

    def invalidated_by(path):
        file = project.root / "stages" / path
        before = file.read_text()
        file.write_text(before + "# edited\n")
        command(project.root, "run", "configure")
        file.write_text(before)
        with contextlib.chdir(project.root), Repo(str(project.root)) as repo:
            return set(repo.status()) - {"configure"}

    assert invalidated_by("targets/zipped/extras/one.py") == {"zipped@z"}
    assert invalidated_by("targets/zipped/table.txt") == {"zipped@z", "evaluate-zipped@z"}
    assert {label.partition("@")[2] for label in invalidated_by("tasks/signs/scorer.py")} <= {"z", "toy"}
    assert invalidated_by("verdict/verdict.py") == {"report"}

    def builds_and_scores(stages):
        return {label for label in stages if label.startswith(("zipped", "quantize", "calibrate", "prepare", "eval"))}

    write(project, "data/mine.py", decoder.replace("return ", "return -"))
    assert builds_and_scores(project.repro()) == {"evaluate@q"}
    edit(project.root / "stages/tasks/signs/scorer.py", "100 * ", "50 * ")
    assert builds_and_scores(project.repro()) == {"evaluate-zipped@z"}
    assert project.metrics("z")["same_signs"] == 50
