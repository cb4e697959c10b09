"""Runs model.xml on OpenVINO's CPU device.

In provenance.json, `tensors` names its inputs and outputs, and `options` holds any that it must be compiled with.
"""

import os
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import stages
from stages.lib.declare.errors import UserError
from stages.lib.step.predictor import Arrays, Predictor

# `import openvino` sends an event through this package, and uses a stub if it cannot be imported. So OpenVINO is
# imported here and nowhere else.
TELEMETRY = "openvino_telemetry"
_was_absent = TELEMETRY not in sys.modules
sys.modules.setdefault(TELEMETRY, None)  # type: ignore[arg-type]
if stages.OWN_PROCESS:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
try:
    import openvino
finally:
    if _was_absent and not stages.OWN_PROCESS:
        del sys.modules[TELEMETRY]

MODEL, WEIGHTS = "model.xml", "model.bin"
# By default OpenVINO computes in bfloat16 or float16 where the CPU can, and rounds the inputs of layers with 8-bit
# weights as it runs. A score would then hold for one kind of CPU only.
PINNED = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


class OpenvinoPredictor(Predictor):
    files: ClassVar[tuple[str, ...]] = (MODEL, WEIGHTS)

    def __init__(self, folder: Path, provenance: Mapping[str, Any], threads: int = 1) -> None:
        super().__init__(folder, provenance, threads)
        # Pinned threads of stages that run side by side would all take the first core.
        options = {**PINNED, "INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
        options |= provenance.get("options", {})
        core = openvino.Core()
        try:
            self.compiled = core.compile_model(core.read_model(*(folder / file for file in self.files)), "CPU", options)
        except RuntimeError as error:
            raise UserError(f"OpenVINO cannot load {MODEL}: {reason_of(error)}") from None
        self.request = self.compiled.create_infer_request()

    def predict(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        tensors = self.provenance["tensors"]
        # A port may have several names, and an input that nothing reads has no port.
        names = (port.names.intersection(tensors["inputs"]).pop() for port in self.compiled.inputs)
        results = self.request.infer([inputs[name] for name in names])
        return self.results_in({name: results[index] for index, name in enumerate(tensors["outputs"])})

    def repeat(self) -> None:
        self.request.infer(share_outputs=True)

    @property
    def runtime(self) -> str:
        return f"OpenVINO {version('openvino')}"


def reason_of(error: Exception) -> str:
    """Without the lines that say where in OpenVINO's source it was raised."""
    lines = (line.strip() for line in str(error).splitlines())
    return " ".join(line for line in lines if line and not line.startswith(("Exception from", "Check '")))


PREDICTOR = OpenvinoPredictor
