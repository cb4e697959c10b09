"""Runs a HEF on a device, through HailoRT. The calls follow HailoRT's public source, and have not run on a device."""

import importlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.step.predictor import Arrays, Decoded, Predictor
from stages.targets.hailo.network import Port

HEF = "model.hef"
TIMEOUT_MS = 10_000
# With HailoRT's default group, a model takes the chip for itself, and a second one finds none.
GROUP = "SHARED"


class ChipPredictor(Predictor):
    """Converts between the ONNX tensors and the chip's streams. A subclass runs the network."""

    files = (HEF,)

    def __init__(self, folder: Path, provenance: Mapping[str, Any], threads: int = 1) -> None:
        super().__init__(folder, provenance, threads)
        record = provenance["hailo"]
        self.has_nms: bool = record["nms"]
        self.inputs, self.outputs = ([Port(**port) for port in record[side] or ()] for side in ("inputs", "outputs"))

    def to_chip(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        pixel_inputs = self.provenance["pixel_inputs"]
        return [port.chip_input(inputs[port.tensor], port.tensor in pixel_inputs) for port in self.inputs]

    def detections(self, by_class: Sequence[np.ndarray]) -> Decoded:
        """Each class has a row for each box: top, left, bottom and right, as fractions of the input, and the score."""
        tables = [np.reshape(rows, (-1, 5)) for rows in by_class]
        rows = np.concatenate(tables)
        labels = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        height, width = self.provenance["preprocess"]["size"]
        boxes = rows[:, [1, 0, 3, 2]] * np.array([width, height, width, height], np.float32)
        return Decoded(boxes=boxes, scores=rows[:, 4], labels=labels)


class HailoPredictor(ChipPredictor):
    def __init__(self, folder: Path, provenance: Mapping[str, Any], threads: int = 1) -> None:
        super().__init__(folder, provenance, threads)
        # Imported here, since the emulator uses this module too, and HailoRT is not installed beside the compiler.
        try:
            hailort = importlib.import_module("hailo_platform")
        except ImportError as error:
            raise UserError(f"HailoRT cannot be imported ({error}). Install it, with its Python package.") from None
        try:
            self._open(hailort)
        except hailort.HailoRTException as error:
            raise UserError(f"HailoRT cannot load {folder / HEF}: {error}. `hailortcli scan` lists devices.") from None

    def _open(self, hailort: Any) -> None:
        parameters = hailort.VDevice.create_params()
        parameters.scheduling_algorithm = hailort.HailoSchedulingAlgorithm.ROUND_ROBIN
        parameters.group_id = GROUP
        with ExitStack() as held:
            device = held.enter_context(hailort.VDevice(parameters))
            self._model = device.create_infer_model(str(self.folder / HEF))
            for port in self.inputs:
                is_pixels = port.tensor in self.provenance["pixel_inputs"]
                kind = hailort.FormatType.UINT8 if is_pixels else hailort.FormatType.FLOAT32
                self._model.input(port.layer).set_format_type(kind)
            for name in self._model.output_names:
                self._model.output(name).set_format_type(hailort.FormatType.FLOAT32)
            self._configured = held.enter_context(self._model.configure())
            self._held = held.pop_all()

    def predict(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        buffers = {name: np.empty(self._model.output(name).shape, np.float32) for name in self._model.output_names}
        bindings = self._configured.create_bindings(output_buffers=buffers)
        for port, array in zip(self.inputs, self.to_chip(inputs), strict=True):
            dtype = np.uint8 if port.tensor in self.provenance["pixel_inputs"] else np.float32
            bindings.input(port.layer).set_buffer(np.array(array, dtype, order="C"))
        self._configured.run([bindings], TIMEOUT_MS)
        if self.has_nms:
            return self.detections(bindings.output().get_buffer())
        return {port.tensor: port.from_chip(bindings.output(port.layer).get_buffer()) for port in self.outputs}

    def close(self) -> None:
        self._held.close()


PREDICTOR = HailoPredictor
