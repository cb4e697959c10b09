"""Runs model.tflite in LiteRT's interpreter. The entry `tensors` of provenance.json says how to feed it."""

from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from stages.lib.declare.errors import UserError
from stages.lib.step.predictor import Arrays, Predictor

MODEL = "model.tflite"


class LitertPredictor(Predictor):
    files = (MODEL,)
    kernels = OpResolverType.AUTO

    def __init__(self, folder: Path, provenance: Mapping[str, Any], threads: int = 1) -> None:
        super().__init__(folder, provenance, threads)
        try:
            self.interpreter = Interpreter(
                str(folder / MODEL), num_threads=threads, experimental_op_resolver_type=self.kernels
            )
        except ValueError as error:
            raise UserError(f"LiteRT cannot load {folder / MODEL}: {str(error).strip()}") from None
        self.interpreter.allocate_tensors()
        self._inputs = list(zip(provenance["tensors"]["inputs"], self.interpreter.get_input_details(), strict=True))
        self._outputs = list(zip(provenance["tensors"]["outputs"], self.interpreter.get_output_details(), strict=True))

    def predict(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        for port, details in self._inputs:
            self.interpreter.set_tensor(details["index"], _to_file(inputs[port["name"]], port))
        self.interpreter.invoke()
        read = self.interpreter.get_tensor
        return {port["name"]: _from_file(read(details["index"]), port) for port, details in self._outputs}

    def repeat(self) -> None:
        self.interpreter.invoke()

    @property
    def runtime(self) -> str:
        return f"LiteRT {version('ai-edge-litert')}"

    def metrics(self) -> dict[str, Any]:
        total = sum(each["op_name"] != "DELEGATE" for each in self.interpreter._get_ops_details())
        share = round(100 * (1 - self.outside_xnnpack().total() / total), 1)
        return {"xnnpack_share": share, **(self.provenance.get("npu") or {}).get("metrics", {})}

    def outside_xnnpack(self) -> Counter[str]:
        """The operators that LiteRT's own kernels run.

        The interpreter lists the file's operators and then the delegate's, which replace some as a tensor's writer.
        """
        writers = {tensor: each for each in self.interpreter._get_ops_details() for tensor in each["outputs"]}
        reached, pending = {}, [details["index"] for _, details in self._outputs]
        while pending:
            if (writer := writers.get(pending.pop())) is not None and writer["index"] not in reached:
                reached[writer["index"]] = writer["op_name"]
                pending.extend(writer["inputs"])
        return Counter(code for code in reached.values() if code != "DELEGATE")


def _to_file(array: np.ndarray, port: Mapping[str, Any]) -> np.ndarray:
    if port["scale"] is not None:
        array = np.clip(np.rint(array / np.float32(port["scale"])) + port["zero_point"], -128, 127)
    return np.asarray(np.transpose(array, port["axes"]), port["dtype"], order="C")


def _from_file(array: np.ndarray, port: Mapping[str, Any]) -> np.ndarray:
    if port["scale"] is not None:
        array = (array.astype(np.float32) - port["zero_point"]) * np.float32(port["scale"])
    return np.asarray(np.transpose(array, np.argsort(port["axes"])), port["source_dtype"], order="C")


PREDICTOR = LitertPredictor
