import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edgekiln.errors import UserError
from edgekiln.toolchain.engine import Engine
from edgekiln.toolchain.image import ensure_image
from edgekiln.toolchain.sandbox import MAX_MOUNTS, read_only_mounts
from edgekiln.toolchain.spec import Toolchain
from tests.host.standin import REPOSITORY, StandIn
from tests.host.stranger import stranger
from tests.support.models import classifier
from tests.support.needs import need

LOOK_AROUND = """
    def refused(path):
        try:
            open(path, "a").close()
        except OSError:
            return True
        return False

    paths = ["new", "data/in.txt", "data/new", "stages/new.py", "docker/new", "build/new", "artifacts/a/result",
             "metrics/new", "/new", "/opt/env/new"]
    status = dict(line.split(":\\t", 1) for line in Path("/proc/self/status").read_text().splitlines())
    (out / "result").write_text(json.dumps({
        "writable": [path for path in paths if not refused(path)],
        "visible": sorted(os.listdir()),
        "interfaces": [line.split(":")[0].strip() for line in Path("/proc/net/dev").read_text().splitlines()[2:]],
        "capabilities": int(status["CapEff"], 16) | int(status["CapBnd"], 16),
        "can_gain_privileges": status["NoNewPrivs"] != "1",
        "machine": os.uname().machine,
    }))
"""


def assert_sandboxed(project):
    for path in ("data/in.txt", "artifacts/a/result", "metrics/a.json", ".env", ".dvc/config.local", ".git/config"):
        project.write(path, "secret")
    project.stage(LOOK_AROUND)
    project.run()
    assert json.loads(project.output()) == {
        "writable": [],
        "visible": ["artifacts", "build", "data", "docker", "metrics", "stages"],
        "interfaces": ["lo"],
        "capabilities": 0,
        "can_gain_privileges": False,
        "machine": "x86_64",
    }


@pytest.mark.docker
def test_a_stage_cannot_write_to_the_project_or_reach_a_network_or_a_credential(contained):
    assert_sandboxed(contained)


@pytest.mark.slow
def test_podman_gives_the_same_sandbox(tmp_path):
    need(shutil.which("podman"), "podman")
    assert_sandboxed(StandIn(tmp_path / "a b,c:d", "podman"))


@pytest.mark.docker
def test_outputs_belong_to_a_caller_who_is_not_root(contained):
    contained.stage("import getpass; (Path.home() / '.rc').touch(); (out / 'result').write_text(getpass.getuser())")
    contained.run()
    with stranger(contained.root) as (root, uid, run):
        for _ in range(2):
            run("edgekiln", "run", "make", "a")
        assert {path.lstat().st_uid for path in root.rglob("*")} == {uid}
        assert (root / "artifacts/a/result").read_text() == "edgekiln"


@pytest.mark.docker
def test_links_are_followed_read_only_and_nothing_beside_them_is_seen(contained, tmp_path):
    cached = tmp_path / "cache, outside/files/md5/ab" / ("c" * 30)
    for path in (cached, tmp_path / "mine/one.txt", tmp_path / "mine/private.txt", tmp_path / "set/two.txt"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name[:3])
    (tmp_path / "disk").mkdir()
    (contained.root / "data").symlink_to(tmp_path / "disk")
    links = {"cached": cached, "relative": "../mine/one.txt", "folder": tmp_path / "set", "dangling": "/nowhere"}
    for name, target in links.items():
        (contained.root / "data" / name).symlink_to(target)
    contained.stage("""
        files = [Path("data", name) for name in ("cached", "relative", "folder/two.txt")]
        assert not any(os.access(file, os.W_OK) for file in files)
        assert os.listdir(files[1].resolve().parent) == ["one.txt"]
        (out / "result").write_text(" ".join(file.read_text() for file in files))
    """)
    contained.run()
    assert contained.output() == "ccc one two"


def test_onnx_runtime_keeps_no_telemetry(tmp_path):
    """With it on, loading a model leaves a device id and a queue of events in the home folder."""
    script = "import sys, stages, onnxruntime; onnxruntime.InferenceSession(sys.stdin.buffer.read())"
    model = classifier().SerializeToString()
    subprocess.run([sys.executable, "-c", script], input=model, cwd=REPOSITORY, env={"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.iterdir()) == []


def test_thousands_of_links_need_few_mounts(local, tmp_path):
    (tmp_path / "photos").mkdir()
    local.write("data/keep", "")
    for index in range(MAX_MOUNTS + 1):
        (tmp_path / f"photos/{index}.jpg").touch()
        (local.root / f"data/{index}.jpg").symlink_to(tmp_path / f"photos/{index}.jpg")
    outside = {inside: host for inside, host in read_only_mounts(local.root).items() if "/project/" not in inside}
    assert outside == {str(tmp_path / "photos"): str((tmp_path / "photos").resolve())}


@pytest.mark.parametrize("target", ["..", "../.dvc", "../.dvc/config.local", "../.git/config", "../.env", "~"])
def test_a_link_never_brings_credentials_in(local, target, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path.home().mkdir()
    for path in (".dvc/config.local", ".git/config", ".env", "data/keep"):
        local.write(path, "")
    (local.root / "data/link").symlink_to(Path(target).expanduser())
    with pytest.raises(UserError, match="credentials"):
        read_only_mounts(local.root)


@pytest.mark.docker
def test_the_real_image_has_the_locked_packages_compiled():
    toolchain = Toolchain.named(REPOSITORY, "onnx")
    ensure_image(Engine("docker"), toolchain)
    script = "import os, cv2, onnxruntime; print(onnxruntime.__version__, os.path.exists(onnxruntime.__cached__))"
    command = ["docker", "run", "--rm", "--network=none", "--read-only", toolchain.tag, "python", "-c", script]
    version, compiled = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert f"onnxruntime=={version} " in (toolchain.folder / "requirements.txt").read_text()
    assert compiled == "True"
