"""COCO JSON labels."""

import math
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError, listing
from stages.lib.declare.task import is_background
from stages.lib.labels.classes import ClassNumbers
from stages.lib.labels.common import (
    CROWD,
    Labelled,
    Labels,
    Sample,
    Source,
    Wanted,
    check_size,
    is_number,
    parse_json,
    whole_number,
)
from stages.lib.labels.matching import match_names

MAX_BYTES = 1 << 30
# Outlines are nine tenths of a COCO file, so they are kept only where they are wanted.
KEPT_KEYS = {"images", "annotations", "categories", "id", "file_name", "width", "height", "name", "supercategory"}
KEPT_KEYS |= {"image_id", "category_id", "bbox", "iscrowd"}
FURTHER_KEYS = {"boxes": set(), "outlines": {"segmentation", "counts", "size"}, "keypoints": {"keypoints", "area"}}

Record = dict[str, Any]


def read_coco(source: Source, ids: str | list[int], wanted: Wanted, first: int | None = None) -> Labels:
    """`ids` is `task.category_ids`. The classes below `first` are kept for the background."""
    path, samples = source.path, source.samples
    document = parse_json(path, KEPT_KEYS | FURTHER_KEYS[wanted], MAX_BYTES)
    images, annotations, categories = (_records(path, document, key) for key in ("images", "annotations", "categories"))
    names = {
        _category_id(path, category.get("id")): str(category.get("name", category["id"])) for category in categories
    }
    used = {whole_number(text) for text in {str(annotation.get("category_id")) for annotation in annotations}}
    numbers = ClassNumbers(
        source.task, {category: name for category, name in sorted(names.items()) if category in used}
    )
    are_words = any(whole_number(name) is None or name in numbers.names.values() for name in names.values())
    by_name = ids == "ranked" and numbers.by_name and are_words
    indices = _class_indices(names, ids, used, int(source.task.background_at == "first") if first is None else first)

    by_image: dict[str, int] = {}
    all_ids = [_image_id(image.get("id")) for image in images]
    if len(known := set(all_ids)) < len(all_ids):
        raise UserError(
            f"{path}: two of its `images` share an `id`, or have none, so their boxes cannot be told apart."
        )
    file_names = [str(image.get("file_name", "")) for image in images]
    for number, rows in match_names(file_names, path, source.root, samples).items():
        if len(rows) > 1:
            raise UserError(
                f"{path} lists {samples[number]['path']} more than once: ids {listing(all_ids[i] for i in rows)}."
            )
        check_size(path, samples[number], images[rows[0]].get("width"), images[rows[0]].get("height"))
        by_image[all_ids[rows[0]]] = number

    labels = Labels({number: [] for number in by_image.values()})
    for annotation in annotations:
        which = f"annotation {annotation['id']}" if "id" in annotation else "an annotation"
        if (image_id := _image_id(annotation.get("image_id"))) not in known:
            raise UserError(
                f"{path}: {which} has image_id {image_id[:40]}, which is not among its `images`. "
                "Correct the id, or delete the annotation."
            )
        if (owner := by_image.get(image_id)) is None:
            continue
        where = f"{path}: {which} of {samples[owner]['path']}"
        category = _category_id(path, annotation.get("category_id"))
        if category not in names:
            raise UserError(f"{where} has category_id {category}, out of the range of `categories`: {listing(names)}.")
        if category in indices:
            index = numbers.of_name(names[category], str(path)) if by_name else indices[category]
            labels.by_sample[owner].append(_object(annotation, index, where))
        else:
            labels.set_aside["of a category that `task.category_ids` does not list"] += 1
    _check_units(path, labels, samples)
    by_id = {index: names[category] for category, index in indices.items() if category in names}
    labels.names = numbers.names if by_name else by_id
    if ids == "ranked" and not by_name:
        labels.ranked = max(indices.values(), default=0) + 1
        labels.likely_ids = _without_parents(names, categories, used)
    return labels


def _records(path: Path, document: Any, key: str) -> list[Record]:
    records = document.get(key) if isinstance(document, dict) else None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UserError(
            f"{path} is not COCO JSON: it needs `images`, `annotations` and `categories`. Check its `{key}`."
        )
    return records


def _image_id(value: Any) -> str:
    """Some tools write 5 as "5", and pandas as 5.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _category_id(path: Path, value: Any) -> int:
    number = whole_number(str(value))
    if number is None or number < 0:
        raise UserError(f"{path}: a category's id must be a whole number from 0 up, not {str(value)[:40]!r}.")
    return number


def _class_indices(
    names: dict[int, str], setting: str | list[int], used: set[int | None], first: int
) -> dict[int, int]:
    if setting == "direct":
        return {category: category for category in names}
    order = setting if isinstance(setting, list) else sorted(names)
    has_background = any(is_background(names.get(each, "")) or (each == 0 and 0 not in used) for each in order[:1])
    return {category: index for index, category in enumerate(order, 0 if has_background else first)}


def _without_parents(names: dict[int, str], categories: list[Record], used: set[int | None]) -> list[int] | None:
    """Roboflow adds a category that only heads the others. Some models have a class for it, and some do not."""
    heads = {str(category.get("supercategory")) for category in categories}
    kept = [category for category, name in sorted(names.items()) if category in used or name not in heads]
    return kept if len(kept) < len(names) else None


def _object(annotation: Record, label: int, where: str) -> Labelled:
    points, area = annotation.get("keypoints") or [], annotation.get("area")
    if not isinstance(points, list) or len(points) % 3 or not all(map(is_number, points)):
        raise UserError(f"{where} needs `keypoints` of x, y and visibility for each point, not {str(points)[:60]}.")
    box, crowd = _corners(annotation.get("bbox"), where), annotation.get("iscrowd") in (1, "1")
    area = area if is_number(area) and area else None
    return Labelled(box, label, CROWD * crowd, annotation.get("segmentation") or None, points or None, area)


def _corners(bbox: Any, where: str) -> list[float]:
    try:
        x, y, width, height = map(float, bbox if isinstance(bbox, list) else [])
        if math.isfinite(x + y) and max(abs(x), abs(y)) < 1e9 and 0 <= width < 1e9 and 0 <= height < 1e9:
            return [round(value, 6) for value in (x, y, x + width, y + height)]
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"{where} needs a `bbox` of [x, y, width, height] in pixels, not {str(bbox)[:60]}.")


def _check_units(path: Path, labels: Labels, samples: list[Sample]) -> None:
    boxes = [(each.box, samples[number]) for number, row in labels.by_sample.items() for each in row]
    if boxes and all(max(left, top, right - left, bottom - top) <= 1.001 for (left, top, right, bottom), _ in boxes):
        raise UserError(
            f"{path}: no box is over a pixel wide, so they are in other units, probably normalised to 0-1. "
            "COCO boxes are [x, y, width, height] in pixels."
        )
    beyond = [
        sample for box, sample in boxes if box[2] > 1.1 * sample["width"] + 1 or box[3] > 1.1 * sample["height"] + 1
    ]
    if len(beyond) > 0.2 * len(boxes):
        raise UserError(
            f"{path}: {len(beyond)} of {len(boxes)} boxes lie far outside their image, as on {beyond[0]['path']}, "
            "so they are in other units, or are corners. COCO boxes are [left, top, width, height] in pixels."
        )
