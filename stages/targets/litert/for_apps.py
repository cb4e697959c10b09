"""What the first step works out for an application: how pixels and boxes are wrapped, and what the metadata says."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from stages.lib.convert.conversion import Conversion
from stages.lib.convert.decoder import BuiltInDecoder
from stages.lib.declare.errors import UserError
from stages.lib.declare.preprocess import PerChannel
from stages.lib.declare.target import LABEL_NAMES
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.metadata import class_names
from stages.lib.graph.nodes import name_of, shape
from stages.lib.int8.calibration import portable_session
from stages.lib.samples.preprocessing import GRAY_WEIGHTS, ImageInput, image_inputs
from stages.lib.scoring.maps import are_logits, are_probabilities, planes
from stages.lib.step.console import say
from stages.lib.step.job import Job
from stages.targets.litert.metadata import Image, Meaning, Scores
from stages.targets.litert.ports import DETECTED
from stages.targets.litert.program import Program
from stages.targets.litert.wrapping import Normalisation, Wrapping

_TINY = 1e-9
# There is room for this many times the candidates that these calibration samples need, counted in such steps.
_ROOM, _SAMPLES, _STEP = 1.5, 64, 50
# As in scoring.
_MOST = 4096
# Candidates for each box that may be kept: at least, and where there are no images to count them in.
_FEWEST_FOR_EACH_BOX, _FOR_EACH_BOX = 3, 10


def known_names(job: Job, conversion: Conversion) -> list[str]:
    if not job.has_task:
        return []
    stated = job.task.classes or class_names(conversion.prepared.model.metadata_props)
    return replace(job.task, classes=stated).names_or(job.planned(LABEL_NAMES))


def wrapping(job: Job, conversion: Conversion, body: Program, to_float: Callable[[ir.Model], Program]) -> Wrapping:
    pixels = {name: _normalisation(image) for name, image in conversion.pixels.images.items()}
    if (decoder := conversion.decoder) is None:
        return Wrapping(pixels)
    if taken := [port.name for port in body.inputs if port.name in DETECTED]:
        raise UserError(f"`nms` names an output {taken[0]!r}, and so is an input named. Rename that input.")
    classes = decoder.classes or len(known_names(job, conversion))
    if decoder.highest_class >= classes:
        raise UserError("`nms`: the outputs do not show how many classes there are. List all in `task.classes`.")
    most, nms = decoder.rows, decoder.nms
    options = {
        **dict.fromkeys(("max_detections", "detections_per_class"), most),
        "max_classes_per_detection": 1,
        "use_regular_nms": True,
        "nms_score_threshold": max(float(nms.score_threshold), _TINY),
        # The operator always suppresses, and with 1 it drops nothing.
        "nms_iou_threshold": max(float(nms.iou_threshold), _TINY) if job.task.in_effect()["nms"] else 1.0,
    }
    return Wrapping(pixels, to_float(_before_nms(decoder, body, classes, _shortlist(conversion, decoder))), options)


def _shortlist(conversion: Conversion, decoder: BuiltInDecoder) -> int:
    """How many candidates the file decodes. Its shapes are fixed, and the operator's time grows with this."""
    calibration, body = conversion.calibration, conversion.parts.body
    if calibration.samples.synthetic:
        return _FOR_EACH_BOX * decoder.rows
    outputs = calibration.each(portable_session(body).run, calibration.affordable(body, _SAMPLES), "candidates", 1)
    needed = decoder.candidates_needed(outputs, [*range(_STEP, _MOST, _STEP), _MOST])
    most = min(max(_FEWEST_FOR_EACH_BOX * decoder.rows, math.ceil(_ROOM * needed)), _MOST)
    say(f"nms: up to {most} candidates are decoded, and {needed} give every box of the calibration samples")
    return most


def _mean_and_std(image: ImageInput) -> tuple[PerChannel, PerChannel]:
    return (image.preprocess.mean, image.preprocess.std) if image.is_float else (0, 1)


def _normalisation(image: ImageInput) -> Normalisation:
    order = {"gray": np.array([GRAY_WEIGHTS]), "bgr": np.eye(3)[::-1]}.get(image.color, np.eye(3))
    mean, std = (np.broadcast_to(np.array(each, float), len(order)) for each in _mean_and_std(image))
    return Normalisation(order / std[:, None], -mean / std)


def _before_nms(decoder: BuiltInDecoder, body: Program, classes: int, most: int) -> ir.Model:
    """From the body's outputs, as the file stores them, to encoded boxes [1, N, 4] and scores [1, N, classes]."""
    model = decoder.alone()
    editor = Editor(model)
    build = Builder(editor, label="decode")
    for index, (value, port) in enumerate(zip(model.graph.inputs, body.outputs, strict=True)):
        value.shape = ir.Shape(port.tensor.shape)
        model.graph.outputs[index] = build.transpose(value, np.argsort(port.axes).tolist())
    found = decoder.graph_decoder(build).decode(most)
    x, y, width, height = (build.slice(found.boxes, 1, column, column + 1) for column in range(4))
    logarithms = build("Log", build("Max", build("Concat", height, width, axis=1), _TINY))
    labels, scores, boxes = (
        build.reshape(table, [1, *shape(table)])
        for table in (build.cast(found.labels, np.float32), found.scores, build("Concat", y, x, logarithms, axis=1))
    )
    # 1 in the column of the box's class, and 0 elsewhere, in operators that XNNPACK takes.
    away = build("Abs", build("Sub", labels, np.arange(classes, dtype=np.float32)))
    model.graph.outputs[:] = [boxes, build("Mul", build("Relu", build("Sub", 1.0, away)), scores)]
    editor.tidy()
    return model


def meaning(job: Job, conversion: Conversion, body: Program, with_names: bool) -> Meaning:
    """A cut body's tensors are not those that `preprocess` and `task` speak of, so it says less of them."""
    parts, preprocess = conversion.parts, job.preprocess
    described = {} if preprocess.function else image_inputs(conversion.prepared.interface, preprocess)
    images = {
        name: Image(each.color, preprocess.resize, *_mean_and_std(each))
        for name, each in described.items()
        if name in parts.inputs
    }
    names = known_names(job, conversion) if with_names else []
    if conversion.decoder:
        return Meaning(job.name, images, names=_fitted(names, conversion.decoder.classes or len(names)))
    source_outputs = [*map(name_of, conversion.prepared.model.graph.outputs)]
    chosen = job.task.outputs or source_outputs if job.has_task else []
    port = next((port for port in body.outputs if [port.name] == chosen), None)
    if port is None or port.tensor.dtype.kind != "f":
        return Meaning(job.name, images, task=job.task.type if job.has_task else "")
    outputs = [each[port.name].transpose(port.axes) for each in conversion.proof.expected]
    dims, image = port.tensor.shape, conversion.prepared.interface["image"]
    maps = (
        planes(outputs[0], (image["size"][0], image["size"][1])) if image and job.task.type == "segmentation" else None
    )
    is_map = maps is not None and (1, *maps.shape[1:], len(maps)) == dims
    if not (is_map or (job.task.type in ("classification", "multilabel") and max(dims, default=0) == np.prod(dims))):
        return Meaning(job.name, images, task=job.task.type)
    count = dims[-1] if is_map else max(dims)
    activation = "softmax" if count > 1 and job.task.type != "multilabel" else "sigmoid"
    is_raw = any(map(are_logits, outputs)) if is_map else not all(map(are_probabilities, outputs))
    scores = Scores(port.name, is_map, activation if is_raw else "none")
    return Meaning(job.name, images, job.task.type, scores, _fitted(names[-1:] if count == 1 else names, count))


def _fitted(names: list[str], count: int) -> list[str]:
    """One for each class, or none. Labels may name only the first classes."""
    return names and [*names, *(f"class {index}" for index in range(len(names), count))][:count]
