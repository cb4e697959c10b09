"""`openvino`, second step: writes the IR, and proves it in OpenVINO."""

from pathlib import Path
from typing import Any

from stages.lib.convert.saving import Form, save_and_prove
from stages.lib.declare.errors import UserError
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.lib.step.provenance import write_provenance
from stages.targets.openvino.predictor import MODEL, OpenvinoPredictor, reason_of
from stages.targets.openvino.runtime import openvino
from stages.targets.openvino.settings import OpenvinoSettings


def main(job: Job) -> None:
    settings, body = OpenvinoSettings.of(job), {key: read_json(job.work / f"{key}.json") for key in ("tensors", "cut")}
    is_int8 = settings.precision == "int8"

    def save(form: Form, folder: Path) -> OpenvinoPredictor:
        half = (form, settings.precision) == ("artifact", "fp16")
        write_ir(job.work / f"{form if is_int8 else 'float'}.onnx", folder / MODEL, half)
        return OpenvinoPredictor(folder, body)

    try:
        save_and_prove(job, settings, save)
    except RuntimeError as error:
        advice = "Set `cut` so that it leaves those operators out."
        raise UserError(f"OpenVINO cannot convert the model: {reason_of(error)}\n{advice}") from None
    write_provenance(job, job.out_folder(job.artifact_folder), calibrated=is_int8, **body)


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
