"""YOLO text labels: a file an image, a line a box, as `class x y width height` in fractions of the image."""

import math
import re
from pathlib import Path

from stages.lib.core.console import warn
from stages.lib.core.errors import UserError, listing
from stages.lib.core.task import Task
from stages.lib.core.text import read_lines, read_text
from stages.lib.samples.ignored import Ignored
from stages.lib.scoring.label_files import Labels, Sample, class_index
from stages.lib.scoring.label_matching import match_names

MAX_BYTES = 16 << 20
# Labelling tools let a box overhang the image a little.
SLACK = 0.05


def read_yolo(path: Path, task: Task, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    """An image with no file has no objects, as the format has it."""
    texts = (file for file in path.rglob("*") if file.suffix.casefold() == ".txt" and file.name[0] != ".")
    files = sorted(file for file in texts if file.is_file() and file not in ignored)
    if not files:
        raise UserError(f"{path} holds no .txt files. For COCO labels, name the JSON file itself.")
    matches = match_names([file.relative_to(path).as_posix()[:-4] for file in files], path, root, samples)
    labels = Labels({number: [] for number in range(len(samples))})
    for number, indices in matches.items():
        if len(indices) > 1:
            raise UserError(
                f"{samples[number]['path']} matches {listing(files[index] for index in indices)}. "
                "Name the folder that holds the holdout's labels alone."
            )
        labels.by_sample[number] = _boxes(files[indices[0]], samples[number], task)
    _check_centred(path, labels, samples)
    if len(matches) < len(samples):
        bare = [sample["path"] for number, sample in enumerate(samples) if number not in matches]
        warn(
            f"{path} has no file for {len(bare)} of {len(samples)} images, so they count as empty: {listing(bare, 3)}."
        )
    for file in files:
        if file.parent == path and file.name.casefold() == "classes.txt":
            labels.names = dict(enumerate(read_lines(file, MAX_BYTES), task.label_offset))
    return labels


def _boxes(file: Path, sample: Sample, task: Task) -> list[list[float]]:
    if not sample.get("width"):
        raise UserError(f"{file}: {sample['path']} is not an image, so it has no size to place boxes by.")
    boxes = []
    for number, line in enumerate(read_text(file, MAX_BYTES).split("\n"), 1):
        if not (line := line.partition("#")[0].strip(" \t,;")).strip():
            continue
        label, x, y, width, height = _fields(line, f"{file}:{number}")
        if not all(-SLACK <= value <= 1 + SLACK for value in (x, y, width, height)) or min(width, height) < 0:
            raise UserError(
                f"{file}:{number}: this box is in other units, perhaps pixels: {line[:60]!r}. "
                "YOLO labels are normalised: centre and size as fractions of the image, from 0 to 1."
            )
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        box = [
            round(value * side, 3) for value, side in zip(corners, (sample["width"], sample["height"]) * 2, strict=True)
        ]
        boxes.append([*box, class_index(int(label), task, f"{file}:{number}"), 0])
    return boxes


def _check_centred(path: Path, labels: Labels, samples: list[Sample]) -> None:
    """Corners, read as a centre and a size, make boxes that hang out at the left or the top."""
    boxes = [(box, samples[number]) for number, rows in labels.by_sample.items() for box in rows]
    beyond = [sample for box, sample in boxes if min(box[0] / sample["width"], box[1] / sample["height"]) < -SLACK]
    if len(beyond) > max(2, 0.2 * len(boxes)):
        raise UserError(
            f"{path}: {len(beyond)} of {len(boxes)} boxes hang out of their image, as on {beyond[0]['path']}, so they "
            "are in other units, probably from a corner. YOLO labels give the centre, then the width and height."
        )


def _fields(line: str, where: str) -> list[float]:
    fields = re.split(r"[\s;]+", line)
    fields = [field.strip(",").replace(",", ".") for field in fields] if len(fields) == 5 else line.split(",")
    try:
        values = [float(field) for field in fields]
    except ValueError:
        values = []
    if len(values) != 5 or not all(map(math.isfinite, values)) or not values[0].is_integer() or values[0] > 1e9:
        raise UserError(
            f"{where}: expected five numbers, `class x y width height`, not {line[:60]!r}. "
            "Polygons, keypoints and confidences are not read."
        )
    return values
