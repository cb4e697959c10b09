"""Chooses the package's inputs and outputs, and checks the settings that refer to them.

With `nms`, the body is first extended with the task's decoder, to end in the two arrays that Apple's NMS stage reads.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from stages.lib.convert.decoder import BuiltInDecoder
from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.interface import Interface
from stages.lib.graph.nodes import dtype, is_static, name_of, shape
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.samples.preprocessing import ImageInput, image_inputs
from stages.lib.step.console import warn
from stages.lib.step.files import read_names
from stages.lib.step.job import Job
from stages.targets.coreml.features import (
    CLASS_PROBABILITIES,
    RAW_CONFIDENCE,
    RAW_COORDINATES,
    RESERVED,
    Feature,
    Features,
    identifier,
    unused,
)
from stages.targets.coreml.settings import CoremlSettings

# Between an ML Program and the NMS stage, Core ML mixes up the rows unless the number of classes suits it
# (apple/coremltools issue 2445). A multiple of 80 is what is reported to work.
CLASS_STEP = 80


def choose_features(job: Job, body: ir.Graph, interface: Interface, classes: list[str] | None) -> Features:
    settings = CoremlSettings.of(job)
    features = replace(name_features(body, settings.rename), classes=classes, nms=settings.nms is not None)
    if settings.input == "image":
        features = _with_images(features, image_inputs(interface, job.preprocess))
    if classes is not None:
        features = replace(features, scores=_scores(job, features, interface, len(classes)))
        if features.scores and (twice := [name for name, count in Counter(classes).items() if count > 1]):
            warn(f"{job.name}: {CLASS_PROBABILITIES} has one entry per name, and `classes` repeats {listing(twice)}.")
    known = [feature.name for feature in features.inputs] + features.output_names
    if len(set(known)) < len(known):
        raise UserError(
            f"`nms` names its outputs {listing(features.output_names)}. Use `rename` on the input of that name."
        )
    for name in settings.metadata.descriptions:
        if name not in known:
            raise UserError(
                f"`metadata.descriptions`: the package has no {name!r}.{suggest(name, known)} "
                f"After `rename`, its inputs and outputs are {listing(known, 20)}."
            )
    return features


def name_features(body: ir.Graph, rename: Mapping[str, str]) -> Features:
    """`rename` may give a tensor by its ONNX name, or by the name that it would otherwise get."""
    tensors = [name_of(value) for value in (*body.inputs, *body.outputs)]
    known = {identifier(tensor): tensor for tensor in tensors} | {tensor: tensor for tensor in tensors}
    chosen: dict[str, str] = {}
    for old, new in rename.items():
        if old not in known:
            raise UserError(
                f"`rename`: {old!r} is not an input or output.{suggest(old, tensors)} They are {listing(tensors, 20)}."
            )
        if new in RESERVED:
            raise UserError(f"`rename`: Core ML keeps the name {new!r} for itself. Choose another.")
        if new in chosen.values() or (new in tensors and new != known[old] and new not in rename):
            raise UserError(f"`rename`: two tensors would be named {new!r}. Choose another name.")
        chosen[known[old]] = new
    taken = set(chosen.values())

    def feature(value: ir.Value) -> Feature:
        tensor = name_of(value)
        name = chosen.pop(tensor, None) or unused(identifier(tensor), taken)
        # `check_support` reports an open shape, with the node that causes it.
        dims = shape(value) if is_static(value) else []
        kind = dtype(value)
        whole = kind.kind in "iu" and (kind.itemsize > 1 or value.is_graph_output())
        return Feature(name, dims or [1], "int32" if whole else "float32", tensor, dims, kind.name)

    return Features([feature(value) for value in body.inputs], [feature(value) for value in body.outputs])


def _with_images(features: Features, images: Mapping[str, ImageInput]) -> Features:
    if not any(each.tensor in images for each in features.inputs):
        raise UserError("`input: image`: no input of this model is an image. Use `input: tensor`.")
    inputs = [_as_image(each, images[each.tensor]) if each.tensor in images else each for each in features.inputs]
    return replace(features, inputs=inputs)


def _as_image(feature: Feature, image: ImageInput) -> Feature:
    if image.channels not in (1, 3):
        raise UserError(
            f"`input: image`: a Core ML image has one or three channels, and {image.name!r} has {image.channels}. "
            "Use `input: tensor`."
        )
    dims = [1, image.channels, *image.size]
    if math.prod(feature.shape) != math.prod(dims):
        raise UserError(
            f"`input: image`: Core ML takes one image at a time, and {image.name!r} has the shape {feature.shape}. "
            "Export the model with a batch of 1, or use `input: tensor`."
        )
    return replace(feature, shape=dims, dtype="float32", color=image.color, layout=image.layout)


def read_classes(job: Job) -> list[str] | None:
    if (path := job.file("classes")) is None:
        listed = CoremlSettings.of(job).classes
        return listed if isinstance(listed, list) else None
    if not (names := read_names(path)):
        raise UserError(f"`classes`: {path} is empty. Write one class name a line.")
    return names


def _scores(job: Job, features: Features, interface: Interface, count: int) -> str | None:
    """The output that makes the package a classifier, if it can be one."""
    wanted = job.task.outputs or [output["name"] for output in interface["outputs"]]
    found = [output for output in features.outputs if output.tensor in wanted]
    if job.task.type != "classification":
        return None
    if job.task.function or len(found) != 1 or interface["batch"] != 1:
        warn(
            f"{job.name}: the package does not end in one row of class scores, so it is not a Core ML classifier. "
            "`classes` goes into its metadata only."
        )
        return None
    if (length := math.prod(found[0].shape)) != count:
        raise UserError(
            f"`classes` has {count} names, and the output {found[0].tensor!r} has {length} scores. "
            "Give one name for each, in order, with no title line."
        )
    return found[0].name


def append_decoder(
    job: Job, body: ir.Model, interface: Interface, samples: Sequence[Arrays], names: list[str] | None
) -> list[str]:
    """Replaces the body's outputs, and returns the class names. `samples` holds the body's inputs."""
    decoder = BuiltInDecoder(job, body.graph, interface, [*map(Session(body, optimize=False).run, samples)])
    names = _class_names(job, names, decoder.classes)
    if decoder.highest_class >= len(names):
        raise UserError(f"`classes` has {len(names)} names, and the model gives the class {decoder.highest_class}.")
    editor = Editor(body)
    build = Builder(editor, label="decode")
    found = decoder.graph_decoder(build).decode()

    # Vision takes the sum of a row for the box's confidence, so only the best class keeps its score.
    is_best = build("Equal", found.labels, np.arange(padded_count(len(names)), dtype=np.int64))
    confidence = build("Mul", build.cast(is_best, np.float32), found.scores)
    confidence.name, found.boxes.name = editor.fresh(RAW_CONFIDENCE), editor.fresh(RAW_COORDINATES)
    body.graph.outputs[:] = [confidence, found.boxes]
    editor.tidy()
    for unread in [value for value in body.graph.inputs if not value.uses()]:
        body.graph.inputs.remove(unread)
    return names


def padded_count(classes: int) -> int:
    return -(-classes // CLASS_STEP) * CLASS_STEP


def _class_names(job: Job, names: list[str] | None, count: int | None) -> list[str]:
    if names is None:
        if count is None:
            raise UserError("`nms`: the outputs do not show how many classes there are. List their names in `classes`.")
        warn(f"{job.name}: without `classes`, Vision will label the boxes 'class 0', 'class 1' and so on.")
        return [f"class {index}" for index in range(count)]
    if count not in (None, len(names)):
        raise UserError(
            f"`classes` has {len(names)} names, and the model scores {count} classes. "
            "Give one name for each, in order, with no title line."
        )
    return names
