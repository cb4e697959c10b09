"""Our calibrator beside ONNX Runtime's, on the same images, through the same loader, each in a process of its own."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.common import measure, print_table
from stages.lib.graph import io
from stages.lib.graph.calibrator import Calibrator
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.samples.samples import Samples
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map

MODEL = "yolov5n_raw_416"
GRAPH = Path("build/models/net/graph/model.onnx")


def _samples(count: int) -> Samples:
    """The zoo has 309 images, so larger counts go round again."""
    samples = Samples.of(Job.load(Path("build/config/calibrate/net.json"), Path()), "calibration")
    samples.entries = [samples.entries[index % len(samples)] for index in range(count)]
    return samples


def _ours(feeds: Iterator[Arrays]) -> None:
    Calibrator(io.load(GRAPH)).gather(feeds)


def _floor(feeds: Iterator[Arrays], optimize: bool = True) -> None:
    for _ in ordered_map(Session(GRAPH, optimize=optimize).run, feeds):
        pass


def _theirs(method: str) -> Callable[[Iterator[Arrays]], None]:
    def calibrate(feeds: Iterator[Arrays]) -> None:
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> Arrays | None:
                return next(feeds, None)

        calibrator = quantization.create_calibrator(GRAPH, calibrate_method=quantization.CalibrationMethod[method])
        calibrator.collect_data(Reader())
        calibrator.compute_data()

    return calibrate


CONTENDERS: dict[str, Callable[[Iterator[Arrays]], None]] = {
    "edgekiln, for all four methods": _ours,
    "ONNX Runtime MinMax": _theirs("MinMax"),
    "ONNX Runtime Percentile": _theirs("Percentile"),
    "plain float inference (the floor)": _floor,
    "the same on unfused kernels": partial(_floor, optimize=False),
}


def _compare(images: int, repeats: int) -> None:
    from tests.support.project import Project
    from tests.support.zoo import add_zoo_model

    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder, "project"))
        model = add_zoo_model(project, MODEL, samples="all", holdout_samples=1, labels=None)
        project.write_params({"models": {"net": model}, "quantize": {"int8": {"model": "net", "method": "minmax"}}})
        project.run_stages("plan@net", "prepare@net")

        def run(name: str, count: int) -> tuple[float, float]:
            usage = measure("-m", "benchmarks.calibration", "--only", name, "--images", str(count), cwd=project.root)
            return float(usage.output.split()[-1]), usage.peak_mb

        rounds = [{name: run(name, images) for name in CONTENDERS} for _ in range(repeats)]
        ours = next(iter(CONTENDERS))
        peaks = [run(ours, count)[1] for count in (300, 3000)]

    seconds = {name: statistics.median(found[name][0] for found in rounds) for name in CONTENDERS}
    rows = [
        (name, f"{seconds[name]:.1f}", f"{seconds[ours] / seconds[name]:.2f}", f"{rounds[0][name][1]:.0f}")
        for name in CONTENDERS
    ]
    print_table([f"{MODEL}, {images} images", "Seconds", "Ours as a share of it", "Peak MB"], rows)
    print(f"Our peak: {peaks[0]:.0f} MB at 300 images, {peaks[1]:.0f} MB at 3,000 ({peaks[1] / peaks[0] - 1:+.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        samples, started = _samples(arguments.images), time.perf_counter()
        CONTENDERS[arguments.only](sample.feeds for sample in samples)
        print(time.perf_counter() - started)
    else:
        _compare(arguments.images, arguments.repeats)


if __name__ == "__main__":
    main()
