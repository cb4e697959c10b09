"""A project that edgekiln 0.1 built, stored without that release's code, which comes from git's history.

`python -m tests.host.released.stored` builds it again with that release, and rewrites project.tar.xz.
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
from edgekiln.packed import ORIGINALS
from edgekiln.project.pipeline import read_pipeline
from tests.host.standin import REPOSITORY
from tests.host.team import at, edit
from tests.support.models import classifier
from tests.support.needs import need

RELEASE = "0ffce1417093f62757880b050148b3a321c575c0"
ARCHIVE = Path(__file__).with_name("project.tar.xz")

EDITED_FILE = "stages/core/errors.py"
EDIT = "def my_digest(path):\n    from stages.core.files import sha256\n\n    return sha256(path)\n\n\n"
EDITED_LOCK = "docker/hailo8/requirements.txt"

PARAMS = """\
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
coreml:
  ios: {model: net}
hailo:
  h8: {model: net, arch: hailo8, optimization_level: 0, sdk: SDK}
gates:
  int8: {sqnr_db: {min: 10}, top1: {max_drop: 50}}
  ios: {cosine: {min: 0.99}}
  h8: {sqnr_db: {min: 10}}
"""


def check_out_release(folder, *paths):
    found = subprocess.run(["git", "archive", RELEASE, *paths], cwd=REPOSITORY, capture_output=True)
    need(found.returncode == 0, "this repository's full git history (`git fetch --unshallow`)")
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=found.stdout, check=True)


def restore(root):
    """As its owner has it on disk, apart from git's own folder and the SDK's wheel."""
    check_out_release(root, "dvc.yaml", "stages", "docker")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as originals:
        originals.comment = b"0.1.0"
        for path, text in read_pipeline(root).items():
            originals.writestr(path, text)
    write_files(root, {ORIGINALS: content.getvalue()})
    _edit_a_stage(root)
    with tarfile.open(ARCHIVE) as archive:
        write_files(root, {entry.name: archive.extractfile(entry).read() for entry in archive})
    project = at(root)
    project.run("git", "init", "-q")
    return project


def _edit_a_stage(root):
    edit(root / EDITED_FILE, "def listing(", f"{EDIT}def listing(")


def _build(folder):
    release, home = folder / "release", at(folder)
    check_out_release(release)
    env = {"PYTHONPATH": str(release / "src"), "EDGEKILN_RUNTIME": "local", "DVC_NO_ANALYTICS": "1"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    home.add_model("net.onnx", classifier())
    home.add_images("photos", 10)
    home.edgekiln("init", "project", "--model", "net.onnx", "--images", "photos", env=env)

    project = at(folder / "project")
    (project.root / "data/labels.csv").write_text("".join(f"{index:04}.png,{index % 5}\n" for index in range(10)))
    wheel = at(release).run(sys.executable, "-m", "tests.hailo.wheel", project.root / "vendor").stdout.strip()
    sdk = project.edgekiln("toolchain", "lock", wheel, env=env).stdout.rpartition("sdk: ")[2].strip()
    project.write_params(PARAMS.replace("SDK", sdk))
    _edit_a_stage(project.root)
    project.repro(env=env)
    return project.root, read_pipeline(release)


def _store(root, released):
    not_stored = (".git/", ".dvc/tmp/", ".dvc/cache/runs/", ".edgekiln/", "stages/", "vendor/", "build/.scratch/")
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for file in sorted(filter(Path.is_file, root.rglob("*"))):
            path, content = file.relative_to(root).as_posix(), file.read_bytes()
            if not path.startswith(not_stored) and content != released.get(path):
                assert str(root.parent).encode() not in content, f"{path} names a folder of this machine"
                entry = tarfile.TarInfo(path)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _store(*_build(Path(temporary)))
