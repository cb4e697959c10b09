"""`openvino`, second step: writes the IR, and proves it in OpenVINO."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.convert.proof import Form, IsRight, Proof, save_and_prove
from stages.lib.declare.deployment import ROWS
from stages.lib.declare.errors import UserError
from stages.lib.step.files import read_json
from stages.lib.step.isolated import isolated
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays
from stages.lib.step.provenance import write_provenance
from stages.targets.openvino.predictor import MODEL, OpenvinoPredictor, openvino, reason_of
from stages.targets.openvino.settings import OpenvinoSettings

NO_SNIPPETS = {"options": {"SNIPPETS_MODE": "DISABLE"}}
_LAYERS = ("Convolution", "GroupConvolution", "MatMul")
_CRASH = "OpenVINO crashes when it loads or runs this model, and would crash an application too."


def main(job: Job) -> None:
    settings, body = OpenvinoSettings.of(job), {key: read_json(job.work / f"{key}.json") for key in ("tensors", "cut")}
    proof, is_int8, wrapping = Proof.load(job.work), settings.precision == "int8", read_json(job.work / "wrapping.json")
    options = {} if settings.snippets else NO_SNIPPETS

    def onnx_file(form: Form, decodes: bool = False) -> str:
        return f"{form if is_int8 else 'float'}{'-decoded' if decodes else ''}.onnx"

    def described(decodes: bool) -> dict[str, Any]:
        if decodes:
            return body | wrapping | {"tensors": body["tensors"] | {"outputs": [ROWS]}}
        return body | {key: value for key, value in wrapping.items() if key != "decodes"}

    def save(form: Form, folder: Path, decodes: bool) -> OpenvinoPredictor:
        half = (form, settings.precision) == ("artifact", "fp16")
        write_ir(job.work / onnx_file(form, decodes), folder / MODEL, half)
        wanted, safe = described(decodes) | options, described(decodes) | NO_SNIPPETS
        # The rewritten graph is neither shipped nor timed, so it needs no trial with snippets.
        if form == "rewritten":
            return OpenvinoPredictor(folder, safe)
        if not crashes(folder, wanted, proof.inputs[0]):
            return OpenvinoPredictor(folder, wanted)
        if not settings.snippets or crashes(folder, safe, proof.inputs[0]):
            raise UserError(f"{_CRASH} Nothing was built. Set `cut` so that it leaves out the operators at fault.")
        if form == "artifact":
            raise UserError(
                f"{_CRASH} Nothing was built. It runs without OpenVINO's generated kernels, so set `snippets: false`, "
                'and give `compile_model` the option {"SNIPPETS_MODE": "DISABLE"} in your application.'
            )
        return OpenvinoPredictor(folder, safe)

    def blame(form: Form, is_right: IsRight) -> str:
        class FromOnnx(OpenvinoPredictor):
            files = (onnx_file(form),)

        sound = "Every pass is sound, since ONNX Runtime runs the same graph correctly."
        with suppress(RuntimeError, UserError):
            if is_right(FromOnnx(job.work, body | NO_SNIPPETS).predict):
                return f"{sound} So does OpenVINO, so the difference came with writing the IR, or with its snippets."
        return f"{sound} OpenVINO reads or computes it differently."

    try:
        save_and_prove(job, settings, proof, save, blame)
    except RuntimeError as error:
        advice = "Set `cut` so that it leaves those operators out."
        raise UserError(f"OpenVINO cannot convert the model: {reason_of(error)}\n{advice}") from None
    write_provenance(
        job, job.out_folder(job.artifact_folder), calibrated=is_int8, **described(bool(settings.nms)), **options
    )


def crashes(folder: Path, provenance: dict[str, Any], inputs: Arrays) -> bool:
    """Tries the model in a process of its own. An ordinary error is left for the proof to report."""
    return isolated(_run_once, OpenvinoPredictor, folder, provenance, inputs).crashed


def _run_once(load: type[OpenvinoPredictor], folder: Path, provenance: dict[str, Any], inputs: Arrays) -> None:
    load(folder, provenance).predict(inputs)


def write_ir(source: Path, path: Path, half: bool = False) -> None:
    """OpenVINO's own names for nodes count all that the process has made, which depends on the CPU, so they go."""
    given = {node.friendly_name for node in openvino.Core().read_model(source).get_ops() if _is_named(node)}
    model = openvino.convert_model(source)
    if not half:
        _narrow_exact_weights(model)
    for position, node in enumerate(model.get_ordered_ops()):
        if node.friendly_name not in given:
            node.friendly_name = f"{node.get_type_name()}@{position}"
    openvino.save_model(model, path, compress_to_fp16=half)
    # Indentation is a tenth of a small INT8 model's size.
    path.write_bytes(re.sub(rb"(?m)^\t+", b"", path.read_bytes()))


def _narrow_exact_weights(model: Any) -> None:
    """The converter widens weights that were stored in fp16. OpenVINO widens these again as it loads the model."""
    for node in model.get_ordered_ops():
        stored = node.input_value(1).get_node() if node.get_type_name() in _LAYERS else None
        if stored is None or stored.get_type_name() != "Constant":
            continue
        weights = stored.get_data()
        with np.errstate(over="ignore"):
            if weights.dtype == np.float32 and (weights.astype(np.float16) == weights).all():
                widened = openvino.opset13.convert(openvino.opset13.constant(weights.astype(np.float16)), np.float32)
                node.input(1).replace_source_output(widened.output(0))


def _is_named(node: Any) -> bool:
    return bool(node.friendly_name != node.name)
