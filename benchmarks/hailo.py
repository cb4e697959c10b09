"""Memory that handing a calibration set to Hailo's compiler takes on our side, beside stacking it in an array.

The SDK is the tests' stand-in, so its own memory is left out: its step is measured up to the call of `optimize`.
"""

import argparse
import json
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.common import REPOSITORY, measure, print_table

SIDE = 640
LIMIT_MB = 1000

SET_UP = """
import sys
import numpy as np
from PIL import Image
from tests.hailo.harness import STAGES
from tests.support.models import parse
from tests.support.project import Project

project, count, side = Project(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
graph = f"g (float[1, 3, {side}, {side}] x) => (float[1, 4, {side // 8}, {side // 8}] y)"
project.add_model("data/m.onnx", parse(graph + "{ y = Conv <strides = [8, 8]> (x, w) }", w=(4, 3, 8, 8)))
(project.root / "data/images").mkdir()
for index, coarse in enumerate(np.random.default_rng(0).integers(0, 256, (count, 12, 16, 3), np.uint8)):
    Image.fromarray(coarse).resize((640, 480)).save(project.root / f"data/images/{index}.jpg")
model = {"onnx": "data/m.onnx", "images": "data/images", "holdout": "data/images", "samples": count}
hailo = {"model": "m", "arch": "hailo8", "normalize_on_chip": sys.argv[4] == "True"}
project.write_params({"models": {"m": model | {"holdout_samples": 1}}, "hailo": {"t": hailo}})
project.run_stages(*STAGES[:3])
"""

WITH_STANDIN = f"import sys; sys.path.insert(0, {str(REPOSITORY / 'tests/hailo/standin')!r})\n"
OPTIMIZE = "from stages.step import run_step; run_step('stages.targets.hailo.optimize', *sys.argv[1:])"

IN_ONE_ARRAY = """
import sys
from pathlib import Path
import numpy as np
from PIL import Image

files, side = sorted(Path("data/images").iterdir()), int(sys.argv[1])
samples = np.empty((len(files), side, side, 3), np.float32)
for index, file in enumerate(files):
    samples[index] = Image.open(file).resize((side, side), Image.Resampling.BILINEAR)
"""


def hand_over(count: int, on_chip: bool) -> tuple[float, float, float, float]:
    """Megabytes: the peak of each of our two steps, the file between them, and the peer's peak."""
    with tempfile.TemporaryDirectory() as folder:
        project, scratch = Path(folder, "project"), Path(folder, "scratch")
        measure("-c", WITH_STANDIN + SET_UP, project, str(count), str(SIDE), str(on_chip))
        job = "build/config/hailo-optimize/t.json"
        writing = measure("-m", "stages.step", "stages.targets.hailo.feed_calibration", job, scratch, cwd=project)
        measure("-c", WITH_STANDIN + OPTIMIZE, job, scratch, cwd=project)
        with zipfile.ZipFile(scratch / "out/build/hailo/t/optimize/model.har") as har:
            seen = json.loads(har.read("record.json"))["calibration"]
        if (seen["count"], seen["mapped"]) != (count, True):
            sys.exit(f"the SDK did not get {count} mapped samples: {seen}")
        on_disk = (scratch / "work/input-0.npy").stat().st_size / 2**20
        peer = measure("-c", IN_ONE_ARRAY, str(SIDE), cwd=project)
    return writing.peak_mb, seen["peak_kilobytes_before"] / 1024, on_disk, peer.peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1024)
    count = parser.parse_args().images

    rows, worst = [], 0.0
    for images, on_chip in ((count // 8, True), (count, True), (count, False)):
        writing, handing, on_disk, peer = hand_over(images, on_chip)
        ours = max(writing, handing)
        worst = max(worst, ours)
        sizes = (f"{size:,.0f}" for size in (writing, handing, on_disk, peer))
        rows.append([f"{images:,}", str(on_chip).lower(), *sizes, f"{ours / peer:.3f}"])
    steps = ["Preprocessing, MB", "Up to `optimize`, MB"]
    print_table(["Images", "`normalize_on_chip`", *steps, "Scratch, MB", "One float32 array, MB", "Ratio"], rows)
    if worst >= LIMIT_MB:
        sys.exit(f"the peak, {worst:.0f} MB, is not under {LIMIT_MB}")


if __name__ == "__main__":
    main()
