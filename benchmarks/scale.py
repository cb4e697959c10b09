"""Each stage's time and memory at the usual size and at ten times that, on generated models and images."""

import argparse
import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from PIL import Image

from benchmarks.common import Usage, measure, print_table
from tests.support.models import classifier, parse
from tests.support.project import Project

Step = tuple[str, Usage]


def _write_images(folder: Path, count: int) -> None:
    """Bytes after a PNG's end make each file differ, and cost less than encoding it."""
    random = np.random.default_rng(0)
    encoded = []
    for _ in range(16):
        Image.fromarray(random.integers(0, 256, (48, 64, 3), np.uint8)).save(buffer := io.BytesIO(), "PNG")
        encoded.append(buffer.getvalue())
    for index in range(count):
        path = folder / f"{index // 1000}" / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded[index % len(encoded)] + b"%d" % index)


def _deep_network(nodes: int) -> onnx.ModelProto:
    """Residual blocks of four nodes."""
    blocks = nodes // 4
    lines = [
        f"c{i} = Conv(x{i}, w{i})  r{i} = Relu(c{i})  d{i} = Conv(r{i}, v{i})  x{i + 1} = Add(x{i}, d{i})"
        for i in range(blocks)
    ]
    random = np.random.default_rng(0)
    weights = {f"{kind}{i}": random.normal(0, 0.03, (8, 8, 1, 1)).astype("f4") for i in range(blocks) for kind in "wv"}
    signature = f"deep (float[1, 3, 16, 16] image) => (float[1, 8, 16, 16] x{blocks})"
    return parse(f"{signature} {{ x0 = Conv(image, stem) {' '.join(lines)} }}", stem=(8, 3, 1, 1), **weights)


def _run(root: Path, model: onnx.ModelProto, images: int, samples: int, stages: list[str]) -> Iterator[Step]:
    project = Project(root)
    _write_images(root / "data/images", images)
    entry = {"onnx": project.add_model("data/net.onnx", model), "images": "data/images", "samples": samples}
    project.write_params(
        {
            "models": {"net": entry | {"holdout_samples": 100}},
            "cut": {"body": {"model": "net", "cut": {"outputs": "auto"}}},
            "quantize": {"auto": {"model": "net"}, "listed": {"model": "net", "method": "minmax", "keep_float": []}},
        }
    )
    project.run_stages()

    def run_step(step: dict[str, Any], *paths: Path) -> Usage:
        return measure("-m", "stages.step", step["module"], *paths, cwd=root)

    for address in stages:
        [usage] = project.run_stage(address, run_step)
        yield address, usage


def _many_files(root: Path, count: int) -> Iterator[Step]:
    return _run(root, classifier(), count, 256, ["plan@net"])


def _many_samples(root: Path, count: int) -> Iterator[Step]:
    stages = ["plan@net", "prepare@net", "calibrate@net", "quantize@auto"]
    return (step for step in _run(root, classifier(64), count * 5 // 4, count, stages) if step[0] != "prepare@net")


def _many_nodes(root: Path, count: int) -> Iterator[Step]:
    stages = ["plan@net", "prepare@net", "calibrate@net", "cut@body", "quantize@auto"]
    return (step for step in _run(root, _deep_network(count), 20, 16, stages) if step[0] != "plan@net")


def _many_nodes_listed(root: Path, count: int) -> Iterator[Step]:
    stages = ["plan@net", "prepare@net", "calibrate@net", "quantize@listed"]
    return (step for step in _run(root, _deep_network(count), 20, 16, stages) if step[0] == "quantize@listed")


CASES: dict[str, tuple[Callable[[Path, int], Iterator[Step]], int]] = {
    "images in data/": (_many_files, 50_000),
    "samples calibrated": (_many_samples, 10_000),
    "nodes": (_many_nodes, 10_000),
    # Its time grows with the square of the nodes, so 10,000 would outlast all the rest.
    "nodes, for ONNX Runtime's quantizer": (_many_nodes_listed, 2_000),
}


def _large_images(root: Path) -> Iterator[Step]:
    """Six Convs, whose weights take 41 kB and whose tensors take 133 MB each."""
    lines = [f"c{i} = Conv<pads=[1, 1, 1, 1]>(x{i}, w{i})  x{i + 1} = Relu(c{i})" for i in range(6)]
    weights = {f"w{i}": (16 if i < 5 else 3, 16 if i else 3, 3, 3) for i in range(6)}
    signature = "wide (float[1, 3, 1080, 1920] x0) => (float[1, 3, 1080, 1920] x6)"
    model = parse(f"{signature} {{ {' '.join(lines)} }}", **weights)
    stages = ["plan@net", "prepare@net", "calibrate@net", "quantize@auto"]
    return (step for step in _run(root, model, 10, 8, stages) if step[0] != "plan@net")


LARGE_IMAGES = "1920x1080"


def _rows(names: list[str]) -> Iterator[list[str]]:
    for name in names:
        case, large = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            usual, tenfold = (dict(case(Path(folder, str(count)), count)) for count in (large // 10, large))
        for address, before in usual.items():
            after = tenfold[address]
            yield [
                f"{large // 10:,} to {large:,} {name}",
                f"`{address}`",
                f"{before.cpu_seconds:.1f} to {after.cpu_seconds:.1f}",
                f"{after.cpu_seconds / before.cpu_seconds:.1f}",
                f"{before.peak_mb:.0f} to {after.peak_mb:.0f}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*CASES, LARGE_IMAGES], action="append")
    names = parser.parse_args().only or [*CASES, LARGE_IMAGES]
    if rows := list(_rows([name for name in names if name in CASES])):
        print_table(["Ten times the work", "Stage", "CPU seconds", "Ratio", "Peak MB"], rows)
    if LARGE_IMAGES in names:
        with tempfile.TemporaryDirectory() as folder:
            steps = list(_large_images(Path(folder, "large")))
        rows = [[f"`{address}`", f"{usage.cpu_seconds:.0f}", f"{usage.peak_mb:.0f}"] for address, usage in steps]
        print_table([f"Six Convs at {LARGE_IMAGES}, 8 samples", "CPU seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
