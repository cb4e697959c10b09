"""The SDK's NMS configuration, worked out from the parsed network, since layer names differ from model to model."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError, listing
from stages.lib.graph.session import Chain
from stages.lib.step.console import warn
from stages.targets.hailo.network import Network, Port
from stages.targets.hailo.settings import NmsSettings

BOX_SIDES = 4
USUAL_REGRESSION_LENGTH = 16
OUTPUTS_OF_A_SCALE = {
    "yolov5": (1, "one output a scale, with anchors x (5 + classes) channels"),
    "yolov8": (2, "two outputs a scale: boxes, then classes"),
    "yolox": (3, "three outputs a scale: boxes, objectness and classes"),
}


@dataclass(frozen=True)
class Nms:
    meta_arch: str
    config: dict[str, Any]
    logit_layers: list[str]
    """The layers that need a sigmoid added, since the cut left theirs out."""


def plan_nms(
    settings: NmsSettings,
    network: Network,
    size: list[int],
    find_anchors: Callable[[list[Port]], list[list[float]]],
) -> Nms:
    """`size` is the image's height and width. `find_anchors` is asked only if the settings give none."""
    meta_arch = settings.meta_arch
    scales = _scales(meta_arch, network, size)
    config: dict[str, Any] = {
        "nms_scores_th": settings.score_threshold,
        "nms_iou_th": settings.iou_threshold,
        "image_dims": size,
        "max_proposals_per_class": settings.max_per_class,
    }
    if meta_arch == "yolov5":
        scored = [ports[0] for ports in scales.values()]
        anchors = _in_whole_pixels(sorted(settings.anchors or find_anchors(scored), key=np.mean))
        if len(anchors) != len(scales):
            raise UserError(f"`nms`: the body has {len(scales)} scales, and there are anchors for {len(anchors)}.")
        decoders = [
            {"w": sizes[::2], "h": sizes[1::2], "encoded_layer": port.bare_layer}
            for port, sizes in zip(scored, anchors, strict=True)
        ]
        classes = {_channels(port) / (len(sizes) // 2) - 5 for port, sizes in zip(scored, anchors, strict=True)}
        config["background_removal"] = False
    elif meta_arch == "yolov8":
        usual = BOX_SIDES * USUAL_REGRESSION_LENGTH
        pairs = [sorted(ports, key=lambda port: _channels(port) != usual) for ports in scales.values()]
        decoders = [{"reg_layer": box.bare_layer, "cls_layer": score.bare_layer} for box, score in pairs]
        scored = [score for _, score in pairs]
        classes = {_channels(port) for port in scored}
        if any(_channels(box) % BOX_SIDES for box, _ in pairs):
            raise _misfit(meta_arch, network)
        config |= {"regression_length": _channels(pairs[0][0]) // BOX_SIDES, "background_removal": False}
    else:
        triples = [_yolox_roles(ports, network) for ports in scales.values()]
        keys = ("reg_layer", "objectness_layer", "cls_layer")
        decoders = [{key: port.bare_layer for key, port in zip(keys, triple, strict=True)} for triple in triples]
        scored = [port for triple in triples for port in triple[1:]]
        classes = {_channels(triple[2]) for triple in triples}
        config["number_of_detection_heads"] = len(scales)

    count = classes.pop()
    if classes or count < 1 or count % 1:
        raise _misfit(meta_arch, network)
    config["classes"] = int(count)
    config["bbox_decoders"] = [
        {"name": f"bbox_decoder_{stride}", "stride": stride, **decoder}
        for stride, decoder in zip(scales, decoders, strict=True)
    ]
    return Nms(meta_arch, config, [port.bare_layer for port in scored if port.op != "Sigmoid"])


def _scales(meta_arch: str, network: Network, size: list[int]) -> dict[int, list[Port]]:
    """The outputs by stride, finest first."""
    scales = defaultdict(list)
    for port in network.outputs:
        if len(port.chip_shape) != 3:
            raise _misfit(meta_arch, network)
        stride = size[0] // port.chip_shape[0]
        if [side * stride for side in port.chip_shape[:2]] != size:
            raise _misfit(meta_arch, network)
        scales[stride].append(port)
    if any(len(ports) != OUTPUTS_OF_A_SCALE[meta_arch][0] for ports in scales.values()):
        raise _misfit(meta_arch, network)
    return dict(sorted(scales.items()))


def _yolox_roles(ports: list[Port], network: Network) -> tuple[Port, Port, Port]:
    box = min(ports, key=lambda port: (_channels(port) != BOX_SIDES, port.op == "Sigmoid"))
    objectness, classes = sorted((port for port in ports if port is not box), key=_channels)
    if (_channels(box), _channels(objectness)) != (BOX_SIDES, 1):
        raise _misfit("yolox", network)
    return box, objectness, classes


def _channels(port: Port) -> int:
    return port.chip_shape[-1]


def _in_whole_pixels(anchors: list[list[float]]) -> list[list[int]]:
    """A HEF stores anchors as integers."""
    rounded = [[max(1, round(size)) for size in scale] for scale in anchors]
    if rounded != anchors:
        changes = (abs(new / old - 1) for new, old in zip(chain(*rounded), chain(*anchors), strict=True))
        warn(
            f"a HEF stores anchors in whole pixels, so {anchors} are rounded to {rounded}. That changes a box's size "
            f"by up to {max(changes):.1%}, and the scores include it. Without `nms`, tail.onnx keeps them exact."
        )
    return rounded


def _misfit(meta_arch: str, network: Network) -> UserError:
    found = listing((f"{port.tensor} {port.shape}" for port in network.outputs), most=12)
    return UserError(
        f"`nms.meta_arch: {meta_arch}` needs {OUTPUTS_OF_A_SCALE[meta_arch][1]}. The body gives {found}. "
        "Check `meta_arch`, and end `cut.outputs` at the detection head's last convolutions."
    )


def read_anchors(chain: Chain, feeds: Mapping[str, np.ndarray], ports: list[Port]) -> list[list[float]]:
    """Runs the YOLOv5 decoder that the cut left in the tail. At a score of one half, each box has its anchor's size.

    The rows come anchor by anchor, so the length of each run of equal sizes tells which scale it belongs to.
    """
    halves = {port.tensor: np.full(port.shape, 0.5 if port.op == "Sigmoid" else 0, port.dtype) for port in ports}
    cells = {math.prod(port.chip_shape[:2]) for port in ports}
    for rows in chain.after(feeds, halves).values():
        if rows.ndim != 3 or rows.shape[2] <= 5:
            continue
        sizes = np.round(rows[0, :, 2:4].astype(np.float64), 3).tolist()
        anchors: dict[int, list[float]] = {}
        for size, run in itertools.groupby(sizes):
            anchors.setdefault(len(list(run)), []).extend(size)
        if anchors.keys() == cells and min(min(scale) for scale in anchors.values()) > 0:
            return list(anchors.values())
    raise UserError("`nms`: the graph does not show its anchors. Give them in pixels, as `nms.anchors`.")
