"""What Xcode shows of a package, and what an app can read from it."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from stages.lib.declare.preprocess import Preprocess
from stages.lib.graph.interface import ImageSpec
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.targets.coreml.features import CLASS_LABEL, CLASS_PROBABILITIES, CONFIDENCE, COORDINATES, Feature, Features
from stages.targets.coreml.settings import CoremlSettings

DATE = "com.github.apple.coremltools.conversion_date"
HEAD_NOTE = "head.onnx computes its inputs."
TAIL_NOTE = "tail.onnx computes the source's outputs from its own."
OUTPUT_TEXTS = {
    CLASS_LABEL: "The most likely class.",
    CLASS_PROBABILITIES: "The probability of each class.",
    CONFIDENCE: "A row for each box, with its score in the column of its class, and 0 elsewhere.",
    COORDINATES: "A row for each box: centre x, centre y, width and height, as fractions of the input image.",
}


def describe(description: Any, features: Features, job: Job, exported: Mapping[str, str]) -> None:
    """Fills in a Core ML ModelDescription. `exported` holds the exporter's own fields, such as the stride."""
    settings, source = CoremlSettings.of(job), read_json(job.graph_folder / "source.json")
    given, metadata = settings.metadata, description.metadata
    images = {image["name"]: image for image in read_json(job.graph_folder / "interface.json")["images"]}
    image_texts = {
        each.name: _image_text(each, images[each.tensor], job.preprocess)
        for each in features.inputs
        if each.tensor in images
    }
    tensor_texts = {each.name: f"The ONNX tensor {each.tensor}." for each in (*features.inputs, *features.outputs)}
    texts = OUTPUT_TEXTS | tensor_texts | image_texts
    for feature in (*description.input, *description.output):
        feature.shortDescription = given.descriptions.get(feature.name, texts[feature.name])

    summary = [f"Converted from {PurePosixPath(source['path']).name} (SHA-256 {source['sha256'][:12]})."]
    summary += [f"{name}: {text}" for name, text in image_texts.items()]
    summary += [HEAD_NOTE] if settings.cut and settings.cut.inputs else []
    summary += [TAIL_NOTE] if settings.cut and settings.cut.outputs else []
    metadata.shortDescription = " ".join(summary) if given.description is None else given.description
    metadata.author, metadata.license = given.author or "", given.license or ""
    metadata.versionString = given.version or ""

    fields = {**exported, "edgekiln.source": source["path"], "edgekiln.source_sha256": source["sha256"]}
    for image in list(images.values())[:1]:
        resolved = {"input": image["name"], "layout": image["layout"], "size": image["size"]}
        fields["edgekiln.preprocess"] = json.dumps(job.preprocess.to_json() | resolved)
    if features.classes:
        fields["classes"] = json.dumps(features.classes, ensure_ascii=False)
    metadata.userDefined.pop(DATE, None)
    metadata.userDefined.update(fields | given.user)


def _image_text(feature: Feature, image: ImageSpec, preprocess: Preprocess) -> str:
    if preprocess.function:
        return f"An image, as {preprocess.function} prepares it."
    height, width = image["size"]
    size = f"{width} x {height}"
    scaled = f"to a short side of {preprocess.short_side}" if preprocess.short_side else "to cover the frame"
    fitted = {
        "stretch": f"stretched to {size}",
        "letterbox": f"scaled to fit {size} and padded with {preprocess.pad}, aligned {preprocess.align}",
        "crop": f"scaled {scaled} and centre-cropped to {size}",
    }[preprocess.resize]
    color = "gray" if image["channels"] == 1 else preprocess.color.upper()
    if feature.color:
        return f"A {'gray' if color == 'gray' else 'colour'} image, {fitted}. The package normalises it."
    values = "pixels in 0-255"
    if np.dtype(feature.tensor_dtype).kind == "f":
        values = f"(pixel - {_numbers(preprocess.mean)}) / {_numbers(preprocess.std)}, with {values}"
    return f"An image {fitted}, as {color} in {image['layout'].upper()} order: {values}."


def _numbers(value: float | list[float]) -> str:
    return f"[{', '.join(map(_numbers, value))}]" if isinstance(value, list) else f"{value:g}"
