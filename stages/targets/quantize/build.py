"""quantize@NAME"""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from stages.lib.core.console import say, warn
from stages.lib.core.errors import UserError, suggest
from stages.lib.core.files import write_json
from stages.lib.core.job import Job, run
from stages.lib.core.notices import optimizer_message
from stages.lib.core.provenance import write_provenance
from stages.lib.graph import io
from stages.lib.graph.cut import Parts, cut_model
from stages.lib.graph.open_axes import check_other_size, open_axes_record, restore_axis_names
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.probes import probe_feeds
from stages.lib.graph.runtime import RuntimeRefusal, Session
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.recipe import Recipe
from stages.targets.quantize.imported import copy_model
from stages.targets.quantize.modes import build
from stages.targets.quantize.optimizer_check import gross_difference
from stages.targets.quantize.settings import QuantizeSettings


def main(job: Job) -> None:
    settings = QuantizeSettings.of(job)
    prepared = Prepared.load_open(job.graph_folder)
    parts = cut_model(prepared, settings.cut)
    folder = job.out_folder(job.artifact_folder)
    calibration = Calibration.of(job, parts)
    if (path := job.file("from")) is not None:
        copy_model(path, parts.body, folder)
        calibrated = False
    else:
        recipe = read_recipe(job, prepared, parts.body)
        result = build(parts.body.clone(), recipe, calibration)
        restore_axis_names(result.model, prepared.interface)
        io.save(result.model, folder / "model.onnx")
        write_json(folder / "layers.json", result.explanation)
        say(f"{job.name}: {result.summary}")
        calibrated = result.calibrated
    check_runs(folder / "model.onnx", prepared, parts, settings.from_ or "the quantized model")
    if settings.from_ or settings.mode != "fp16":
        check_optimizer(job, folder / "model.onnx", parts.body, calibration)
    for end in (parts.head, parts.tail):
        restore_axis_names(end, prepared.interface)
    parts.save_ends(folder)
    cut = parts.describe() if settings.cut else None
    write_provenance(job, folder, calibrated=calibrated, cut=cut, **open_axes_record(prepared.interface))


def read_recipe(job: Job, prepared: Prepared, body: ir.Model) -> Recipe:
    settings = QuantizeSettings.of(job)
    present = {node.op_type for node in body.graph.all_nodes()}
    for op_type in settings.op_types or []:
        if op_type not in present and not onnx.defs.has(op_type):
            raise UserError(f"op_types: ONNX has no operator {op_type!r}.{suggest(op_type, present)}")
    listed = settings.keep_float
    patterns = [] if listed == "auto" else [pattern for pattern in listed if pattern != "auto"]
    kept = prepared.match_nodes(patterns, "keep_float")
    if kept and not kept & {node.name for node in body.graph.all_nodes()}:
        warn("keep_float names only nodes outside the cut, which stay float anyway.")
    return Recipe.from_settings(settings, kept)


def check_runs(path: Path, prepared: Prepared, parts: Parts, label: str) -> None:
    """Nothing is published that a stock ONNX Runtime cannot load and run."""
    values = parts.chain().before(probe_feeds(prepared.interface, 0))
    try:
        outputs = Session(path).run(values)
    except RuntimeRefusal as error:
        raise UserError(str(error).replace(str(path), label)) from None
    for name, array in outputs.items():
        broken = array.dtype.kind == "f" and not np.isfinite(array).all()
        if broken and np.isfinite(Session(parts.body).run(values).get(name, array)).all():
            raise UserError(
                f"{label} gives NaN or infinity in {name!r}, and the float model does not. "
                "List the nodes that overflow in `keep_float`."
            )
    check_other_size(lambda feeds: parts.chain().run(Session(path), feeds), prepared, label)


def check_optimizer(job: Job, path: Path, body: ir.Model, calibration: Calibration) -> None:
    """edgekiln's own recipe must mean the same with and without the optimizer. Other files are only called out."""
    samples = (calibration.inputs(index) for index in range(len(calibration.samples)))
    if (found := gross_difference(io.load(path), body, samples)) is None:
        return
    settings, message = QuantizeSettings.of(job), optimizer_message(*found)
    if settings.is_static and settings.automatic:
        raise UserError(message)
    warn(f"{job.name}: {message}")


if __name__ == "__main__":
    run(main)
