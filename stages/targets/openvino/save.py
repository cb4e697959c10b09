"""`openvino`, second step: writes the IR, and checks it against the source in OpenVINO."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stages.lib.core.errors import UserError
from stages.lib.core.files import read_json, write_json
from stages.lib.core.job import Job, run
from stages.lib.core.provenance import write_provenance
from stages.lib.scoring.parity import Parity
from stages.lib.scoring.store import SampleStore
from stages.targets.openvino.predictor import MODEL, OpenvinoPredictor, reason_of
from stages.targets.openvino.runtime import openvino
from stages.targets.openvino.settings import OpenvinoSettings


def main(job: Job) -> None:
    settings, body, parity = OpenvinoSettings.of(job), read_json(job.work / "body.json"), Parity(job.work)
    folder, checks = job.out_folder(job.artifact_folder), job.out_folder(f"build/openvino/{job.name}")
    is_int8 = settings.precision == "int8"
    if settings.precision != "fp32":
        with _saved(job.work / "float.onnx", body, checks / "float") as predictor:
            parity.require_same("the float32 conversion", predictor.predict)
        write_json(checks / "float" / "provenance.json", body)
    if is_int8:
        with _saved(job.work / "rewritten.onnx", body, job.work / "rewritten") as predictor:
            parity.require_same("the graph that was quantized", predictor.predict)
    source = job.work / ("int8.onnx" if is_int8 else "float.onnx")
    with _saved(source, body, folder, half=settings.precision == "fp16") as predictor:
        if settings.precision == "fp32":
            parity.require_same(MODEL, predictor.predict)
        else:
            parity.require_close(MODEL, predictor.predict, settings.advice)
    parity.save(checks / "parity.json")
    SampleStore(checks).write("inputs", 0, parity.inputs())
    write_provenance(job, folder, calibrated=is_int8, **body)


@contextmanager
def _saved(source: Path, body: dict[str, Any], folder: Path, half: bool = False) -> Iterator[OpenvinoPredictor]:
    folder.mkdir(exist_ok=True)
    try:
        write_ir(source, folder / MODEL, half)
        yield OpenvinoPredictor(folder, body)
    except RuntimeError as error:
        advice = "Set `cut` so that it leaves those operators out."
        raise UserError(f"OpenVINO cannot convert the model: {reason_of(error)}\n{advice}") from None


def write_ir(source: Path, path: Path, half: bool = False) -> None:
    """OpenVINO's own names for nodes count all that the process has made, which depends on the CPU, so they go."""
    given = {node.friendly_name for node in openvino.Core().read_model(source).get_ops() if _is_named(node)}
    model = openvino.convert_model(source)
    for position, node in enumerate(model.get_ordered_ops()):
        if node.friendly_name not in given:
            node.friendly_name = f"{node.get_type_name()}@{position}"
    openvino.save_model(model, path, compress_to_fp16=half)


def _is_named(node: Any) -> bool:
    return bool(node.friendly_name != node.name)


if __name__ == "__main__":
    run(main)
