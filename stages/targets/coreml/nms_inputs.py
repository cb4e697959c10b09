"""`nms`: extends the body with the task's decoder, so that it ends in the two arrays that Apple's NMS stage reads."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import task_module
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.interface import Interface
from stages.lib.graph.nodes import is_static, name_of
from stages.lib.graph.runtime import Arrays, Session
from stages.lib.scoring.decoding import check_names
from stages.lib.step.console import warn
from stages.lib.step.job import Job
from stages.targets.coreml.features import RAW_CONFIDENCE, RAW_COORDINATES

# Between an ML Program and the NMS stage, Core ML mixes up the rows unless the number of classes suits it
# (apple/coremltools issue 2445). A multiple of 80 is what is reported to work.
CLASS_STEP = 80


def append_decoder(
    job: Job, body: ir.Model, interface: Interface, samples: Sequence[Arrays], names: list[str] | None
) -> list[str]:
    """Replaces the body's outputs, and returns the class names. `samples` holds the body's inputs."""
    if (image := interface["image"]) is None:
        raise UserError("`nms` needs a model that takes an image. Set `preprocess.layout`, or remove `nms`.")
    _check_model(body, interface)
    check_names(job.task, [name_of(value) for value in body.graph.outputs])
    session = Session(body, optimize=False)
    outputs = [session.run(sample) for sample in samples]
    editor = Editor(body)
    build = Builder(editor, label="decode")
    decoder = task_module(job.task.type, "graph_decoder").GraphDecoder(job.task, image["size"], build, outputs[0])
    found = decoder.decode()
    names = _class_names(job, names, found.classes)

    parts = [name_of(value) for value in (found.boxes, found.scores, found.labels)]
    session = Session(body, optimize=False, fetch=parts)
    for sample, expected in zip(samples, outputs, strict=True):
        boxes, scores, labels = session.run(sample).values()
        decoder.check(expected, boxes, scores, labels)
        if labels.max() >= len(names):
            raise UserError(f"`classes` has {len(names)} names, and the model gives the class {labels.max()}.")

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


def _check_model(body: ir.Model, interface: Interface) -> None:
    if interface["batch"] != 1:
        raise UserError(f"`nms` takes one image at a time, and the model has a batch of {interface['batch']}.")
    if changing := next((value for value in body.graph.outputs if not is_static(value)), None):
        raise UserError(
            f"`nms`: the size of the output {changing.name!r} depends on the image, as it does after the model's own "
            "NMS. Export the model without that step."
        )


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
