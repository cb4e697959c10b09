"""An export changes nothing in the program that loads it."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.export.building import exported, results
from tests.support.converted import tiny_project
from tests.support.project import Project
from tests.support.scripted import write

FUNCTIONS = """
import collections, os
from helper import scaled
Pair = collections.namedtuple("Pair", "first second")
def load(image):
    print("chatter")
    if not image.any():
        os._exit(1)
    return scaled(image)
def decode(outputs):
    return Pair(*outputs["logits"][0, : int(open("data/code/names.txt").read())])
"""

WATCHING = """
import builtins, gc, json, os, pathlib, runpy, sys, threading, types, warnings
import cv2, numpy, onnxruntime, PIL.Image, psutil

*folders, photo = sys.argv[1:]
sys.dont_write_bytecode = False
os.environ.pop("ORT_DISABLE_TELEMETRY")
sys.modules.update(stages=types.ModuleType("stages"), helper=types.ModuleType("helper"))
events = []
sys.addaudithook(lambda event, _: event in ("sys.addaudithook", "os.chdir") and events.append(event))
onnxruntime.set_default_logger_severity = events.append

def state():
    own = [name for name in list(sys.modules) if "stages" in name or name.startswith(("user", "helper"))]
    return {
        "imports": [list(sys.path), repr([sys.meta_path, sys.path_hooks, builtins.__import__])],
        "modules": {name: id(sys.modules[name]) for name in own},
        "process": [os.getcwd(), dict(os.environ), repr(warnings.filters), list(events)],
        "pillow": PIL.Image.MAX_IMAGE_PIXELS,
        "opencv": [cv2.getNumThreads(), cv2.ipp.useIPP(), cv2.utils.logging.getLogLevel(), id(cv2.imread)],
        "onnxruntime": id(onnxruntime.InferenceSession.__init__),
        "files": sorted(str(path) for folder in folders for path in pathlib.Path(folder).rglob("*")),
    }

before = state()
first, second = (runpy.run_path(folder + "/run.py")["load"]() for folder in folders)
frame = numpy.asarray(PIL.Image.open(photo))
found = [first(photo), second(frame)]
after = state()
try:
    second(frame * 0)
except Exception as error:
    found.append(str(error))
found.append(second(frame))
del second
gc.collect()
print(json.dumps([before, after, found, len(psutil.Process().children())]))
"""


@pytest.fixture(scope="module")
def with_functions(tmp_path_factory):
    """An export whose project is gone, and a photo."""
    home = tmp_path_factory.mktemp("functions")
    project = Project(home / "project")
    write(project, "data/code/names.txt", "2")
    write(project, "data/code/helper.py", "def scaled(image):\n    return image[:16, :16].transpose(2, 0, 1) / 255\n")
    write(project, "data/code/mine.py", FUNCTIONS)
    task = {"type": "embedding", "function": "data/code/mine.py:decode"}
    tiny_project(project, "cut", {"t": {}}, preprocess={"function": "data/code/mine.py:load"}, task=task)
    folder = shutil.move(exported(project, "t"), home / "export")
    photo = shutil.move(project.root / "data/images/0001.png", home)
    shutil.rmtree(project.root)
    (folder / "helper.py").write_text("raise SystemExit('a module of the application')")
    return folder, photo


def test_two_exports_and_the_users_functions_leave_the_program_as_it_was(export, with_functions, tmp_path):
    folder, photo = with_functions
    printed = subprocess.check_output([sys.executable, "-c", WATCHING, export, folder, photo], cwd=tmp_path, text=True)
    before, after, (first, second, crash, again), children = json.loads(printed)
    assert after == before
    assert [first, second] == [*results(export, photo), *results(folder, photo)] and len(second["embedding"]) == 2
    assert "data/code/mine.py:load ended before it answered" in crash and again == second
    assert children == 0


def test_the_set_up_of_a_step_is_not_exported(export):
    code = "".join(path.read_text() for path in export.rglob("*.py"))
    assert "meta_path" not in code and "sympy" not in code
