"""The decoding in words, for an export's manifest."""

from collections.abc import Iterator

from stages.lib.scoring.decoding import (
    IF_LOGITS,
    TO_IMAGE,
    Arrays,
    Decoding,
    axes_of,
    origin,
)
from stages.tasks.detection.porting import box_steps
from stages.tasks.pose.results import USUAL_COLUMNS, KeypointDecoder, one_object
from stages.tasks.pose.settings import PoseTask

SCORES = f"A keypoint with no score gets 1. Look at the scores: {IF_LOGITS[0].lower()}{IF_LOGITS[1:]}"


def steps(outputs: Arrays, decoding: Decoding[PoseTask]) -> Iterator[str]:
    task = decoding.task
    if not task.shows_one_object:
        columns = ", ".join(task.keypoint_columns or USUAL_COLUMNS)
        yield from box_steps(KeypointDecoder(decoding), outputs, f"its keypoints, each with {columns}")
        yield f"Scale and map the keypoints as their boxes, but do not clip them. {SCORES}"
        return
    if task.crops:
        yield (
            f"The image must show one object. With labels, it was scored on each object's box, widened "
            f"{task.box_scale} times and then grown to the input's proportions. Crop it likewise first."
        )
    yield from _one_object(outputs, decoding, task)
    yield SCORES
    yield f"Add 0.5 to x and y. {TO_IMAGE} Then subtract 0.5 again."


def _one_object(outputs: Arrays, decoding: Decoding[PoseTask], task: PoseTask) -> Iterator[str]:
    size = decoding.input_size
    if task.format == "heatmaps":
        [value] = decoding.chosen(outputs).values()
        yield origin(outputs, decoding, axes_of(value, size, "keypoint"))
        yield "A keypoint is its map's highest cell, and its score is that cell's value."
        yield "Along x and y, move it a quarter of a cell towards its higher neighbour."
        yield "Multiply by the input's side over the map's."
    elif task.format == "simcc":
        yield origin(outputs, decoding, "[keypoint, bins along x] and [keypoint, bins along y]")
        yield "Take each highest bin, times the input's side over the number of bins. The score is the lower peak."
    else:
        columns = ", ".join(task.keypoint_columns) if task.keypoint_columns else "x and y first"
        yield origin(outputs, decoding, f"{len(one_object(outputs, decoding))} keypoints, each with {columns}")
        height, width = task.box_frame or size
        yield f"Multiply x by {size[1] / width:g} and y by {size[0] / height:g}, for the input's pixels."
