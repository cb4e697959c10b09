"""COCO JSON labels. Only boxes are read."""

import json
import math
from pathlib import Path
from typing import Any

from stages.lib.core.errors import UserError, listing
from stages.lib.core.text import read_text
from stages.lib.scoring.label_files import Labels, Sample, whole_number
from stages.lib.scoring.label_matching import match_names
from stages.tasks.detection.settings import DetectionTask

MAX_BYTES = 1 << 30
# Outlines are nine tenths of a COCO file, and are dropped as it is parsed.
KEPT_KEYS = {"images", "annotations", "categories", "id", "file_name", "width", "height", "name"}
KEPT_KEYS |= {"image_id", "category_id", "bbox", "iscrowd"}

Record = dict[str, Any]


def read_coco(path: Path, task: DetectionTask, root: Path, samples: list[Sample]) -> Labels:
    document = _parse(path)
    images, annotations, categories = (_records(path, document, key) for key in ("images", "annotations", "categories"))
    names = {
        _category_id(path, category.get("id")): str(category.get("name", category["id"])) for category in categories
    }
    indices = _class_indices(sorted(names), task.category_ids)

    by_image: dict[str, int] = {}
    all_ids = [_image_id(image.get("id")) for image in images]
    if len(set(all_ids)) < len(all_ids):
        raise UserError(
            f"{path}: two of its `images` share an `id`, or have none, so their boxes cannot be told apart."
        )
    for number, rows in match_names([str(image.get("file_name", "")) for image in images], path, root, samples).items():
        if len(rows) > 1:
            raise UserError(
                f"{path} lists {samples[number]['path']} more than once: ids {listing(all_ids[i] for i in rows)}."
            )
        _check_size(path, images[rows[0]], samples[number])
        by_image[all_ids[rows[0]]] = number

    labels = Labels({number: [] for number in by_image.values()})
    for annotation in annotations:
        if (owner := by_image.get(_image_id(annotation.get("image_id")))) is None:
            continue
        where = f"{path}: annotation {annotation.get('id', '')} of {samples[owner]['path']}"
        category = _category_id(path, annotation.get("category_id"))
        if category not in names:
            raise UserError(f"{where} has category_id {category}, out of the range of `categories`: {listing(names)}.")
        if category in indices:
            crowd = annotation.get("iscrowd") in (1, "1")
            labels.by_sample[owner].append([*_corners(annotation.get("bbox"), where), indices[category], int(crowd)])
    _check_units(path, labels, samples)
    labels.names = {index: names[category] for category, index in indices.items() if category in names}
    labels.ranked = len(names) if task.category_ids == "ranked" else None
    return labels


def _parse(path: Path) -> Any:
    try:
        return json.loads(
            read_text(path, MAX_BYTES), object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k in KEPT_KEYS}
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


def _class_indices(ids: list[int], setting: str | list[int]) -> dict[int, int]:
    if setting == "direct":
        return {category: category for category in ids}
    return {category: index for index, category in enumerate(setting if isinstance(setting, list) else ids)}


def _check_size(path: Path, image: Record, sample: Sample) -> None:
    if not sample.get("width"):
        raise UserError(f"{path}: {sample['path']} is not an image, so it has no size to place boxes by.")
    stated = tuple(whole_number(str(image.get(key))) for key in ("width", "height"))
    actual = sample["width"], sample["height"]
    if all(stated) and stated != actual:
        turned = stated[::-1] == actual
        cause = (
            "It was labelled the other way up: try the other `preprocess.exif`." if turned else "Was it resized since?"
        )
        raise UserError(
            f"{path} says that {sample['path']} is {stated[0]}x{stated[1]} pixels, and it is {actual[0]}x{actual[1]}, "
            f"so its boxes are in other units. {cause}"
        )


def _corners(bbox: Any, where: str) -> list[float]:
    try:
        x, y, width, height = map(float, bbox if isinstance(bbox, list) else [])
        if math.isfinite(x + y) and max(abs(x), abs(y)) < 1e9 and 0 <= width < 1e9 and 0 <= height < 1e9:
            return [round(value, 6) for value in (x, y, x + width, y + height)]
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"{where} needs a `bbox` of [x, y, width, height] in pixels, not {str(bbox)[:60]}.")


def _check_units(path: Path, labels: Labels, samples: list[Sample]) -> None:
    boxes = [(box, samples[number]) for number, rows in labels.by_sample.items() for box in rows]
    if boxes and all(
        max(left, top, right - left, bottom - top) <= 1.001 for (left, top, right, bottom, *_), _ in boxes
    ):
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
