"""Runs a package in Core ML itself, which only macOS has."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.step.predictor import Arrays, Decoded, Predictor
from stages.targets.coreml.features import CONFIDENCE, COORDINATES, PACKAGE, Features


class PackagePredictor(Predictor):
    """Converts between the ONNX tensors and the package's features. A subclass runs the package."""

    files = (PACKAGE,)
    runtime: str

    def __init__(self, folder: Path, provenance: Mapping[str, Any], threads: int = 1) -> None:
        super().__init__(folder, provenance, threads)
        self.features = Features.from_json(provenance["features"])

    def predict(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        results = self.run_package(self.features.feed(inputs))
        if self.features.nms:
            return self._detections(np.asarray(results[CONFIDENCE]), np.asarray(results[COORDINATES]))
        return {each.tensor: each.to_tensor(np.asarray(results[each.name])) for each in self.features.outputs}

    def _detections(self, confidence: np.ndarray, coordinates: np.ndarray) -> Decoded:
        confidence = confidence.reshape(-1, self.features.outputs[0].shape[1]).astype(np.float32)
        height, width = self.provenance["preprocess"]["size"]
        centres, sizes = np.hsplit(coordinates.reshape(-1, 4) * [width, height, width, height], 2)
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]).astype(np.float32)
        return Decoded(boxes=boxes, scores=confidence.max(axis=1), labels=confidence.argmax(axis=1))

    def run_package(self, feeds: Arrays) -> Mapping[str, Any]:
        raise NotImplementedError

    def metrics(self) -> dict[str, Any]:
        return {"runtime": self.runtime}


class CoremlPredictor(PackagePredictor):
    runtime = "coreml"

    def __init__(self, folder: Path, provenance: Mapping[str, Any], threads: int = 1) -> None:
        super().__init__(folder, provenance, threads)
        # Loading rewrites Manifest.json, which may be read-only, or a link into DVC's cache.
        self._scratch = tempfile.TemporaryDirectory()
        copy = shutil.copytree(folder / PACKAGE, Path(self._scratch.name, PACKAGE), copy_function=shutil.copyfile)
        self._model = ct.models.MLModel(str(copy))

    def run_package(self, feeds: Arrays) -> Mapping[str, Any]:
        inputs = {
            each.name: _picture(feeds[each.name], each.color) if each.color else feeds[each.name]
            for each in self.features.inputs
        }
        try:
            return self._model.predict(inputs)
        except Exception as error:  # coremltools raises plain Exception when Core ML refused to load the model.
            raise UserError(f"Core ML cannot run {self.folder / PACKAGE}: {error}") from None

    def close(self) -> None:
        self._scratch.cleanup()


def _picture(planes: np.ndarray, color: str) -> Image.Image:
    """Core ML takes every colour picture as RGB, and orders the channels for the model."""
    pixels = planes[0].transpose(1, 2, 0).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if color == "gray" else pixels[..., :: -1 if color == "bgr" else 1])


PREDICTOR = CoremlPredictor
