"""Between the ONNX tensors and a .tflite file's own, as provenance.json describes them under `tensors`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stages.lib.step.predictor import Arrays, Decoded

MODEL, COMPILED = "model.tflite", "model_vela.tflite"
# With `nms`, the outputs of TFLite's detection operator, in its order.
BOXES, CLASSES, SCORES, COUNT = DETECTED = ("boxes", "classes", "scores", "count")


def file_inputs(inputs: Mapping[str, np.ndarray], provenance: Mapping[str, Any]) -> list[np.ndarray]:
    return [_to_file(inputs[port["name"]], port) for port in provenance["tensors"]["inputs"]]


def results_of(outputs: Iterable[np.ndarray], provenance: Mapping[str, Any]) -> Arrays:
    """From the file's outputs, in its order."""
    ports = provenance["tensors"]["outputs"]
    found = {port["name"]: _from_file(array, port) for port, array in zip(ports, outputs, strict=True)}
    if not (decodes := provenance.get("decodes")):
        return found
    (height, width), count = decodes["size"], int(found[COUNT][0])
    boxes = found[BOXES][0, :count][:, [1, 0, 3, 2]] * np.array([width, height] * 2, np.float32)
    return Decoded(boxes=boxes, scores=found[SCORES][0, :count], labels=found[CLASSES][0, :count].astype(np.int64))


def _to_file(array: np.ndarray, port: Mapping[str, Any]) -> np.ndarray:
    if port["scale"] is not None:
        array = np.clip(np.rint(array / np.float32(port["scale"])) + port["zero_point"], -128, 127)
    return np.asarray(np.transpose(array, port["axes"]), port["dtype"], order="C")


def _from_file(array: np.ndarray, port: Mapping[str, Any]) -> np.ndarray:
    if port["scale"] is not None:
        array = (array.astype(np.float32) - port["zero_point"]) * np.float32(port["scale"])
    return np.asarray(np.transpose(array, np.argsort(port["axes"])), port["source_dtype"], order="C")
