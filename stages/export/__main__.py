"""The last step of an export: writes the folder."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stages.export import known
from stages.export import run as script
from stages.export.device.check import AS_EXPORTED
from stages.export.device.model import MANIFEST, SCHEMA, Processing
from stages.export.expected import Expected, Run
from stages.export.holdout import list_holdout
from stages.export.manifest import ONNX_RUNTIME, describe_parts, processing_entries
from stages.export.requirements import Packages
from stages.export.settings import ExportJob
from stages.export.steps import Parts, feeding_steps, reading_steps
from stages.lib.declare.deployment import Deployment
from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import ROOT, target_module, task_module
from stages.lib.graph.session import Chain
from stages.lib.scoring import predict
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import warn
from stages.lib.step.files import checked_path, files_of, read_json, sha256, write_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays, Decoded
from stages.lib.step.provenance import artifact_id
from stages.verdict.base import Base
from stages.verdict.settings import VerdictSettings
from stages.verdict.verdict import verdict

FORMAT = 1
FLOAT = "float"
# By this list, `edgekiln export` tells an earlier export's files from the user's own.
RECORD = "exported-files.sha256"
# The pipeline's own changes settings of the process, which an application must be spared.
PACKAGE_FILE = "stages/__init__.py"
PACKAGE = '"""The code that preprocessed, ran and decoded when the artifact was scored."""\n\nOWN_PROCESS = False\n'


def main(job: Job) -> None:
    settings, out = ExportJob.from_json(job.settings["export"]), job.out_folder(f"build/exports/{job.name}")
    provenance, scores = read_json(job.artifact_folder / "provenance.json"), _scores(job)
    if task_module(job.task.type, "results") is None:
        raise UserError(f"the task `{job.task.type}` has no module `results`, which an export needs.")
    if settings.toolchain is None:
        known.main(job)
        predict.main(job)
    declared = target_module(job.section, "deployment")
    deployment: Deployment = (declared.DEPLOYMENT if declared else Deployment)(provenance)

    entries = processing_entries(job)
    entries["classes"] = entries["classes"] or deployment.class_names()
    functions = [
        checked_path(each) for own in entries["functions"].values() for each in (own, *own.get("external", []))
    ]
    _copy(job.artifact_folder, [*provenance["files"], "provenance.json"], out)
    _copy(Path(), functions, out)
    for name, text in deployment.sources(out).items():
        (out / name).write_text(text, encoding="utf-8")

    packages = Packages(settings.toolchain)
    imported = packages.imported_by(ROOT.parent / file for file in settings.predictor_code)
    runtime = deployment.describe(settings.title, imported)
    twin = _add_float(job, out, runtime) if settings.with_float else None
    of_run = _add_known_run(job, out, entries, deployment)
    uses_onnx = len(of_run["parts"]) > 1 or (twin and twin["runtime"] == ONNX_RUNTIME)
    decoding = packages.imported_by([*functions, *(ROOT.parent / file for file in settings.task_code)])
    needed = [*imported, *decoding, *(ONNX_RUNTIME["packages"] if uses_onnx else ())]
    caveats = [settings.caveat] if settings.caveat and settings.caveat_when.items() <= scores.items() else []
    judged = _verdict(job, settings)
    said = [
        *(f"It fails: {each['message']}" for each in judged["reasons"]),
        *(each["message"] for each in judged["notes"]),
    ]
    manifest = {
        "$schema": SCHEMA,
        "format": FORMAT,
        "name": job.name,
        "artifact_id": scores["artifact_id"],
        "target": {"section": job.section, "title": settings.title, "details": settings.details},
        "runtime": runtime,
        "pythons": list(deployment.pythons),
        "scores": scores,
        "verdict": judged,
        "notes": [*said, *caveats, *_open_axes(provenance)],
        **entries,
        **of_run,
        "float": twin,
    }
    write_json(out / AS_EXPORTED, manifest)
    write_json(out / MANIFEST, manifest | {"files": _hashes(out)})
    packages.write(out, needed, deployment)
    _copy(ROOT.parent, (file for file in settings.code if not file.endswith((SCHEMA, PACKAGE_FILE))), out)
    (out / PACKAGE_FILE).write_text(PACKAGE, encoding="utf-8")
    _copy(Path(script.__file__).parent, ["run.py", SCHEMA], out)
    (out / RECORD).write_text("".join(f"{digest}  {name}\n" for name, digest in _hashes(out).items()), encoding="utf-8")
    if settings.with_holdout:
        list_holdout(job)


def _hashes(folder: Path) -> dict[str, str]:
    return {file.relative_to(folder).as_posix(): sha256(file) for file in sorted(folder.rglob("*")) if file.is_file()}


def _scores(job: Job) -> dict[str, Any]:
    scores: dict[str, Any] = read_json(Path(f"metrics/{job.name}.json"))
    if scores.get("artifact_id") != artifact_id(job.artifact_folder):
        raise UserError(
            f"{job.artifact_folder} is not the artifact that metrics/{job.name}.json scored. "
            "Run `dvc checkout` to restore it, or `dvc repro` to build and score it again."
        )
    return scores


def _verdict(job: Job, settings: ExportJob) -> dict[str, Any]:
    """A failed one fails no build. It stands in the manifest, where run.py finds it."""
    found = settings.verdict
    if found is None:
        base = Base(**job.bases.get(job.name, {}))
        found = verdict(VerdictSettings.from_json(settings.judging), job.name, job.stale.get(job.name), base).summary()
        if not found["passed"]:
            warn(f"{job.name} fails its verdict, so its run.py will refuse to run. `edgekiln check` says why.")
    return {"passed": found["passed"], "forced": settings.forced, "reasons": found["reasons"], "notes": found["notes"]}


def _open_axes(provenance: dict[str, Any]) -> list[str]:
    note = "The files keep these axes open: {}. The shapes here are those that it was scored at, and that run.py uses."
    return [note.format(", ".join(provenance["open_axes"]))] if provenance.get("open_axes") else []


def _add_known_run(job: Job, out: Path, entries: dict[str, Any], deployment: Deployment) -> dict[str, Any]:
    """Writes known/, and gives the entries of the manifest that come from running the artifact."""
    shutil.copytree(job.work / known.FOLDER, out / "known")
    processing, chain, runs = known.processing_of(job, entries), Chain.load(job.artifact_folder), []
    for index, each in enumerate(known.known_samples(job, processing)):
        given = SampleStore(job.work).take("outputs", index)
        runs.append(Run(each, given, chain.after(each.feeds, given)))
    sample, body, outputs = runs[0].sample, runs[0].body_outputs, runs[0].outputs
    expected = Expected(job, out, runs, deployment.highest_sqnr_db)
    write_json(out / "known/results.json", processing.results(sample, outputs))
    notes = []
    if sample.name.endswith(".npz") and (job.preprocess.function or entries["source"]["image"]):
        notes.append("The model could not be fed a drawn image, so the check leaves out the preprocessing.")
    if not any(array.size and array.any() for array in body.values()):
        notes.append("The known input gives no results, so the check shows little more than that the model runs.")
    files = list(read_json(job.work / predict.SUMMARY)["files"])
    source = entries["source"]
    parts = describe_parts(job.artifact_folder, source, job.preprocess, deployment, files, sample.feeds, body)
    return {
        "preprocess": entries["preprocess"] | {"steps": list(feeding_steps(job.preprocess, source, parts))},
        "decoding": entries["decoding"] | _decoding_steps(job, processing, outputs, parts),
        "parts": parts,
        "known": {
            "input": f"known/{Path(sample.name).name}",
            "paired": [f"known/{Path(file['path']).name}" for file in files_of(sample.entry)[1:]],
            "results": "known/results.json",
            "tensors": expected.tensors(processing.pixels(sample, deployment.provenance)),
            "tolerance": expected.tolerance(processing),
            "decoded": expected.decoded(processing),
            "notes": notes,
        },
    }


def _decoding_steps(job: Job, processing: Processing, outputs: Arrays, parts: Parts) -> dict[str, Any]:
    porting, in_artifact = task_module(job.task.type, "porting"), isinstance(outputs, Decoded)
    steps = [
        *reading_steps(parts),
        *(porting.steps(processing.for_decoder(outputs), processing.decoding) if porting else ()),
    ]
    key, scores = job.task.lowest_score_key, _scores(job)
    notes = []
    if key and (shipped := getattr(processing.decoding.task, key)) != getattr(job.task, key):
        figures = (
            f"{each.name} {scores[each.name]:g}" for each in job.task.metrics if each.gives_way and each.name in scores
        )
        notes.append(
            f"It keeps results from a score of {shipped:g}, which has the best F1 on the holdout: "
            f"{', '.join(figures)}. To change that, edit `decoding.settings.{key}` in the manifest."
        )
    return {
        "in_artifact": in_artifact,
        "steps": steps,
        "notes": notes,
        "code": f"stages/tasks/{job.task.type}/results.py",
    }


def _add_float(job: Job, out: Path, runtime: dict[str, Any]) -> dict[str, Any]:
    body = Path("build", job.section, job.name, FLOAT)
    if (body / "provenance.json").is_file():
        _copy(body, _hashes(body), out / FLOAT)
        return {"folder": FLOAT, "runtime": runtime, "is_body": True}
    _copy(job.graph_folder, [file.name for file in job.graph_folder.glob("model.onnx*")], out / FLOAT)
    return {"folder": FLOAT, "runtime": ONNX_RUNTIME, "is_body": False}


def _copy(source: Path, names: Iterable[str | Path], folder: Path) -> None:
    """The content alone, since a file may be a read-only link into DVC's cache."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
