"""Imports point one way, shared code names no target or task, and the generated files are up to date."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict

import pytest
from ruamel.yaml import YAML

from stages.config.code import references
from stages.lib.declare.plugins import target_names, task_names
from stages.tools.schema.dvc_yaml import dvc_yaml
from tests.support.project import REPOSITORY

PIPELINE = YAML(typ="safe").load(REPOSITORY / "dvc.yaml")["stages"]
NEUTRAL = sorted(
    file.relative_to(REPOSITORY).as_posix()
    for folder in ("src/edgekiln", "stages/plan", "stages/report", "stages/lib")
    for file in (REPOSITORY / folder).rglob("*.py")
)
# These names are also everyday words of the field, so they count only where code takes them for a name.
EVERYDAY = {"cut", "quantize", "image", "tensors", "text", "instances", "depth"}


def imported_by(path):
    return {name for name in references((REPOSITORY / path).read_bytes(), path).modules if name.startswith("stages.")}


def names_in(source):
    """The targets and tasks that this source names."""
    names = {*target_names(), *task_names()}
    words = set(re.findall(r"[a-z]+", source.lower().replace("core ml", "coreml")))
    found = words & (names - EVERYDAY) | set(re.findall(r"stages[./](?:targets|tasks)[./]([a-z]+)", source))
    for node in ast.walk(ast.parse(source)):
        compared = isinstance(node, ast.Compare) and re.search(r"\b(section|stage|task|type)", ast.unparse(node.left))
        if compared or isinstance(node, ast.Set | ast.MatchValue):
            found |= {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)} & names
    return found


def test_the_host_and_the_shared_code_name_no_target_and_no_task():
    named = {path: names_in((REPOSITORY / path).read_text(encoding="utf-8")) for path in NEUTRAL}
    # COCO's format has a key of this name.
    assert {path: names for path, names in named.items() if names} == {"stages/lib/labels/coco.py": {"segmentation"}}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("HAILO_LEVELS = 1", "hailo"),
        ("title = 'Core ML'", "coreml"),
        ("import stages.targets.cut.build", "cut"),
        ("target.section == 'quantize'", "quantize"),
        ("task.type in ('image',)", "image"),
    ],
)
def test_a_name_is_found_however_it_is_written(source, name):
    assert names_in(source) == {name}


def test_imports_point_one_way():
    for file in (REPOSITORY / "stages").glob("*/**/*.py"):
        path = file.relative_to(REPOSITORY).as_posix()
        _, top, second, *_ = path.split("/")
        allowed = {
            "lib": r"lib",
            "tasks": r"lib|tasks",
            "targets": rf"lib|tasks|targets\.{second}",
            "config": r"lib|config|step$|PROTOCOL|\w+\.settings|"
            r"export\.declaration|(plan|prepare|calibrate|report|verdict)$",
            "export": r"lib|verdict|export",
            "report": r"lib|verdict|report",
            "tools": r"\w+",
        }.get(top, rf"lib|{top}")
        assert {name for name in imported_by(path) if not re.match(rf"stages\.({allowed})\b", name)} == set(), path


def cycle_among(imports):
    """`imports` maps each name to those that it imports. Gives one cycle, or None."""
    try:
        graphlib.TopologicalSorter({name: others - {name} for name, others in imports.items()}).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def module_imports():
    """Of the host and the pipeline, also those inside a function. A package is named by its `__init__`."""
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts): file
        for root, package in ((REPOSITORY, "stages"), (REPOSITORY / "src", "edgekiln"))
        for file in (root / package).rglob("*.py")
    }

    def imported(file):
        for node in ast.walk(ast.parse(file.read_bytes())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                owner = name.rpartition(".")[0]
                candidates = name, f"{name}.__init__", owner, f"{owner}.__init__"
                yield next(filter(files.__contains__, candidates), "")

    return {module: set(imported(file)) - {""} for module, file in files.items()}


def test_no_cycle_runs_between_modules_or_between_folders():
    def folder_of(module):
        """A module at the top, such as `stages.step`, lies above or below the folders, so it stands for itself."""
        return module if module.count(".") == 1 else module.rpartition(".")[0]

    modules, folders = module_imports(), defaultdict(set)
    for module, imported in modules.items():
        folders[folder_of(module)] |= set(map(folder_of, imported))
    assert "stages.lib.graph" in folders["stages.lib.int8"] and "edgekiln.run" in folders["edgekiln.review"]
    assert not [module for module, imported in modules.items() if "stages.step" in imported]
    assert cycle_among(modules) is None
    assert cycle_among(folders) is None
    assert cycle_among({"a": {"b"}, "b": {"c"}, "c": {"a"}})


def test_passes_talk_only_through_typed_notes():
    files = (REPOSITORY / "stages").rglob("*.py")
    assert [file.name for file in files if re.search(rb"\.meta\b", file.read_bytes())] == ["builder.py"]


def test_dvc_yaml_is_what_the_declarations_give():
    assert (REPOSITORY / "dvc.yaml").read_text() == dvc_yaml(), "Run `make docs`."


def test_no_text_of_the_users_is_in_a_command():
    for name, stage in PIPELINE.items():
        assert stage.get("do", stage)["cmd"] == f"edgekiln run {'guard' if name == 'folders' else name}"
        assert re.fullmatch(r"[a-z-]+", name)


def test_the_host_and_configure_load_no_numerical_library():
    code = """
import importlib, pkgutil, sys, edgekiln, stages.config.__main__, stages.tools.schema.dvc_yaml
stages.tools.schema.dvc_yaml.dvc_yaml()
[stages.lib.declare.task.task_class(name) for name in stages.lib.declare.plugins.task_names()]
for module in pkgutil.walk_packages(edgekiln.__path__, "edgekiln."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print(sorted({"numpy", "onnx", "onnxruntime", "torch", "PIL"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY, text=True) == "[]\n"


def test_tests_run_on_the_versions_that_the_toolchain_pins():
    toolchain, tests = (
        set(re.findall(r"^\S+==\S+", (REPOSITORY / lock).read_text(), re.MULTILINE))
        for lock in ("docker/onnx/requirements.txt", "requirements-dev.txt")
    )
    assert toolchain < tests


@pytest.mark.parametrize("lock", sorted(REPOSITORY.glob("docker/*/requirements.txt")), ids=lambda p: p.parent.name)
def test_a_lock_holds_a_hash_for_each_package_and_no_address(lock):
    entries = [line for line in lock.read_text().replace("\\\n", " ").splitlines() if line and line[0] != "#"]
    # Hailo publishes no list of what its 5.x compiler needs, so that lock is made from the user's own wheel.
    assert bool(entries) == (lock.parent.name != "hailo10")
    assert all(re.match(r"\S+==\S+ .*--hash=sha256:", entry) and "://" not in entry for entry in entries)
