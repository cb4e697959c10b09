"""The holdout's labels, from any of the supported files.

A labelled sample gains `label`, a class index, or `boxes`, rows of (left, top, right, bottom, class, is crowd) in the
pixels of the upright image.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stages.lib.core.console import warn
from stages.lib.core.errors import UserError, listing
from stages.lib.samples.ignored import NOTHING, Ignored
from stages.lib.scoring.label_files import Labels, Sample
from stages.tasks.classification.folders import read_folders
from stages.tasks.classification.table import read_table
from stages.tasks.detection.coco import read_coco
from stages.tasks.detection.yolo import read_yolo

FORMATS = {"detection": ("coco", "yolo"), "classification": ("csv", "folders")}
DESCRIPTIONS = {
    "coco": "a COCO JSON file",
    "yolo": "a folder of YOLO .txt files",
    "csv": "a CSV file of file names and class indices",
    "folders": "`folders`, for one subfolder of the holdout a class",
}


def attach_labels(
    labels: str, task: dict[str, Any], root: Path, samples: list[Sample], ignored: Ignored = NOTHING
) -> dict[str, Any]:
    """Adds each sample's labels to it, and returns what the scorers need to know of the whole."""
    path = root if labels == "folders" else Path(labels)
    format = _format(labels)
    if format not in FORMATS.get(task["type"], ()):
        wanted = " or ".join(DESCRIPTIONS[each] for each in FORMATS.get(task["type"], ())) or "no labels"
        raise UserError(
            f"labels: {labels} is read as {DESCRIPTIONS[format]}, but the task `{task['type']}` takes {wanted}."
        )
    if not path.exists():
        raise UserError(f"labels: {path} does not exist.")
    ignored.refuse(path)
    readers: dict[str, Callable[..., Labels]] = {
        "coco": read_coco,
        "csv": read_table,
        "yolo": partial(read_yolo, ignored=ignored),
        "folders": partial(read_folders, ignored=ignored),
    }
    found = readers[format](path, task, root, samples)
    key = "boxes" if task["type"] == "detection" else "label"
    for index, value in found.by_sample.items():
        samples[index][key] = value
    if bare := [sample["path"] for index, sample in enumerate(samples) if index not in found.by_sample]:
        warn(
            f"{path} has nothing for {len(bare)} of {len(samples)} holdout images, which count only towards "
            f"the metrics that need no labels: {listing(bare, 3)}."
        )
    if key == "boxes" and not any(found.by_sample.values()):
        raise UserError(
            f"{path} has no box on any of the {len(samples)} holdout images, so there is no mAP to measure."
        )
    return {
        "format": format,
        "path": path.as_posix(),
        "labelled": len(found.by_sample),
        "ranked": found.ranked,
        "names": {str(index): name for index, name in sorted(found.names.items())},
    }


def _format(labels: str) -> str:
    if labels == "folders":
        return "folders"
    if Path(labels).is_dir():
        return "yolo"
    return "coco" if labels.casefold().endswith(".json") else "csv"
