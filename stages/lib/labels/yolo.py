"""YOLO text labels: a file for each image and a line for each object, in fractions of the image.

A line is a class, and then a box (`x y width height`), a polygon (`x y x y ...`), or a box and its keypoints.
"""

import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from stages.lib.declare.errors import UserError, listing
from stages.lib.labels.classes import ClassNumbers
from stages.lib.labels.common import (
    MAX_BYTES,
    Labelled,
    Labels,
    Sample,
    Source,
    Wanted,
    check_size,
    whole_number,
)
from stages.lib.labels.matching import match_files
from stages.lib.samples.ignored import Ignored
from stages.lib.step.console import warn
from stages.lib.step.files import read_text

# Labelling tools let a box overhang the image a little.
SLACK = 0.05
MAX_YAML_BYTES = 1 << 20
USUAL_NAMES = ("data.yaml", "data.yml", "dataset.yaml")


@dataclass(frozen=True)
class DataSet:
    names: dict[int, str] = field(default_factory=dict)
    values_per_keypoint: int | None = None


def read_yolo(source: Source, wanted: Wanted, first: int | None = None) -> Labels:
    """From a folder or a data.yaml. An image with no file has no objects, as the format has it."""
    path, task, samples, ignored = source.path, source.task, source.samples, source.ignored
    data_set = data_set_near(path, ignored) if path.is_dir() else read_data_set(path)
    if not path.is_dir():
        source = replace(source, path=(path := _folder_of_labels(path, samples)))
        ignored.refuse(path)
    if not (files := source.files(".txt")):
        raise UserError(f"{path} holds no .txt files. For COCO labels, name the JSON file itself.")
    matches = match_files(files, source)
    numbers = ClassNumbers(task, source.listed_names() or data_set.names, first=first)
    labels = Labels({number: [] for number in range(len(samples))}, numbers.names)
    for number, file in matches.items():
        check_size(file, samples[number])
        for line_number, line in enumerate(read_text(file, MAX_BYTES).split("\n"), 1):
            if (line := line.partition("#")[0].strip(" \t,;")).strip():
                where = f"{file}:{line_number}"
                label, *values = _fields(line, where)
                per_keypoint = _values_per_keypoint(values[4:], data_set.values_per_keypoint, wanted)
                found = _object(numbers.of_number(int(label), where), values, per_keypoint, samples[number], where)
                labels.by_sample[number].append(found)
    _check_centred(path, labels, samples)
    if bare := [sample["path"] for number, sample in enumerate(samples) if number not in matches]:
        warn(
            f"{path} has no file for {len(bare)} of {len(samples)} images, so they count as empty: {listing(bare, 3)}."
        )
    return labels


def _folder_of_labels(data_yaml: Path, samples: list[Sample]) -> Path:
    """The images' own folder with `labels` in place of `images`, as the format has it, or else that folder itself."""
    home = Path(os.path.commonpath([Path(sample["path"]).parent for sample in samples]))
    places = [place for place, part in enumerate(home.parts) if part.casefold() == "images"]
    beside = [Path(*home.parts[:place], "labels", *home.parts[place + 1 :]) for place in places[-1:]]
    return next((folder for folder in (*beside, data_yaml.parent / "labels") if folder.is_dir()), home)


def _values_per_keypoint(after_box: list[float], stated: int | None, wanted: Wanted) -> int | None:
    """None for a polygon or a plain box."""
    if not after_box or stated:
        return stated if after_box else None
    flags = set(after_box[2::3])
    if len(after_box) % 3 == 0 and flags <= {0, 1, 2} and (wanted == "keypoints" or len(after_box) % 2 or 2 in flags):
        return 3
    return 2 if wanted == "keypoints" else None


def _object(label: int, values: list[float], per_keypoint: int | None, sample: Sample, where: str) -> Labelled:
    is_polygon = len(values) > 4 and per_keypoint is None
    if (len(values) - 4) % (per_keypoint or 2):
        raise UserError(
            f"{where}: {len(values)} numbers after the class are neither a box, a polygon, nor a box with keypoints. "
            "Confidences are not read."
        )
    placed = values if is_polygon else values[:4]
    if not all(-SLACK <= value <= 1 + SLACK for value in placed) or (not is_polygon and min(values[2:4]) < 0):
        raise UserError(
            f"{where}: this box is in other units, perhaps pixels: {listing((f'{value:g}' for value in values), 4)}. "
            "YOLO labels are normalised: centre and size as fractions of the image, from 0 to 1."
        )

    def pixels(fractions: list[float]) -> list[float]:
        return [round(value * sample["height" if place % 2 else "width"], 3) for place, value in enumerate(fractions)]

    if is_polygon:
        xs, ys = values[::2], values[1::2]
        return Labelled(pixels([min(xs), min(ys), max(xs), max(ys)]), label, outline=[pixels(values)])
    x, y, width, height = values[:4]
    keypoints: list[float] = []
    for start in range(4, len(values), per_keypoint or 1):
        point = values[start : start + 2]
        visibility = values[start + 2] if per_keypoint == 3 else 2 * (min(point) >= 0 and any(point))
        if visibility and not all(-1 <= value <= 2 for value in point):
            raise UserError(
                f"{where}: these keypoints are in other units, perhaps pixels. Write fractions from 0 to 1."
            )
        keypoints += [*pixels(point), visibility] if visibility else [0, 0, 0]
    box = pixels([x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    return Labelled(box, label, keypoints=keypoints or None)


def _check_centred(path: Path, labels: Labels, samples: list[Sample]) -> None:
    """Corners, read as a centre and a size, make boxes that hang out at the left or the top."""
    boxes = [(each.box, samples[number]) for number, row in labels.by_sample.items() for each in row]
    beyond = [sample for box, sample in boxes if min(box[0] / sample["width"], box[1] / sample["height"]) < -SLACK]
    if len(beyond) > max(2, 0.2 * len(boxes)):
        raise UserError(
            f"{path}: {len(beyond)} of {len(boxes)} boxes hang out of their image, as on {beyond[0]['path']}, so they "
            "are in other units, probably from a corner. YOLO labels give the centre, then the width and height."
        )


def _fields(line: str, where: str) -> list[float]:
    fields = re.split(r"[\s;]+", line)
    fields = [field.strip(",").replace(",", ".") for field in fields] if len(fields) >= 5 else line.split(",")
    try:
        values = [float(field) for field in fields]
    except ValueError:
        values = []
    if len(values) < 5 or not all(map(math.isfinite, values)) or not values[0].is_integer() or values[0] > 1e9:
        raise UserError(
            f"{where}: expected five numbers, `class x y width height`, or a class and a polygon, not {line[:60]!r}."
        )
    return values


def data_set_near(folder: Path, ignored: Ignored) -> DataSet:
    """labels/val/ and valid/labels/ both lie two levels below it. The user did not name it, so it may be damaged."""
    for home in (folder, *folder.parents[:2]):
        for file in (home / name for name in USUAL_NAMES):
            if home.parts and file.is_file() and file not in ignored:
                try:
                    return read_data_set(file)
                except UserError as error:
                    warn(f"{error} The classes go without its names.")
    return DataSet()


def read_data_set(file: Path) -> DataSet:
    try:
        # With `base`, every value is text, so that a class may be called `null` or `007`.
        document = YAML(typ="base", pure=True).load(read_text(file, MAX_YAML_BYTES))
    except (YAMLError, RecursionError, TypeError, ValueError, AssertionError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())[:200]}.") from None
    names: Any = document.get("names") if isinstance(document, dict) else None
    pairs = list(enumerate(names) if isinstance(names, list) else names.items() if isinstance(names, dict) else ())
    numbered = {whole_number(str(key)) if isinstance(key, str | int) else None: name for key, name in pairs}
    is_counted = isinstance(document, dict) and not names and whole_number(str(document.get("nc")))
    if not (numbered or is_counted) or None in numbered or not all(isinstance(name, str) for name in numbered.values()):
        raise UserError(f"{file} is not a YOLO data set: it needs `names`, as a list or by class number, or `nc`.")
    shape = document.get("kpt_shape")
    values = int(shape[1]) if isinstance(shape, list) and shape[1:] in (["2"], ["3"]) else None
    return DataSet({index: name.strip() for index, name in numbered.items() if index is not None}, values)
