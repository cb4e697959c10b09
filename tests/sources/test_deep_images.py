"""Images of over 8 bits keep their precision on the way to the model."""

import cv2
import numpy as np
import pytest
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.samples.samples import Samples
from stages.lib.step.job import Job
from tests.support.models import parse

COUNTS = np.random.default_rng(0).integers(7300, 7700, (8, 8)).astype("u2")
SAVERS = {
    "16.png": lambda file: Image.fromarray(COUNTS).save(file),
    "rgb.png": lambda file: cv2.imwrite(file, np.dstack([COUNTS] * 3)),
    "16.tif": lambda file: Image.fromarray(COUNTS.astype(">u2")).save(file),
    "rgb.tif": lambda file: cv2.imwrite(file, np.dstack([COUNTS] * 3)),
    "16.pgm": lambda file: cv2.imwrite(file, COUNTS),
    "rgb.ppm": lambda file: cv2.imwrite(file, np.dstack([COUNTS] * 3)),
    "float.tif": lambda file: Image.fromarray((COUNTS / 65535).astype("f4")).save(file),
}


@pytest.fixture
def fed(project, monkeypatch):
    monkeypatch.chdir(project.root)
    (project.root / "data/val").mkdir()

    def run(side=8, **preprocess):
        model = parse(f"g (float[1, 1, {side}, {side}] x) => (float[1, 1, {side}, {side}] y) {{ y = Neg(x) }}")
        entry = {"onnx": project.add_model("data/m.onnx", model), "holdout": "data/val"}
        entry["preprocess"] = {"color": "gray"} | preprocess
        project.write_params({"models": {"m": entry}, "quantize": {"t": {"model": "m", "mode": "fp16"}}})
        project.run_stages("plan@m", "prepare@m")
        job = Job.load(project.root / "build/config/evaluate/t.json", project.root.parent)
        return Samples.of(job, "holdout").load(0).feeds["x"][0, 0]

    return run


@pytest.mark.parametrize("name", SAVERS)
def test_every_count_reaches_the_model(fed, name):
    SAVERS[name](f"data/val/{name}")
    np.testing.assert_allclose(fed() * 65535, COUNTS, atol=0.05)


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("interpolation", ["area", "pil-bilinear"])
def test_no_resize_rounds_them(fed, resize, interpolation):
    SAVERS["16.png"]("data/val/a.png")
    counts = fed(4, resize=resize, interpolation=interpolation, white=255, std=1)
    assert abs(counts.mean() - COUNTS.mean()) < 15 and len(np.unique(counts)) > 12


def test_floats_on_unlike_scales_need_their_white_stated(fed):
    for name, scale in (("dark", 1e-4), ("bright", 1)):
        Image.fromarray((COUNTS * scale).astype("f4")).save(f"data/val/{name}.tif")
    with pytest.raises(UserError, match=r"dark\.tif and .*bright\.tif.*`preprocess\.white`"):
        fed()
    assert fed(white=8000).max() < 1
