"""An .mlpackage: reading it without changing it, writing it with the same bytes every time, and Apple's NMS stage.

That stage is the second model of a pipeline. How it is added, and run on Linux, follows NonMaximumSuppression.proto and
the validators in coremltools' source.
"""

import importlib
import json
import platform
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from stages.lib.declare.errors import UserError
from stages.lib.declare.target import NmsSettings
from stages.targets.coreml.features import CONFIDENCE, COORDINATES, Arrays
from stages.targets.coreml.tools import Program, ct

MANIFEST = "Manifest.json"
SPEC = "Data/com.apple.CoreML/model.mlmodel"
WEIGHTS = "Data/com.apple.CoreML/weights"
UNBOUNDED = -1


def check_platform() -> None:
    """Where coremltools has no wheel, it installs without the library that reads and writes weights."""
    try:
        importlib.import_module("coremltools.libmilstoragepython")
    except ImportError:
        raise UserError(
            f"coremltools cannot handle weights on this machine ({platform.system()}, {platform.machine()}). "
            "Run in a container, which is x86-64: EDGEKILN_RUNTIME=docker."
        ) from None


def read_spec(package: Path) -> Any:
    return ct.proto.Model_pb2.Model.FromString((package / SPEC).read_bytes())


def read_program(package: Path) -> Program:
    """The network, without any NMS stage. MLModel is not used, as it would rewrite the manifest."""
    from coremltools.converters.mil.frontend.milproto.load import load

    try:
        spec = read_spec(package)
        network = spec.pipeline.models[0] if spec.HasField("pipeline") else spec
        return load(network, network.specificationVersion, str(package / WEIGHTS))
    except (DecodeError, OSError, RuntimeError, ValueError, IndexError) as error:
        raise UserError(
            f"{package} is damaged: {str(error).strip()[:200]}. Run `dvc checkout --force` to restore it."
        ) from None


def write_spec(package: Path, spec: Any) -> None:
    """Also removes what differs from one save to the next: the order of maps, random ids and file modes."""
    (package / SPEC).write_bytes(spec.SerializeToString(deterministic=True))
    manifest = json.loads((package / MANIFEST).read_bytes())
    items = manifest["itemInfoEntries"]
    ids = {old: str(uuid.uuid5(uuid.NAMESPACE_URL, item["path"])).upper() for old, item in items.items()}
    manifest["itemInfoEntries"] = {ids[old]: item for old, item in items.items()}
    manifest["rootModelIdentifier"] = ids[manifest["rootModelIdentifier"]]
    # Formatted as coremltools does it, so that loading the package changes no byte.
    (package / MANIFEST).write_text(json.dumps(manifest, indent=4, sort_keys=True) + "\n")
    for path in (package, *package.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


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
