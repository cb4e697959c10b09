"""Plots label-free measures of rounding noise against the true loss of score, and fits the recipe's yardstick.

Each scored model is quantized with several choices of float layers, and with no repair. A small holdout cannot show a
loss under about 1%, so most choices also widen every range, which adds noise of the same kind. One narrows them,
which clips. The measures come from the simulation on calibration samples, and the loss from the file on the holdout.
"""

import argparse
import contextlib
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import print_table
from benchmarks.int8.contest import SCORED, model_entry, scores
from benchmarks.int8.plot import GREY, loss_axis, save
from stages.lib.convert.reference import cut_model
from stages.lib.graph import layers
from stages.lib.graph.nodes import name_of
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.runtime import Session
from stages.lib.int8 import yardstick
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.check import Check
from stages.lib.int8.draft import Draft, Floats
from stages.lib.int8.quantize import drafted
from stages.lib.int8.ranges import Range
from stages.lib.int8.recipe import Recipe
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import worker_count
from stages.targets.quantize.backend import ONNX_RUNTIME
from tests.support.project import Project

# The stretch of the layers that runs in integers, and how many times as wide the ranges are.
TRIALS = ((0, 1, 1), (0, 1, 2), (0.2, 1, 1), (0.2, 1, 2.5), (0.6, 1, 4), (0.2, 0.6, 4), (0.2, 1, 0.7))
MEASURES = {
    "plain": "Noise over each channel's variance",
    "values": "Noise over jitter, in the values",
    "contrasts": "Noise over jitter, in contrasts",
    "agreement": "100 - agreement, which needs a task",
}
# A model that has lost more than this percent says nothing of where the limit lies.
RUINED = 50

Point = dict[str, float]


def _widened(draft: Draft, times: float, value: object) -> Range:
    low, high = Draft._range_of(draft, value)  # type: ignore[arg-type]
    return low * times, high * times


def trials(work: Path, folder: Path | None, name: str) -> list[Point]:
    if (file := work / f"{name}.json").exists():
        return read_json(file)
    project, points, runs = Project(work / name), [], {}
    model = model_entry(project, name, folder, samples=64)
    project.write_params({"models": {"m": model}, "quantize": {"q": {"model": "m"}}})
    project.run_stages("plan@m", "prepare@m", "calibrate@m")
    with contextlib.chdir(project.root):
        job, scoring = (Job.load(Path(f"build/config/{stage}/q.json"), work) for stage in ("quantize", "evaluate"))
        parts = cut_model(Prepared.load(job.graph_folder), None)
        draft = drafted(parts.body, Recipe(), calibration := Calibration.of(job, parts), ONNX_RUNTIME)
        checking = partial(Check, draft.model, calibration, calibration.held_back(draft.model))
        check, without_contrasts = checking(), mock.patch.object(yardstick, "NEIGHBOUR", 0.0)
        with without_contrasts:
            rival = checking()
        nodes = [*map(name_of, draft.model.graph)]
        starts = [*(index for index, node in enumerate(draft.model.graph) if layers.has_weights(node)), len(nodes)]
        for index, (start, end, times) in enumerate(TRIALS):
            first, last = (starts[round(share * (len(starts) - 1))] for share in (start, end))
            floats = Floats(frozenset([*nodes[: first if start else 0], *nodes[last:], f"trial {index}"]))
            with mock.patch.object(draft, "_range_of", partial(_widened, draft, times)):
                simulation, runs[str(index)] = draft.simulation(floats), Session(draft.finished(floats)).run
            outcome = check.run(simulation)
            with without_contrasts:
                in_values = rival.run(simulation).noise * rival.yardstick.loss_per_noise
            in_jitters = (
                np.array([in_values, outcome.noise * check.yardstick.loss_per_noise]) / yardstick.LOSS_AT_JITTER
            )
            figures = outcome.plain_noise, *in_jitters, max(100 - outcome.metrics["agreement"], 1)
            points.append(dict(zip(MEASURES, map(float, figures), strict=True)))
        found = scores(scoring, runs | {"float": Session(parts.body).run}, SCORED[name])
    write_json(file, [point | {"loss": 100 * (1 - found[str(i)] / found["float"])} for i, point in enumerate(points)])
    return read_json(file)


def fit(measures: np.ndarray, losses: np.ndarray) -> tuple[float, float]:
    """The slope of a line through zero, and the error that it leaves. Both are on the plot's own scale of loss."""
    slopes = np.geomspace(0.01, 1000, 2000)[:, None]
    errors = np.sqrt(
        np.mean((np.arcsinh(np.minimum(slopes * measures, 100) / 2) - np.arcsinh(losses / 2)) ** 2, axis=1)
    )
    return float(slopes[errors.argmin(), 0]), float(errors.min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SCORED, default=[n for n in SCORED if n != "efficientnet_b0"])
    parser.add_argument("--folder", type=Path, help="it holds the ONNX files that are not in the zoo")
    parser.add_argument("--work", type=Path, help="keep figures here, and reuse those that it holds")
    parser.add_argument("--plot", type=Path, help="draw each measure against the loss")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, ProcessPoolExecutor(worker_count(), get_context("spawn")) as pool:
        measuring = partial(trials, (arguments.work or Path(temporary)).resolve(), arguments.folder)
        by_model = [
            [each for each in points if each["loss"] < RUINED] for points in pool.map(measuring, arguments.models)
        ]
    losses, rows = np.array([point["loss"] for points in by_model for point in points]), []
    figure = Figure(figsize=(13, 4), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, len(MEASURES), sharey=True), MEASURES.items(), strict=True):
        measures = np.array([point[key] for points in by_model for point in points])
        slope, error = fit(measures, losses)
        ranks = statistics.correlation(*(each.argsort().argsort().tolist() for each in (measures, losses)))
        rows.append([title, f"{ranks:.2f}", f"{error:.2f}", f"{slope:.3g}"])
        for index, points in enumerate(by_model):
            axes.plot(
                [each[key] for each in points], [each["loss"] for each in points], "os"[index // 10], markersize=4
            )
        line = np.geomspace(measures.min(), measures.max(), 100)
        axes.plot(line, slope * line, color=GREY)
        axes.set(xscale="log", xlabel=title, title=f"rank correlation {ranks:.2f}, error {error:.2f}")
        loss_axis(axes)
    print(f"{len(losses)} trials of {sum(map(bool, by_model))} models\n")
    print_table(
        ["Measure", "Rank correlation with the loss", "Error of the fit", "Percent lost at a measure of 1"], rows
    )
    if arguments.plot:
        save(figure, arguments.plot)


if __name__ == "__main__":
    main()
