"""COCO JSON labels."""

import json
import math
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError, listing
from stages.lib.declare.task import Task
from stages.lib.labels.common import Labelled, Labels, Sample, Source, Wanted, check_size, folded, whole_number
from stages.lib.labels.matching import match_names
from stages.lib.step.files import read_text

MAX_BYTES = 1 << 30
# Outlines are nine tenths of a COCO file, so whatever is not wanted is dropped as it is parsed.
KEPT_KEYS = {"images", "annotations", "categories", "id", "file_name", "width", "height", "name", "supercategory"}
KEPT_KEYS |= {"image_id", "category_id", "bbox", "iscrowd"}
FURTHER_KEYS = {"boxes": set(), "outlines": {"segmentation", "counts", "size"}, "keypoints": {"keypoints", "area"}}

Record = dict[str, Any]


def read_coco(source: Source, ids: str | list[int], wanted: Wanted, first: int = 0) -> Labels:
    """`ids` is `task.category_ids`. The classes below `first` are kept for the background."""
    path, samples = source.path, source.samples
    document = _parse(path, KEPT_KEYS | FURTHER_KEYS[wanted])
    images, annotations, categories = (_records(path, document, key) for key in ("images", "annotations", "categories"))
    names = {
        _category_id(path, category.get("id")): str(category.get("name", category["id"])) for category in categories
    }
    used = {whole_number(text) for text in {str(annotation.get("category_id")) for annotation in annotations}}
    by_name = _indices_by_name(names, used, source.task) if ids == "ranked" else None
    indices = by_name or _class_indices(sorted(names), ids, used, first)

    by_image: dict[str, int] = {}
    all_ids = [_image_id(image.get("id")) for image in images]
    if len(set(all_ids)) < len(all_ids):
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
        if (owner := by_image.get(_image_id(annotation.get("image_id")))) is None:
            continue
        which = f"annotation {annotation['id']}" if "id" in annotation else "an annotation"
        where = f"{path}: {which} of {samples[owner]['path']}"
        category = _category_id(path, annotation.get("category_id"))
        if category not in names:
            raise UserError(f"{where} has category_id {category}, out of the range of `categories`: {listing(names)}.")
        if category in indices:
            labels.by_sample[owner].append(_object(annotation, indices[category], where))
    _check_units(path, labels, samples)
    labels.names = {index: names[category] for category, index in indices.items() if category in names}
    if ids == "ranked" and not by_name:
        labels.ranked = max(indices.values(), default=0) + 1
        labels.likely_ids = _without_parents(names, categories, used)
    return labels


def _parse(path: Path, kept: set[str]) -> Any:
    try:
        return json.loads(
            read_text(path, MAX_BYTES), object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k in kept}
        )
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} is nested too deeply, or holds too long a number, to be COCO labels.") from None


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


def _class_indices(ids: list[int], setting: str | list[int], used: set[int | None], first: int) -> dict[int, int]:
    if setting == "direct":
        return {category: category for category in ids}
    order = setting if isinstance(setting, list) else ids
    starts_with_background = order[:1] == [0] and 0 not in used
    return {category: index for index, category in enumerate(order, 0 if starts_with_background else first)}


def _indices_by_name(names: dict[int, str], used: set[int | None], task: Task) -> dict[int, int] | None:
    """If `task.classes` names every category that is used."""
    places = {folded(name): index for index, name in enumerate(task.classes or ())}
    indices = {category: places[folded(name)] for category, name in names.items() if folded(name) in places}
    return indices if used & names.keys() <= indices.keys() else None


def _without_parents(names: dict[int, str], categories: list[Record], used: set[int | None]) -> list[int] | None:
    """Roboflow adds a category that only heads the others. Some models have a class for it, and some do not."""
    heads = {str(category.get("supercategory")) for category in categories}
    kept = [category for category, name in sorted(names.items()) if category in used or name not in heads]
    return kept if len(kept) < len(names) else None


def _object(annotation: Record, label: int, where: str) -> Labelled:
    points, area = annotation.get("keypoints") or [], annotation.get("area")
    if not isinstance(points, list) or len(points) % 3 or not all(map(_is_number, points)):
        raise UserError(f"{where} needs `keypoints` of x, y and visibility for each point, not {str(points)[:60]}.")
    box, crowd = _corners(annotation.get("bbox"), where), annotation.get("iscrowd") in (1, "1")
    area = area if _is_number(area) and area else None
    return Labelled(box, label, crowd, annotation.get("segmentation") or None, points or None, area)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e12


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
