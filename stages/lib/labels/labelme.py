"""LabelMe's labels: a JSON file for each image, with a class name and points for each shape."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import ORIENTED
from stages.lib.labels.classes import ClassNumbers
from stages.lib.labels.common import Labelled, Labels, Source, check_size, is_number, parse_json
from stages.lib.labels.matching import match_files

# A file may hold a copy of its image.
MAX_BYTES = 256 << 20
KEPT_KEYS = {"shapes", "imageWidth", "imageHeight", "label", "points", "shape_type", "group_id", "difficult"}
IGNORED = "__ignore__"
CIRCLE_CORNERS = 64

Shape = dict[str, Any]


def read_labelme(source: Source, first: int | None = None) -> Labels:
    """Shapes with the same class and `group_id` are one object. An image with no file has no labels."""
    files = source.files(".json")
    matches, documents = match_files(files, source), {file: parse_json(file, KEPT_KEYS, MAX_BYTES) for file in files}
    shapes = {file: _shapes(file, each) for file, each in documents.items() if _is_labelme(each)}
    used = (_name(shape) for row in shapes.values() for shape in row if _name(shape) != IGNORED)
    numbers = ClassNumbers(source.task, source.listed_names(), used, first)
    labels = Labels({}, numbers.names, numbers.ranked, in_sorted_order=numbers.ranked is not None)
    for index, file in matches.items():
        if file not in shapes:
            raise UserError(f"{file} is not a LabelMe file: it has no `shapes`. For COCO labels, name the file itself.")
        check_size(file, source.samples[index], documents[file].get("imageWidth"), documents[file].get("imageHeight"))
        parts: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
        for place, shape in enumerate(shapes[file]):
            if _name(shape) == IGNORED:
                labels.left_out[f"labelled {IGNORED}"] += 1
            elif outline := _outline(shape, file):
                group = shape.get("group_id")
                parts[_name(shape), f"shape {place}" if group is None else str(group)].append(outline)
            else:
                labels.left_out[f"drawn as a {str(shape.get('shape_type'))[:20]}"] += 1
        labels.by_sample[index] = [
            Labelled(_box(outlines), numbers.of_name(name, str(file)), outline=outlines)
            for (name, _), outlines in parts.items()
        ]
    return labels


def _is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


def _shapes(file: Path, document: dict[str, Any]) -> list[Shape]:
    shapes = document["shapes"] or []
    if not isinstance(shapes, list) or not all(isinstance(shape, dict) for shape in shapes):
        raise UserError(f"{file} is not a LabelMe file: its `shapes` must be a list of objects.")
    return shapes


def _name(shape: Shape) -> str:
    return "" if shape.get("label") is None else str(shape["label"]).strip()


def _outline(shape: Shape, file: Path) -> list[float] | None:
    """A polygon, as x, y, x, y and so on. Points and lines have none."""
    kind, points = shape.get("shape_type") or "polygon", shape.get("points")
    if kind in ("rotation", "oriented_rectangle"):
        raise UserError(f"{file}: the shape {_name(shape)[:40]!r} is a turned rectangle. {ORIENTED}")
    if kind not in ("polygon", "rectangle", "circle"):
        return None
    are_pairs = isinstance(points, list) and all(isinstance(each, list) and len(each) == 2 for each in points)
    if not (points and are_pairs and len(points) >= 2 and all(is_number(x) and is_number(y) for x, y in points)):
        raise UserError(
            f"{file}: the shape {_name(shape)[:40]!r} needs `points` of [x, y] in pixels, not {str(points)[:60]}."
        )
    flat = [float(value) for point in points for value in point]
    if kind == "rectangle":
        left, top, right, bottom = _box([flat])
        return [left, top, right, top, right, bottom, left, bottom]
    if kind == "circle":
        (x, y), radius = points[0], math.dist(*points[:2])
        angles = (2 * math.pi * step / CIRCLE_CORNERS for step in range(CIRCLE_CORNERS))
        return [round(each, 3) for at in angles for each in (x + radius * math.cos(at), y + radius * math.sin(at))]
    return flat


def _box(outlines: list[list[float]]) -> list[float]:
    xs, ys = ([value for outline in outlines for value in outline[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), max(xs), max(ys)]
