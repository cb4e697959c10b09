"""Projects that earlier releases built, stored without those releases' code, which comes from git's history.

`python -m tests.host.released.stored VERSION` builds one again with that release, and rewrites VERSION.tar.xz.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from edgekiln.files import write_files
from edgekiln.packed import ARCHIVE, ORIGINALS
from edgekiln.project.workflow import WORKFLOW
from tests.host.standin import REPOSITORY
from tests.host.team import at, edit
from tests.support.models import classifier
from tests.support.needs import need

RELEASES = {
    "0.1.0": "0ffce1417093f62757880b050148b3a321c575c0",
    "0.2.0": "e6f1bd0188cbac678253de24777bf75238a72cf5",
}

# Only the first release gave a project its own stages/. In the second the code is packed.
FIRST = "0.1.0"
EDITED_FILE = "stages/core/errors.py"
EDIT = "def my_digest(path):\n    from stages.core.files import sha256\n\n    return sha256(path)\n\n\n"
EDITED_LOCK = "docker/hailo8/requirements.txt"
OWN_STAGE = """
  # Mine.
  pack:
    cmd: cp artifacts/int8/model.onnx app.onnx
    deps: [artifacts/int8]
    outs: [app.onnx]
"""

MODELS = """\
models:
  net:
    onnx: data/models/net.onnx
    images: data/images
    labels: data/labels.csv
    samples: 8
    preprocess: {resize: stretch, mean: 0, std: 255}
    task: {type: classification}
cut:
  body: {model: net, cut: {outputs: [relu2]}}
quantize:
  int8: {model: net, method: minmax}
"""
TARGETS = {
    "0.1.0": """\
coreml:
  ios: {model: net}
hailo:
  h8: {model: net, arch: hailo8, optimization_level: 0, sdk: SDK}
gates:
  int8: {sqnr_db: {min: 10}, top1: {max_drop: 50}}
  ios: {cosine: {min: 0.99}}
  h8: {sqnr_db: {min: 10}}
""",
    "0.2.0": """\
litert:
  android: {model: net, precision: fp16}
openvino:
  nuc: {model: net, precision: fp16}
export:
  int8: {}
gates:
  int8: {sqnr_db: {min: 10}, top1: {max_drop: 50}}
""",
}


def released_files(version, *paths):
    found = subprocess.run(["git", "archive", RELEASES[version], *paths], cwd=REPOSITORY, capture_output=True)
    need(found.returncode == 0, "this repository's full git history (`git fetch --unshallow`)")
    with tarfile.open(fileobj=io.BytesIO(found.stdout)) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}


def restore(version, root):
    """As its owner has it on disk, and committed, apart from the SDK's wheel."""
    write_files(root, _from_release(version))
    with tarfile.open(_stored(version)) as archive:
        archive.extractall(root, filter="data")
    if version == FIRST:
        _edit_a_stage(root)
        [workflow] = released_files(version, "src/edgekiln/templates/workflow.yml").values()
        write_files(root, {WORKFLOW: workflow})
        _add_the_users_own(root)
    project = at(root)
    project.run("git", "init", "-q", "-b", "main")
    project.commit()
    return project


def _stored(version):
    return Path(__file__).with_name(f"{version}.tar.xz")


def _from_release(version):
    """The files that `init` copies from the release."""
    pipeline, content = released_files(version, "dvc.yaml", "stages", "docker"), io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = version.encode()
        for path in sorted(pipeline):
            archive.writestr(zipfile.ZipInfo(path), pipeline[path])
    if version == FIRST:
        return pipeline | {ORIGINALS: content.getvalue()}
    return {path: text for path, text in pipeline.items() if path.startswith("docker/")} | {ARCHIVE: content.getvalue()}


def _edit_a_stage(root):
    edit(root / EDITED_FILE, "def listing(", f"{EDIT}def listing(")


def _add_the_users_own(root):
    edit(root / "dvc.yaml", "\n  report:", f"{OWN_STAGE}\n  report:")
    edit(root / WORKFLOW, "ubuntu-24.04", "self-hosted")


def _build(version, folder):
    release, home = folder / "release", at(folder)
    write_files(release, released_files(version))
    # The release takes its version from the metadata that is first on the path.
    write_files(
        release, {f"src/edgekiln-{version}.dist-info/METADATA": f"Name: edgekiln\nVersion: {version}\n".encode()}
    )
    env = {"PYTHONPATH": str(release / "src"), "EDGEKILN_RUNTIME": "local", "DVC_NO_ANALYTICS": "1"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    home.add_model("net.onnx", classifier())
    home.add_images("photos", 10)
    github = [] if version == FIRST else ["--github"]
    home.edgekiln("init", "project", "--model", "net.onnx", "--images", "photos", *github, env=env)

    project, params = at(folder / "project"), MODELS + TARGETS[version]
    (project.root / "data/labels.csv").write_text("".join(f"{index:04}.png,{index % 5}\n" for index in range(10)))
    if version == FIRST:
        wheel = at(release).run(sys.executable, "-m", "tests.hailo.wheel", project.root / "vendor").stdout.strip()
        sdk = project.edgekiln("toolchain", "lock", wheel, env=env).stdout.rpartition("sdk: ")[2].strip()
        params = params.replace("SDK", sdk)
        _edit_a_stage(project.root)
    else:
        _add_the_users_own(project.root)
    project.write_params(params)
    project.repro(env=env)
    return project.root


def _store(version, root):
    not_stored = (".git/", ".dvc/tmp/", ".dvc/cache/runs/", "stages/", "vendor/", "build/.scratch/", ORIGINALS)
    released = _from_release(version)
    assert version == FIRST or (root / ARCHIVE).read_bytes() == released[ARCHIVE]
    with tarfile.open(_stored(version), "w:xz") as archive:
        for file in sorted(root.rglob("*")):
            entry = tarfile.TarInfo(file.relative_to(root).as_posix())
            if entry.name.startswith(not_stored):
                continue
            if file.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, str(file.readlink())
                archive.addfile(entry)
            elif file.is_file() and (content := file.read_bytes()) != released.get(entry.name):
                assert str(root.parent).encode() not in content, f"{entry.name} names a folder of this machine"
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _store(sys.argv[1], _build(sys.argv[1], Path(temporary)))
