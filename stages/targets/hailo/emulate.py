"""evaluate-hailo, in the SDK's toolchain: runs the holdout through the emulator of the quantized network."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.scoring.predict import predict_holdout
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays
from stages.targets.hailo.folders import HAR, optimize_folder
from stages.targets.hailo.network import dataset
from stages.targets.hailo.predictor import ChipPredictor
from stages.targets.hailo.sdk import session
from stages.targets.hailo.settings import HailoSettings

# Each call takes seconds to start, and returns all its outputs at once. This many values are 512 MB.
VALUES_PER_CALL = 128 << 20

Emulate = Callable[[Any, int], list[np.ndarray]]


class Emulator(ChipPredictor):
    def __init__(self, folder: Path, provenance: Mapping[str, Any], emulate: Emulate, batch_size: int) -> None:
        """`emulate` takes a data set and a batch size."""
        super().__init__(folder, provenance)
        self._emulate, self._batch_size = emulate, batch_size

    def predict(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return next(self.predict_all([inputs]))

    def predict_all(self, samples: Iterable[Mapping[str, np.ndarray]]) -> Iterator[Arrays]:
        values = sum(math.prod(port.chip_shape) for port in (*self.inputs, *self.outputs))
        per_call = max(1, VALUES_PER_CALL // (values * self._batch_size)) * self._batch_size
        remaining = map(self.to_chip, samples)
        while batches := [np.array(each, np.float32) for each in zip(*islice(remaining, per_call), strict=True)]:
            count = len(batches[0])
            outputs = self._emulate(dataset(self.inputs, batches), min(self._batch_size, count))
            for row in range(count):
                yield self._from_chip([output[row].astype(np.float32) for output in outputs])

    def _from_chip(self, outputs: list[np.ndarray]) -> Arrays:
        if self.has_nms:
            if outputs[0].ndim != 3 or outputs[0].shape[1] != 5:
                raise UserError(
                    f"the emulator's detections have the shape {list(outputs[0].shape)}, and edgekiln reads "
                    "[classes, 5, boxes]. The HEF is built; to score the network, add a target without NMS."
                )
            # A slot with no box in it has the score 0.
            return self.detections([slots.T[slots[4] > 0] for slots in outputs[0]])
        for port in self.outputs:
            shape = list(outputs[port.index].shape) if port.index < len(outputs) else None
            if shape != port.chip_shape:
                raise UserError(
                    f"after optimization, the emulator gives {port.layer} the shape {shape} in place of "
                    f"{port.chip_shape}, so it cannot be scored. Remove the commands that change outputs from `script`."
                )
        return {port.tensor: port.from_chip(outputs[port.index]) for port in self.outputs}


def main(job: Job) -> None:
    settings = HailoSettings.of(job)
    provenance = read_json(job.artifact_folder / "provenance.json")
    with session(job) as sdk:
        runner = sdk.open(optimize_folder(job) / HAR, settings.arch)
        with sdk.doing("emulating"), runner.infer_context(sdk.client.InferenceContext.SDK_QUANTIZED) as context:

            def emulate(samples: Any, batch_size: int) -> list[np.ndarray]:
                return sdk.emulate(runner, context, samples, batch_size)

            predict_holdout(job, Emulator(sdk.project / job.artifact_folder, provenance, emulate, settings.batch_size))
