"""What Xcode shows of a package, and what an app can read from it."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from stages.targets.coreml.features import CLASS_LABEL, CLASS_PROBABILITIES, Feature, Features
from stages.targets.coreml.settings import CoremlSettings

DATE = "com.github.apple.coremltools.conversion_date"
CUT_OFF = {
    "inputs": "head.onnx computes its inputs.",
    "outputs": "tail.onnx computes the source's outputs from its own.",
}


def describe(
    description: Any,
    features: Features,
    settings: CoremlSettings,
    source: Mapping[str, Any],
    preprocess: Mapping[str, Any] | None,
) -> None:
    """Fills in a Core ML ModelDescription. `preprocess` is None for a model that takes no image."""
    given, metadata = settings.metadata, description.metadata
    texts = {feature.name: _input_text(feature, preprocess) for feature in features.inputs}
    texts |= {feature.name: f"The ONNX tensor {feature.tensor}." for feature in features.outputs}
    texts |= {CLASS_LABEL: "The most likely class.", CLASS_PROBABILITIES: "The probability of each class."}
    for feature in (*description.input, *description.output):
        feature.shortDescription = given.descriptions.get(feature.name, texts[feature.name])

    summary = [f"Converted from {PurePosixPath(source['path']).name} (SHA-256 {source['sha256'][:12]})."]
    summary += [f"{each.name}: {texts[each.name]}" for each in features.inputs if _is_image(each, preprocess)]
    summary += [text for side, text in CUT_OFF.items() if getattr(settings.cut, side, None)]
    metadata.shortDescription = " ".join(summary) if given.description is None else given.description
    metadata.author, metadata.license = given.author or "", given.license or ""
    metadata.versionString = given.version or ""

    fields = {"edgekiln.source": source["path"], "edgekiln.source_sha256": source["sha256"]}
    if preprocess is not None:
        fields["edgekiln.preprocess"] = json.dumps(preprocess)
    if features.classes:
        fields["classes"] = json.dumps(features.classes, ensure_ascii=False)
    metadata.userDefined.pop(DATE, None)
    metadata.userDefined.update(fields | given.user)


def _is_image(feature: Feature, preprocess: Mapping[str, Any] | None) -> bool:
    return preprocess is not None and feature.tensor == preprocess["input"]


def _input_text(feature: Feature, preprocess: Mapping[str, Any] | None) -> str:
    if preprocess is None or not _is_image(feature, preprocess):
        return f"The ONNX tensor {feature.tensor}."
    if preprocess["function"]:
        return f"An image, as {preprocess['function']} prepares it."
    height, width = preprocess["size"]
    size = f"{width} x {height}"
    scaled = f"to a short side of {preprocess['short_side']}" if preprocess["short_side"] else "to cover the frame"
    fitted = {
        "stretch": f"stretched to {size}",
        "letterbox": f"scaled to fit {size} and padded with {preprocess['pad']}, aligned {preprocess['align']}",
        "crop": f"scaled {scaled} and centre-cropped to {size}",
    }[preprocess["resize"]]
    color = preprocess["color"].replace("rgb", "RGB").replace("bgr", "BGR")
    if feature.color:
        return f"A {'gray' if color == 'gray' else 'colour'} image, {fitted}. The package normalises it."
    values = "pixels in 0-255"
    if np.dtype(feature.tensor_dtype).kind == "f":
        values = f"(pixel - {_numbers(preprocess['mean'])}) / {_numbers(preprocess['std'])}, with {values}"
    return f"An image {fitted}, as {color} in {preprocess['layout'].upper()} order: {values}."


def _numbers(value: float | list[float]) -> str:
    return f"[{', '.join(map(_numbers, value))}]" if isinstance(value, list) else f"{value:g}"
