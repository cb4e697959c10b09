import shutil

from stages.lib.convert.reference import prove_parts
from stages.lib.declare.target import Cut, TargetSettings
from stages.lib.graph import io
from stages.lib.graph.cut import parts_of
from stages.lib.graph.prepared import Prepared, open_axes_record, restore_axis_names
from stages.lib.graph.runtime import Session
from stages.lib.graph.session import Chain
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.lib.step.provenance import artifact_id, source_id, write_provenance


def main(job: Job) -> None:
    prepared = Prepared.load_open(job.graph_folder)
    parts = parts_of(prepared, TargetSettings.of(job).cut or Cut())
    out = job.out_folder(job.artifact_folder)
    for part in (parts.head, parts.body, parts.tail):
        restore_axis_names(part, prepared.interface)
    io.save(parts.body, out / "model.onnx")
    parts.save_ends(out)
    head, body, tail = (Session(out / f"{name}.onnx", optimize=False) for name in ("head", "model", "tail"))
    differences = [finding.difference for finding in prove_parts(prepared, Chain(head, tail), body)]
    write_provenance(job, out, calibrated=False, cut=parts.describe(), **open_axes_record(prepared.interface))
    shutil.copyfile(out / "provenance.json", job.out_folder(job.results_folder) / "provenance.json")

    metrics = {
        "size_bytes": io.size_bytes(out / "model.onnx"),
        "sqnr_db": round(min(difference.sqnr_db for difference in differences), 2),
        "cosine": round(min(difference.cosine for difference in differences), 5),
        "max_abs_diff": float(f"{max(difference.max_abs_diff for difference in differences):.4g}"),
        "source_id": source_id(job),
        "artifact_id": artifact_id(out),
    }
    write_json(job.out_file(f"metrics/{job.name}.json"), metrics)
