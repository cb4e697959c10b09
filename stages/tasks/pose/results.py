"""One image's result: `detections` that each have `keypoints`, or `keypoints` alone. A keypoint is [x, y, score]."""

from typing import Any

from stages.lib.samples.resize import Geometry
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.distance import distance_of_keypoints
from stages.lib.scoring.outputs import Arrays
from stages.tasks.detection.distance import confidence_of, distance_of_detections
from stages.tasks.pose.decoder import KeypointDecoder, listed, one_object, one_object_on_source
from stages.tasks.pose.settings import PoseTask


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    assert isinstance(decoding.task, PoseTask)
    if decoding.task.shows_one_object:
        return {"keypoints": listed(one_object_on_source(one_object(outputs, decoding), geometry))}
    return KeypointDecoder(decoding).results(outputs, geometry)


def distance(expected: dict[str, Any], given: dict[str, Any]) -> float:
    if "keypoints" in expected:
        return distance_of_keypoints(expected["keypoints"], given["keypoints"])
    return distance_of_detections(expected["detections"], given["detections"])


def confidence(outputs: Arrays, decoding: Decoding) -> float:
    assert isinstance(decoding.task, PoseTask)
    if decoding.task.shows_one_object:
        return float(one_object(outputs, decoding)[:, 2].mean())
    return confidence_of(KeypointDecoder(decoding).detect(outputs))
