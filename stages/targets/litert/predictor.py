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
from stages.targets.litert.ports import MODEL, file_inputs, results_of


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
        self._inputs = [each["index"] for each in self.interpreter.get_input_details()]
        self._outputs = [each["index"] for each in self.interpreter.get_output_details()]

    def predict(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        for index, array in zip(self._inputs, file_inputs(inputs, self.provenance), strict=True):
            self.interpreter.set_tensor(index, array)
        self.interpreter.invoke()
        return results_of(map(self.interpreter.get_tensor, self._outputs), self.provenance)

    def repeat(self) -> None:
        self.interpreter.invoke()

    @property
    def runtime(self) -> str:
        return f"LiteRT {version('ai-edge-litert')}"

    def metrics(self) -> dict[str, Any]:
        total = sum(each["op_name"] != "DELEGATE" for each in self.interpreter._get_ops_details())
        share = round(100 * (1 - self.outside_xnnpack().total() / total), 1)
        found = {"xnnpack_share": share}
        for key in ("cut", "npu", "gpu", "micro"):
            found |= (self.provenance.get(key) or {}).get("metrics", {})
        return found

    def outside_xnnpack(self) -> Counter[str]:
        """The operators that LiteRT's own kernels run.

        The interpreter lists the file's operators and then the delegate's, which replace some as a tensor's writer.
        """
        writers = {tensor: each for each in self.interpreter._get_ops_details() for tensor in each["outputs"]}
        reached, pending = {}, list(self._outputs)
        while pending:
            if (writer := writers.get(pending.pop())) is not None and writer["index"] not in reached:
                reached[writer["index"]] = writer["op_name"]
                pending.extend(writer["inputs"])
        return Counter(code for code in reached.values() if code != "DELEGATE")


PREDICTOR = LitertPredictor
