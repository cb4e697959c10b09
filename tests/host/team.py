"""A small real project, and the copies and clones that a team would make of it."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import textwrap
from contextlib import chdir, redirect_stderr, redirect_stdout

from edgekiln.cli import main
from edgekiln.files import locked, remove
from tests.support.models import classifier
from tests.support.project import Project

PARAMS = {
    "models": {"net": {"onnx": "data/net.onnx", "images": "data/images", "task": {"type": "classification"}}},
    "cut": {"body": {"model": "net", "cut": {"outputs": ["relu2"]}}},
    "quantize": {"int8": {"model": "net"}},
    "gates": {"int8": {"sqnr_db": {"min": 10}}},
}
LOCAL = {"EDGEKILN_RUNTIME": "local"}


def build_example(root):
    project = Project(root)
    project.add_model("data/net.onnx", classifier())
    project.add_images("data/images", 20)
    project.write_params(PARAMS)
    project.init_dvc()
    project.repro(env=LOCAL)
    project.commit()
    return project


def built_once(tmp_path_factory, build):
    """The project that `build(root)` makes. The first worker of a test run to need it builds it for them all."""
    home = tmp_path_factory.getbasetemp()
    root = (home.parent if "PYTEST_XDIST_WORKER" in os.environ else home) / build.__name__
    with locked(root.with_suffix(".lock"), None):
        if not (params := root.with_suffix(".json")).exists():
            remove(root)
            params.write_text(json.dumps(build(root).params))
    return at(root, json.loads(params.read_text()))


def at(root, params=None):
    """The Project for a folder as it is; the constructor would add files to it."""
    project = Project.__new__(Project)
    project.root, project.params = root, params or {}
    return project


def copy_of(project, root):
    shutil.copytree(project.root, root, symlinks=True)
    return at(root, project.params)


def clone_of(project, root):
    subprocess.run(["git", "clone", "--quiet", project.root, root], check=True)
    return at(root, project.params)


def unbuilt_copy_of(project, root):
    """The sources alone, with no output, lock or cache."""
    copy = clone_of(project, root)
    shutil.copytree(project.root / "data", root / "data")
    (root / "dvc.lock").unlink()
    for folder in ("metrics", "plots"):
        shutil.rmtree(root / folder)
    return copy


def command(folder, *arguments, status=0):
    """What an edgekiln command prints. It runs in this process, which saves importing DVC each time."""
    said = io.StringIO()
    with chdir(folder), redirect_stdout(said), redirect_stderr(said):
        found = main([str(argument) for argument in arguments])
    assert found == status, said.getvalue()
    return said.getvalue()


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def plant(project, code):
    """Adds code that every step runs once it has written its outputs, with `job` defined."""
    call, lines = "        main_of(module)(job)\n", textwrap.indent(textwrap.dedent(code).strip(), " " * 8)
    edit(project.root / "stages/step.py", call, f"{call}{lines}\n")


def hashes(root, *folders):
    files = (path for folder in folders or ["."] for path in (root / folder).rglob("*") if path.is_file())
    return {str(path.relative_to(root)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def promised(root):
    """Everything that must come out the same: all but timings, and the report that shows them."""
    found = hashes(root, "artifacts", "metrics", "plots", "build/models", "build/results")
    # Code that a test has planted changes the jobs' code hashes.
    for job in (root / "build/config").rglob("*.json"):
        found[str(job.relative_to(root))] = json.loads(job.read_bytes()) | {"code": None, "memo": None}
    assert "artifacts/int8/model.onnx" in found
    return {path: digest for path, digest in found.items() if not path.endswith(".speed.json")}


def use_remote(project, url):
    """Quicker than `dvc remote add --default`."""
    (project.root / ".dvc/config").write_text(f"[core]\nremote = team\n['remote \"team\"']\nurl = {url}\n")


def object_of(project, path):
    """Where a cache or a remote keeps this file."""
    md5 = hashlib.md5((project.root / path).read_bytes()).hexdigest()
    return f"files/md5/{md5[:2]}/{md5[2:]}"


def rewrite(path, change):
    """Damages an object of a cache or a remote, and leaves it read-only, which DVC takes as proof that it is whole."""
    content = change(path.read_bytes())
    path.unlink()
    path.write_bytes(content)
    path.chmod(0o444)


def cut_short(path):
    rewrite(path, lambda content: content[:100])


def flip_a_bit(path):
    rewrite(path, lambda content: content[:-20] + bytes([content[-20] ^ 1]) + content[-19:])


def assert_cache_intact(cache):
    objects = [path for path in cache.glob("files/md5/*/*") if not path.name.endswith(".tmp")]
    assert objects
    for path in objects:
        assert hashlib.md5(path.read_bytes()).hexdigest() == path.parent.name + path.name.removesuffix(".dir")
