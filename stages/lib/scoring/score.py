"""Scores an artifact on the holdout, and writes its metrics, its plots, and the details that the report shows.

As a step, it is the last of three: it takes what the predictor gave in another toolchain through the tail.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stages.lib.declare.metrics import DIFFERENCES, Doubt
from stages.lib.declare.notices import score_notices
from stages.lib.graph import io
from stages.lib.graph.session import Chain
from stages.lib.samples.samples import Sample, Samples
from stages.lib.scoring.baseline import Baseline
from stages.lib.scoring.by_sample import content
from stages.lib.scoring.comparison import Comparison, Measurement, has_row_picker
from stages.lib.scoring.feed import holdout
from stages.lib.scoring.feeding import constant_doubts, feeding_faults
from stages.lib.scoring.own_metrics import Figures, OwnMetrics
from stages.lib.scoring.predict import SUMMARY
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import progress, say, warn
from stages.lib.step.files import CALIBRATED_ON, read_json, sha256, write_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from stages.lib.step.predictor import Arrays
from stages.lib.step.provenance import artifact_id, source_id

WORST_SHOWN = 4
INPUTS_SHOWN = 6


def main(job: Job) -> None:
    store, summary = SampleStore(job.work), read_json(job.work / SUMMARY)
    chain = Chain.load(job.artifact_folder)
    score_body(job, holdout(job), chain, lambda sample: store.read("outputs", sample.index), **summary)


def score_body(
    job: Job,
    samples: Samples,
    chain: Chain,
    run_body: Callable[[Sample], Arrays],
    files: Iterable[str],
    metrics: dict[str, Any],
) -> None:
    """`run_body` is called from several threads, unless there is a state. `files` and `metrics` are the predictor's."""
    source = io.load(job.graph_folder / "model.onnx")
    comparison = Comparison(job.task, samples, labelled=True, picks_rows=has_row_picker(source))
    faults = [] if samples.synthetic else list(feeding_faults(source, samples))
    constants = [] if samples.synthetic else list(constant_doubts(source, samples, job.artifact_folder, job.model))
    del source
    setup = comparison.scorer.setup
    baseline, own = Baseline(job, samples), OwnMetrics(setup, comparison.scorer.by_sample)

    def measure(index: int) -> tuple[Measurement, Figures]:
        sample, reference = baseline.load(index)
        outputs = chain.after(sample.feeds, run_body(sample))
        return comparison.measure(sample, reference, outputs), own.measure(sample, reference, outputs)

    def loss(measured: Measurement) -> tuple[float, float]:
        return round(comparison.scorer.loss(measured.by_task), 3), -round(measured.sqnr_db or 0, 1)

    worst: list[tuple[tuple[float, float], Measurement]] = []
    inputs = []
    results = ordered_map(measure, range(len(samples)), 1 if samples.loops else None)
    for measured, figures in progress(results, len(samples), f"scoring {job.name}"):
        comparison.record(measured)
        own.record(figures)
        worst = sorted([*worst, (loss(measured), measured)], key=lambda pair: pair[0], reverse=True)[:WORST_SHOWN]
        if comparison.count <= INPUTS_SHOWN and "picture" in (shown := setup.shown(measured.sample)):
            inputs.append(shown)

    doubts = [*_damaged_files(job), *_doubts(job, samples, comparison, faults), *constants]
    size = sum(_size_bytes(job.artifact_folder / name) for name in files)
    metrics = {"size_bytes": size, **comparison.metrics(), **metrics}
    declared = {name: metric for metric in (*job.task.metrics, *DIFFERENCES) for name in metric.names}
    own_figures = own.metrics(
        [name for name in (*metrics, *declared) if not (name in declared and declared[name].gives_way)]
    )
    metrics |= own_figures
    summary = (name for name in metrics if name in own_figures or (name in declared and declared[name].in_summary))
    say(f"{job.name}: " + ", ".join(f"{name} {metrics[name]}" for name in summary))
    metrics["float_size_bytes"] = read_json(job.graph_folder / "source.json")["size_bytes"]
    metrics |= identity(job, samples)
    comparison.scorer.finish()
    uses_labels = {name: metric.needs_labels for name, metric in declared.items() if name in metrics}
    uses_labels |= dict.fromkeys(own_figures, bool(setup.labels))
    metrics["results_id"] = comparison.scorer.by_sample.write(
        job.out_file(job.results_folder / "samples.json"), uses_labels
    )
    if setup.labels:
        metrics["labelled"] = sum(setup.labels["key"] in entry for entry in samples.entries)
        if objects := setup.labels.get("objects"):
            metrics |= {"scored_objects": objects["scored"], "unscored_objects": objects["all"] - objects["scored"]}
    if (margin := comparison.margin()) is not None:
        metrics["margin"] = margin
    if unscored := comparison.unscored():
        metrics["unscored"] = unscored
    if collapse := comparison.collapse():
        metrics["collapsed"] = collapse
    if doubts:
        metrics["doubts"] = list(map(asdict, doubts))
    for notice in score_notices(job.name, metrics, (*job.task.metrics, *DIFFERENCES)):
        warn(f"{job.name}: {notice.message}")
    examples = [
        {
            "name": measured.sample.name,
            "sqnr_db": None if measured.sqnr_db is None else round(measured.sqnr_db, 1),
            **setup.shown(measured.sample),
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
        "confusions": comparison.scorer.confused(),
        "own": own_figures,
        "inputs": inputs,
        "worst": examples,
    }
    _write(job, metrics, details)


def _size_bytes(path: Path) -> int:
    if path.is_dir():
        return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return io.size_bytes(path) if path.suffix == ".onnx" else path.stat().st_size


def _damaged_files(job: Job) -> list[Doubt]:
    return [
        Doubt("damaged", f"{path} is not the file that was built. `edgekiln build {job.name}` restores it.", voids=True)
        for name, built in read_json(job.artifact_folder / "provenance.json")["files"].items()
        if (path := job.artifact_folder / name).is_file() and sha256(path) != built
    ]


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
    comparison.scorer.refuse_misfit(*(doubt.message for doubt in found))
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


def identity(job: Job, samples: Samples) -> dict[str, Any]:
    found = {"samples": len(samples), "holdout_id": holdout_id(samples.entries), "source_id": source_id(job)}
    found |= {"artifact_id": artifact_id(job.artifact_folder), "scoring_id": _scoring_id(job, samples)}
    provenance = job.artifact_folder / "provenance.json"
    calibrated = read_json(provenance).get("samples")
    if calibrated and (shared := sum(CALIBRATED_ON in entry for entry in samples.entries)):
        found[CALIBRATED_ON] = shared
    return found


def holdout_id(entries: list[dict[str, Any]]) -> str:
    """Of the samples' content and labels, whatever their names and order."""
    lines = sorted(json.dumps(content(entry), sort_keys=True) for entry in entries)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


def _scoring_id(job: Job, samples: Samples) -> str:
    """Of all that decides a score but the artifact and the machine."""
    facts = holdout_id(samples.entries), job.preprocess.to_json(), job.task.to_json(), samples.plan["functions"]
    return hashlib.sha256(json.dumps([source_id(job), *facts], sort_keys=True).encode()).hexdigest()[:12]
