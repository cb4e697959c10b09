"""TFLite metadata, by which MediaPipe Tasks, ML Kit and Android Studio know how to feed a file and read its outputs.

It is a flatbuffer by the published metadata_schema.fbs, version 1.5, and the class names are a zip archive after the
model. Each table below lists its fields in the schema's order. The schema's own Python classes come only with
MediaPipe, which is large and whose later versions send metrics.
"""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stages.targets.litert.ports import BOXES, CLASSES, COUNT, SCORES
from stages.targets.litert.program import DETECTION_OPERATOR, Port, Program

LABELS = "labels.txt"
_FEATURE, _IMAGE, _BOUNDING_BOX = map(np.uint8, (1, 2, 3))
_AXIS_LABELS, _VALUE_LABELS = map(np.uint8, (2, 3))
_NORMALIZATION = _BOUNDARIES = np.uint8(1)
_COLOR_SPACES = {"rgb": np.uint8(1), "gray": np.uint8(2)}
_ACTIVATIONS = ("none", "sigmoid", "softmax")
# The names by which readers tell a detector's outputs apart, and their descriptions.
_DETECTED = {
    BOXES: ("location", "Top, left, bottom and right of each box, as fractions of the input. The best comes first."),
    CLASSES: ("category", "The class of each box."),
    SCORES: ("score", "The score of each box."),
    COUNT: ("number of detections", "How many of the rows hold a box."),
}

Table = tuple[Any, ...]
"""A field is None, a NumPy scalar or array, a string, a table, or a list of strings or tables."""


@dataclass(frozen=True)
class Image:
    color: str
    resize: str
    mean: float | Sequence[float]
    std: float | Sequence[float]


@dataclass(frozen=True)
class Scores:
    """An output with a score for each class along its last axis."""

    name: str
    is_map: bool
    activation: str
    """What turns them into probabilities."""


@dataclass(frozen=True)
class Meaning:
    name: str = ""
    images: Mapping[str, Image] = field(default_factory=dict)
    task: str = ""
    scores: Scores | None = None
    names: Sequence[str] = ()
    """Of the classes."""


def describe(program: Program, meaning: Meaning) -> tuple[bytes, bytes]:
    """The metadata, and the archive that follows the model."""
    detects = program.operators[-1].code == DETECTION_OPERATOR
    names = meaning.names if detects or meaning.scores else ()
    files = [(LABELS, "One class name on each line.", _VALUE_LABELS if detects else _AXIS_LABELS)] if names else None
    inputs = [_input(port, meaning.images.get(port.name)) for port in program.inputs]
    outputs = [_detected(port, files) if detects else _output(port, meaning, files) for port in program.outputs]
    groups = [("detection_result", [_DETECTED[each][0] for each in (BOXES, CLASSES, SCORES)])] if detects else None
    custom = None
    if meaning.scores and meaning.scores.is_map:
        options = _flatbuffer((np.uint8(_ACTIVATIONS.index(meaning.scores.activation)), "1.0.0"), b"V001")
        custom = [("SEGMENTER_METADATA", np.frombuffer(options, np.uint8))]
    graph = (None, None, inputs, outputs, None, None, None, None, groups, custom)
    parser = "1.5.0" if custom else "1.2.0" if groups else "1.0.0"
    model = (meaning.name, "Built by edgekiln.", None, [graph], None, None, None, parser)
    return _flatbuffer(model, b"M001"), _archive(names)


def _tensor(
    name: str, description: str, content: Table, units: Any = None, stats: Any = None, files: Any = None
) -> Table:
    return name, description, None, content, units, stats, files


def _input(port: Port, image: Image | None) -> Table:
    if image is None:
        return _tensor(port.name, "An input of the source model, or of its cut.", (_FEATURE, ()))
    color, mean, std = image.color, image.mean, image.std
    fitted = f"An image, brought to this size by `resize: {image.resize}`"
    if port.takes_pixels and (levels := port.tensor.quantization):
        # Readers normalise and then quantize, so these two leave the pixels as they are.
        color, mean, std, description = "rgb", levels.zero_point, 1 / levels.scales[0], f"{fitted}, as RGB in 0-255."
    else:
        description = f"{fitted}, in {color.upper()} order, as (pixel - {mean}) / {std}."
    if color not in _COLOR_SPACES:
        # The schema has no such order, and a reader that took this for an image would feed it RGB.
        return _tensor(port.name, description, (_FEATURE, ()))
    pair = np.broadcast_arrays(*(np.array(each, np.float32).ravel() for each in (mean, std)))
    stats = (255 - pair[0]) / pair[1], -pair[0] / pair[1]
    return _tensor(port.name, description, (_IMAGE, (_COLOR_SPACES[color],)), [(_NORMALIZATION, tuple(pair))], stats)


def _output(port: Port, meaning: Meaning, files: Any) -> Table:
    if (scores := meaning.scores) is None or scores.name != port.name:
        task = f", whose task is `{meaning.task}`" if meaning.task else ""
        return _tensor(port.name, f"An output of the source model{task}, or of its cut.", (_FEATURE, ()))
    kind = (
        "A probability" if scores.activation == "none" else f"A logit, which a {scores.activation} makes a probability,"
    )
    if scores.is_map:
        content = _IMAGE, (_COLOR_SPACES["gray"],), (np.int32(1), np.int32(2))
        return _tensor(port.name, f"{kind} for each pixel and class.", content, files=files)
    return _tensor(port.name, f"{kind} for each class.", (_FEATURE, ()), files=files)


def _detected(port: Port, files: Any) -> Table:
    kind = (_BOUNDING_BOX, (np.array([1, 0, 3, 2], np.uint32), _BOUNDARIES)) if port.name == BOXES else (_FEATURE, ())
    content = (*kind, None if port.name == COUNT else (np.int32(2), np.int32(2)))
    return _tensor(*_DETECTED[port.name], content, files=files if port.name == CLASSES else None)


def _archive(names: Sequence[str]) -> bytes:
    if not names:
        return b""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        entry = zipfile.ZipInfo(LABELS)
        entry.create_system = 3
        archive.writestr(entry, "".join(f"{' '.join(name.split()) or '?'}\n" for name in names))
    return content.getvalue()


def _flatbuffer(root: Table, identifier: bytes) -> bytes:
    # The first step imports this module for its classes, and its toolchain need not have the package.
    import flatbuffers

    builder = flatbuffers.Builder()

    def written(item: Any) -> int:
        if isinstance(item, str):
            return int(builder.CreateString(item))
        if isinstance(item, np.ndarray):
            return int(builder.CreateNumpyVector(np.ascontiguousarray(item)))
        if isinstance(item, list):
            return int(builder.CreateVectorOfTables([*map(written, item)]))
        fields = [each if each is None or isinstance(each, np.generic) else written(each) for each in item]
        builder.StartObject(len(fields))
        for slot, each in enumerate(fields):
            if isinstance(each, np.generic):
                (builder.PrependUint8Slot if each.itemsize == 1 else builder.PrependInt32Slot)(slot, each.item(), 0)
            elif each is not None:
                builder.PrependUOffsetTRelativeSlot(slot, each, 0)
        return int(builder.EndObject())

    builder.Finish(written(root), identifier)
    return bytes(builder.Output())
