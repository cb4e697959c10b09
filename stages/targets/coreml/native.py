"""Runs a package in Core ML itself, which only macOS has."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from stages.lib.core.errors import UserError
from stages.targets.coreml.features import Arrays, Features
from stages.targets.coreml.tools import ct


class Native:
    def __init__(self, package: Path, features: Features, scratch: Path) -> None:
        # Loading rewrites Manifest.json, which may be a link into DVC's cache.
        copy = shutil.copytree(package, scratch / package.name, copy_function=shutil.copyfile)
        self._model = ct.models.MLModel(str(copy))
        self._package, self._features = package, features

    def run(self, feeds: Arrays) -> Arrays:
        inputs = {
            each.name: _picture(feeds[each.name], each.color) if each.color else feeds[each.name]
            for each in self._features.inputs
        }
        try:
            results = self._model.predict(inputs)
        except Exception as error:  # coremltools raises plain Exception when Core ML refused to load the model.
            raise UserError(f"Core ML cannot run {self._package}: {error}") from None
        return {each.name: each.from_tensor(np.asarray(results[each.name])) for each in self._features.outputs}


def _picture(planes: np.ndarray, color: str) -> Image.Image:
    """Core ML takes every colour picture as RGB, and orders the channels for the model."""
    pixels = planes[0].transpose(1, 2, 0).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if color == "gray" else pixels[..., :: -1 if color == "bgr" else 1])
