"""The default INT8 recipe in all three runtimes, each beside that runtime's own quantizer: score and speed."""

import argparse
import statistics
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

from benchmarks.common import print_table
from benchmarks.int8 import peers
from benchmarks.int8.contest import METRICS, SCORED, Contest, Row
from benchmarks.int8.plot import draw
from benchmarks.int8.runtimes import TITLES, peers_python
from stages.lib.step.parallel import worker_count

Results = Mapping[str, dict[str, Row]]
FOR_MEMORY, NOT_IN_ZOO = "dinov2_small", "efficientnet_b0"


def _with_mean_of_seeds(found: dict[str, Row]) -> dict[str, Row]:
    seeds = [row["score"] for name, row in found.items() if name == "quantize" or name.startswith("seed")]
    return found | {"quantize": found["quantize"] | {"score": statistics.mean(seeds)}}


def _print_scores(results: Results) -> None:
    columns = [name for section in TITLES for name in (section, peers.TITLES[section])]
    rows = [
        [name, f"`{METRICS[name]}`", f"{found['float']['score']:.2f}" if name in SCORED else ""]
        + [f"{row['score']:.2f} / {row['speed']:.2f}" if (row := found.get(each)) else "fails" for each in columns]
        for name, found in results.items()
    ]
    print("\nScore / speed as a multiple of float in the same runtime.\n")
    print_table(["Model", "Metric", "Float", *(TITLES.get(each, each) for each in columns)], rows)
    summary = []
    for section, peer in peers.TITLES.items():
        ours = {name: found[section] for name, found in results.items() if section in found}
        losses = [100 * (1 - ours[name]["score"] / results[name]["float"]["score"]) for name in ours if name in SCORED]
        ratios = [row["speed"] / results[name][peer]["speed"] for name, row in ours.items() if peer in results[name]]
        figures = statistics.mean(losses or [0]), max(losses, default=0), statistics.geometric_mean(ratios), min(ratios)
        summary.append([TITLES[section], *(f"{each:.2f}" for each in figures)])
    print()
    print_table(["Runtime", "Mean loss, %", "Largest", "Speed over the peer's, geometric mean", "Least"], summary)


def _print_speeds(results: Results) -> None:
    speeds = {each: {name: found[each]["speed"] for name, found in results.items() if each in found} for each in TITLES}
    rows = [[name, *(f"{each[name]:.2f}" if name in each else "fails" for each in speeds.values())] for name in results]
    for label, figure in (("Median", statistics.median), ("Least", min)):
        rows.append([label, *(f"{figure(each.values()):.2f}" for each in speeds.values())])
    print("\nSpeed as a multiple of float in the same runtime.\n")
    print_table(["Architecture", *TITLES.values()], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", help="names from the zoo or from --folder; all by default")
    parser.add_argument(
        "--folder",
        type=Path,
        help=f"more ONNX files that take ImageNet's preprocessing. {NOT_IN_ZOO} is scored, {FOR_MEMORY} gives the peak "
        "memory, and the others are only timed",
    )
    parser.add_argument("--seeds", type=int, default=3, help="calibration seeds for ONNX; all others take the first")
    parser.add_argument("--samples", type=int, default=64, help="calibration images, the same for all")
    parser.add_argument("--work", type=Path, help="keep builds and figures here, and reuse those that it holds")
    parser.add_argument("--plot", type=Path, help="draw loss against speed")
    arguments = parser.parse_args()
    folder = arguments.folder and arguments.folder.resolve()
    files = sorted(path.stem for path in folder.glob("*.onnx")) if folder else []
    names = arguments.models or [*dict.fromkeys([*(n for n in METRICS if n != NOT_IN_ZOO or n in files), *files])]
    peers_python()
    with tempfile.TemporaryDirectory() as temporary:
        heavy = Contest(
            (arguments.work or Path(temporary)).resolve(), FOR_MEMORY, folder, arguments.samples, arguments.seeds
        )
        contests = [replace(heavy, name=name) for name in names if name != FOR_MEMORY]
        with ProcessPoolExecutor(worker_count(), get_context("spawn"), max_tasks_per_child=1) as pool:
            list(pool.map(Contest.build, contests))
        for contest in contests:
            contest.time()
        scored = {each.name: _with_mean_of_seeds(each.results) for each in contests if each.name in METRICS}
        if scored:
            _print_scores(scored)
        if timed := {each.name: each.results for each in contests if each.name not in METRICS}:
            _print_speeds(timed)
        if FOR_MEMORY in names:
            print(f"\nPeak memory of `quantize` for {FOR_MEMORY}: {heavy.peak_mb():.0f} MB")
    if arguments.plot:
        draw({name: found for name, found in scored.items() if name in SCORED}, arguments.plot)


if __name__ == "__main__":
    main()
