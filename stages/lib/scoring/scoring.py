"""Scores an artifact on the holdout, and writes its metrics, its plots, and the details that the report shows."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import onnx_ir as ir

from stages.lib.declare.metrics import DIFFERENCES
from stages.lib.declare.notices import Doubt, score_notices
from stages.lib.declare.plugins import task_module
from stages.lib.graph.io import load
from stages.lib.samples.samples import Sample, Samples
from stages.lib.scoring.baseline import Baseline
from stages.lib.scoring.comparison import Comparison, Measurement
from stages.lib.scoring.feeding import feeding_faults
from stages.lib.scoring.identity import identity
from stages.lib.scoring.outputs import Arrays
from stages.lib.scoring.own_metrics import Figures, OwnMetrics
from stages.lib.scoring.pictures import input_picture
from stages.lib.scoring.scorer import refuse_misfit
from stages.lib.step.console import progress, say, warn
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map

WORST_SHOWN = 4
INPUTS_SHOWN = 6
ROW_PICKERS = {"TopK", "NonMaxSuppression"}


def score(
    job: Job,
    samples: Samples,
    run_artifact: Callable[[Sample], Arrays],
    *,
    size_bytes: int,
    extra: dict[str, Any] | None = None,
    doubts: Sequence[Doubt] = (),
) -> None:
    """`run_artifact` gives the source's outputs, and is called from several threads. `extra` joins the metrics."""
    source = load(job.graph_folder / "model.onnx")
    comparison = Comparison(job.task, samples, labelled=True, picks_rows=has_row_picker(source))
    faults = [] if samples.synthetic else list(feeding_faults(source, samples))
    del source
    baseline, own = Baseline(job, samples), OwnMetrics(comparison.scorer.setup)

    def measure(index: int) -> tuple[Measurement, Figures]:
        sample, reference = baseline.load(index)
        outputs = run_artifact(sample)
        return comparison.measure(sample, reference, outputs), own.measure(sample, reference, outputs)

    def harm(measured: Measurement) -> tuple[float, float]:
        return round(comparison.scorer.loss(measured.by_task), 3), -round(measured.sqnr_db or 0, 1)

    worst: list[tuple[tuple[float, float], Measurement]] = []
    inputs = []
    for measured, figures in progress(ordered_map(measure, range(len(samples))), len(samples), f"scoring {job.name}"):
        comparison.record(measured)
        own.record(figures)
        worst = sorted([*worst, (harm(measured), measured)], key=lambda pair: pair[0], reverse=True)[:WORST_SHOWN]
        if comparison.count <= INPUTS_SHOWN and (shown := _shown(measured.sample, samples)):
            inputs.append(shown)

    doubts = [*doubts, *_doubts(job, samples, comparison, faults)]
    metrics = {"size_bytes": size_bytes, **comparison.metrics(), **(extra or {})}
    own_figures = own.metrics([*metrics, *(metric.name for metric in job.task.metrics)])
    metrics |= own_figures
    say(f"{job.name}: " + ", ".join(f"{key} {value}" for key, value in metrics.items()))
    metrics["float_size_bytes"] = read_json(job.graph_folder / "source.json")["size_bytes"]
    metrics |= identity(job, samples)
    if samples.plan.get("labels"):
        metrics["labelled"] = sum(task_module(job.task.type, "labels").KEY in entry for entry in samples.entries)
    if (margin := comparison.margin()) is not None:
        metrics["margin"] = margin
    if unscored := comparison.unscored():
        metrics["unscored"] = unscored
    if collapse := comparison.collapse():
        metrics["collapsed"] = collapse
    if doubts:
        metrics["doubts"] = list(map(asdict, doubts))
    for notice in score_notices(job.name, metrics, (*job.task.metrics, *DIFFERENCES), job.advice):
        warn(f"{job.name}: {notice.message}")
    examples = [
        {
            "name": measured.sample.name,
            "sqnr_db": None if measured.sqnr_db is None else round(measured.sqnr_db, 1),
            **(_shown(measured.sample, samples) or {}),
            **comparison.scorer.example(measured.sample, measured.by_task),
        }
        for _, measured in worst
    ]
    details = {
        "samples": len(samples),
        "synthetic": samples.synthetic,
        "labelled": (samples.plan.get("labels") or {}).get("labelled", 0),
        "outputs": comparison.outputs(),
        "classes": comparison.scorer.classes(),
        "classes_note": comparison.scorer.classes_note(),
        "own": own_figures,
        "inputs": inputs,
        "worst": examples,
    }
    _write(job, metrics, details)


def has_row_picker(model: ir.Model) -> bool:
    return any(node.op_type in ROW_PICKERS for node in model.graph)


def _shown(sample: Sample, samples: Samples) -> dict[str, Any] | None:
    picture = input_picture(sample, samples.interface, samples.preprocess.color)
    return picture and {"name": sample.name, **picture}


def _doubts(job: Job, samples: Samples, comparison: Comparison, feeding: list[str]) -> list[Doubt]:
    """It stops where the labelled score would be meaningless."""
    if samples.synthetic:
        message = f"Scored on synthetic inputs, which say nothing of real ones. Set `models.{job.model}.holdout`."
        return [Doubt("synthetic", message, voids=True)]
    # Where there are labels, float's own score shows whether it is fed rightly.
    found = [Doubt("feeding", fault, voids=not samples.plan.get("labels")) for fault in feeding]
    if comparison.watch.float_is_constant:
        message = "The float model's output is the same for every image. Check `preprocess.mean` and `std`."
        found.append(Doubt("constant", message, voids=True))
    if count := comparison.watch.float_not_a_number:
        message = f"The float model gives NaN on {count} of {len(samples)} images. Check its weights and `preprocess`."
        found.append(Doubt("float_nan", message, voids=True))
    refuse_misfit(comparison.scorer, [*comparison.scorer.misfits(), *(doubt.message for doubt in found)])
    left_out = [Doubt("left_out", message) for message in samples.plan.get("warnings", ())]
    return comparison.scorer.doubts() + found + left_out


def _write(job: Job, metrics: dict[str, Any], details: dict[str, Any]) -> None:
    write_json(job.out_file(f"metrics/{job.name}.json"), metrics)
    # DVC cannot draw an empty list, so a plot with nothing to show gets one row with no bar.
    write_json(
        job.out_file(f"plots/{job.name}/outputs.json"), details["outputs"] or [{"output": "none", "sqnr_db": None}]
    )
    write_json(job.out_file(f"plots/{job.name}/classes.json"), details["classes"] or [{"class": "none", "ap": None}])
    results = job.out_folder(job.results_folder)
    write_json(results / "details.json", details)
    for name in ("provenance.json", "layers.json", "panels.json"):
        if (job.artifact_folder / name).is_file():
            shutil.copyfile(job.artifact_folder / name, results / name)
