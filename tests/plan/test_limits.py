"""Past a limit, a small file that would unpack to gigabytes is refused by a process that could not hold them."""

import io
import os
import resource
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest

from stages.lib.step.job import EXIT_USER_ERROR
from tests.support.models import classifier
from tests.support.project import REPOSITORY

CAP = 1 << 30

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limits")


def capped(project, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "stages.step", *map(str, arguments)],
        cwd=project.root,
        env=os.environ | {"PYTHONPATH": str(REPOSITORY), "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
        capture_output=True,
        text=True,
    )


def png_that_claims(width, height):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(bytes(9999))]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def array_that_claims(shape):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


def test_samples(project, tmp_path):
    images = project.root / project.add_images("data/images", 2)
    (images / "wide.png").write_bytes(png_that_claims(60_000, 60_000))
    (images / "tall.npy").write_bytes(array_that_claims((1 << 20, 1 << 20)))
    with zipfile.ZipFile(images / "packed.npz", "w") as archive:
        archive.writestr("image.npy", array_that_claims((1 << 32,)))
    with (images / "long.jpg").open("wb") as sparse:
        sparse.truncate(3 * CAP)
    model = {"onnx": project.add_model("data/net.onnx", classifier()), "images": "data/images"}
    project.write_params({"models": {"net": model | {"holdout": project.add_images("data/val", 1, seed=1)}}})
    project.run_stages()

    result = capped(project, "stages.plan", "build/config/plan/net.json", tmp_path)
    assert result.returncode == EXIT_USER_ERROR, result.stderr
    for name in ("wide.png", "tall.npy", "packed.npz", "long.jpg"):
        assert "limit" in next(line for line in result.stderr.splitlines() if name in line)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 10}]\n" for i in range(12)), "expands to"),
        ("models: " + "[" * 100_000, "nested more than"),
    ],
    ids=["aliases", "nesting"],
)
def test_params(project, tmp_path, text, expected):
    project.write_params(text)
    (tmp_path / "job.json").write_text('{"stage": "configure", "settings": {"toolchains": {}}}')
    result = capped(project, "stages.config", tmp_path / "job.json", tmp_path)
    assert (result.returncode, expected in result.stderr) == (EXIT_USER_ERROR, True), result.stderr
