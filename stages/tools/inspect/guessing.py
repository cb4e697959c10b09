"""A first params.yaml entry for a model, from its graph. Whatever the graph does not settle gets a note."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from stages.prepare.interface import describe, image_layouts

IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
# Divisible by every usual stride.
ASSUMED_SIDE = 256
MOST_FINAL_BOXES = 300
_YOLOV5_ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]


@dataclass
class Guess:
    preprocess: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=lambda: {"type": "tensors"})
    cut: dict[str, Any] | None = None
    notes: dict[str, str] = field(default_factory=dict)

    def feed(self, graph: ir.Graph, size: Sequence[int] | None) -> None:
        """What `prepare` needs: the image's layout and size, and a value for each other input."""
        specs = [describe(value) for value in graph.inputs if not value.is_initializer()]
        images = [spec for spec in specs if image_layouts(spec["shape"])]
        if len(images) != 1:
            return
        layout, *others = image_layouts(images[0]["shape"])
        if others:
            self._assume("preprocess", "layout", layout, f"the input's shape also fits {others[0]}")
        axes = dict(zip(layout, images[0]["shape"], strict=True))
        sides = list(size or [axes["h"] or ASSUMED_SIDE, axes["w"] or ASSUMED_SIDE])
        if size:
            self.preprocess["size"] = sides
        elif None in (axes["h"], axes["w"]):
            self._assume("preprocess", "size", sides, "the graph leaves it open: use the size that you deploy at")
        if axes["c"] == 1:
            self.preprocess["color"] = "gray"
        for spec in specs:
            if spec is images[0]:
                continue
            if (spec["shape"] or [0])[-1] == 2 and "scale" not in spec["name"].lower():
                self._assume("inputs", spec["name"], [sides[::-1]], "taken for the image's width and height")
            else:
                self._assume("inputs", spec["name"], 1, "give the value that your application passes")

    def meaning(self, interface: Mapping[str, Any], normalises_itself: bool, decodes: bool) -> None:
        self.task = _task([output["shape"] or [] for output in interface["outputs"]], interface["batch"], decodes)
        self.notes["task"] = "from the outputs' shapes"
        if "anchors" in self.task:
            self.notes["task.anchors"] = "YOLOv5's defaults; the graph does not hold them"
        self.cut = {"outputs": "auto"} if decodes else None
        if image := interface["image"]:
            self._preprocessing(image, normalises_itself)

    def _preprocessing(self, image: Mapping[str, Any], normalises_itself: bool) -> None:
        classifies = self.task["type"] == "classification"
        usual = "the usual choice"
        if classifies:
            self._assume("preprocess", "resize", "crop", usual)
            self._assume("preprocess", "short_side", round(max(image["size"]) / 0.875), usual)
            self._assume("preprocess", "interpolation", "pil-bilinear", usual)
        else:
            letterboxed = self.task.get("format") in ("yolov5", "yolov8", "heads")
            self._assume("preprocess", "resize", "letterbox" if letterboxed else "stretch", usual)
        if not image["dtype"].startswith("float"):
            return
        scaling: dict[str, Any]
        if normalises_itself:
            scaling, usual = {"mean": 0, "std": 1}, "the graph seems to normalise the pixels itself"
        else:
            scaling = dict(IMAGENET) if classifies and image["channels"] == 3 else {"mean": 0, "std": 255}
        for key, value in scaling.items():
            self._assume("preprocess", key, value, usual)

    def _assume(self, section: str, key: str, value: Any, why: str) -> None:
        getattr(self, section)[key] = value
        self.notes[f"{section}.{key}"] = why


def _task(shapes: list[list[int | None]], batch: int, decodes: bool) -> dict[str, Any]:
    if detection := _detection(shapes, decodes):
        return {"type": "detection", **detection}
    shape = shapes[0]
    if len(shapes) == 1 and len(shape) > 1 and None not in shape and shape[0] == batch:
        if sum(side != 1 for side in shape[1:]) == 1:
            return {"type": "classification"}
        if len(shape) == 4 and image_layouts(shape):
            return {"type": "image"}
    return {"type": "tensors"}


def _detection(shapes: list[list[int | None]], decodes: bool) -> dict[str, Any] | None:
    ranks = sorted(len(shape) for shape in shapes)
    has_boxes = any(shape[-1:] == [4] for shape in shapes)
    if has_boxes and ranks in ([2, 2, 3], [1, 1, 2]):
        return {"format": "boxes"}
    if has_boxes and ranks == [3, 3] and shapes[0][1] == shapes[1][1]:
        # The original DETR scores COCO's 91 ids, and a class for no object.
        original = any(shape[-1] == 92 for shape in shapes)
        return {"format": "detr"} | ({"activation": "softmax", "category_ids": "direct"} if original else {})
    # A YOLOv5 of one class has six columns too, but thousands of rows.
    if ranks == [3] and decodes and shapes[0][2] == 6 and (shapes[0][1] or 0) <= MOST_FINAL_BOXES:
        return {"format": "boxes"}
    if ranks == [3] and decodes and shapes[0][1] and shapes[0][2]:
        return {"format": "yolov5" if shapes[0][1] > shapes[0][2] else "yolov8"}
    channels = {shape[1] for shape in shapes} if ranks == [4, 4, 4] else set()
    if len(channels) == 1 and (count := channels.pop() or 0) >= 18 and count % 3 == 0:
        finest_first = sorted(range(3), key=lambda index: -(shapes[index][2] or 0))
        return {"format": "heads", "anchors": [_YOLOV5_ANCHORS[finest_first.index(index)] for index in range(3)]}
    return None
