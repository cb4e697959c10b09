"""One image's result: `detections` that each have `keypoints`, or `keypoints` alone. A keypoint is [x, y, score]."""

from typing import Any

from stages.lib.samples.resize import Geometry
from stages.lib.scoring.decoding import Decoding
from stages.lib.scoring.outputs import Arrays
from stages.tasks.pose.decoder import KeypointDecoder, listed, one_object, one_object_on_source
from stages.tasks.pose.settings import PoseTask


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    assert isinstance(decoding.task, PoseTask)
    if decoding.task.shows_one_object:
        return {"keypoints": listed(one_object_on_source(one_object(outputs, decoding), geometry))}
    return KeypointDecoder(decoding).results(outputs, geometry)
