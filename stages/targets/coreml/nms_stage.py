"""Apple's NMS stage: adding it to a package as the second model of a pipeline, and running it on Linux.

Both follow NonMaximumSuppression.proto and the validators in coremltools' source.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stages.targets.coreml.features import CONFIDENCE, COORDINATES, Arrays
from stages.targets.coreml.settings import NmsSettings
from stages.targets.coreml.tools import ct

UNBOUNDED = -1


def with_nms(network: Any, settings: NmsSettings, classes: Sequence[str]) -> Any:
    """The spec of a pipeline. `network` is the spec of a model that gives the confidences, then the coordinates."""
    stage = ct.proto.Model_pb2.Model(specificationVersion=network.specificationVersion)
    stage.description.input.extend(network.description.output)
    for name, raw in zip((CONFIDENCE, COORDINATES), network.description.output, strict=True):
        array, columns = stage.description.output.add(name=name).type.multiArrayType, raw.type.multiArrayType.shape[1]
        array.dataType = raw.type.multiArrayType.dataType
        array.shapeRange.sizeRanges.add(lowerBound=0, upperBound=UNBOUNDED)
        array.shapeRange.sizeRanges.add(lowerBound=columns, upperBound=columns)

    nms, (confidence, coordinates) = stage.nonMaximumSuppression, network.description.output
    nms.confidenceInputFeatureName, nms.coordinatesInputFeatureName = confidence.name, coordinates.name
    nms.confidenceOutputFeatureName, nms.coordinatesOutputFeatureName = CONFIDENCE, COORDINATES
    nms.confidenceThreshold, nms.iouThreshold = settings.score_threshold, settings.iou_threshold
    nms.pickTop.perClass = True
    padding = range(len(classes), confidence.type.multiArrayType.shape[1])
    nms.stringClassLabels.vector.extend([*classes, *(f"unused {index}" for index in padding)])

    pipeline = ct.proto.Model_pb2.Model(specificationVersion=network.specificationVersion)
    pipeline.description.input.extend(network.description.input)
    pipeline.description.output.extend(stage.description.output)
    pipeline.description.metadata.CopyFrom(network.description.metadata)
    pipeline.pipeline.models.extend([network, stage])
    pipeline.pipeline.models[0].description.ClearField("metadata")
    return pipeline


def run_nms(stage: Any, inputs: Mapping[str, np.ndarray]) -> Arrays:
    """`stage` is the spec of the NMS model, as it was saved."""
    nms = stage.nonMaximumSuppression
    confidence, coordinates = inputs[nms.confidenceInputFeatureName], inputs[nms.coordinatesInputFeatureName]
    scores = confidence.max(axis=1)
    labels = confidence.argmax(axis=1) if nms.pickTop.perClass else np.zeros(len(scores))
    centres, sizes = np.hsplit(coordinates.astype(np.float64), 2)
    starts, ends, areas = centres - sizes / 2, centres + sizes / 2, sizes.prod(axis=1)

    order = np.argsort(-scores, kind="stable")
    remaining, kept = order[scores[order] >= nms.confidenceThreshold], []
    while len(remaining):
        best, remaining = remaining[0], remaining[1:]
        kept.append(best)
        overlap = np.minimum(ends[best], ends[remaining]) - np.maximum(starts[best], starts[remaining])
        shared = overlap.clip(0).prod(axis=1)
        overlaps = shared > nms.iouThreshold * (areas[best] + areas[remaining] - shared)
        remaining = remaining[~(overlaps & (labels[remaining] == labels[best]))]
    return {nms.confidenceOutputFeatureName: confidence[kept], nms.coordinatesOutputFeatureName: coordinates[kept]}
