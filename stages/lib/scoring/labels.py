"""Attaches the holdout's labels to its samples. The task's own `labels` module reads the files."""

from pathlib import Path
from typing import Any

from stages.lib.core.console import warn
from stages.lib.core.errors import UserError, listing
from stages.lib.core.plugins import task_module
from stages.lib.core.task import Task
from stages.lib.samples.ignored import NOTHING, Ignored
from stages.lib.scoring.label_files import Labels, Sample

DESCRIPTIONS = {
    "coco": "a COCO JSON file",
    "yolo": "a folder of YOLO .txt files",
    "csv": "a CSV file of file names and class indices",
    "folders": "`folders`, for a holdout with one subfolder for each class",
}


def attach_labels(
    labels: str, task: Task, root: Path, samples: list[Sample], ignored: Ignored = NOTHING
) -> dict[str, Any]:
    """Adds each sample's labels to it, and returns what the scorer needs to know of them all."""
    path = root if labels == "folders" else Path(labels)
    format, reader = _format(labels), task_module(task.type, "labels")
    if format not in (formats := reader.FORMATS if reader else ()):
        wanted = " or ".join(DESCRIPTIONS[each] for each in formats) or "no labels"
        raise UserError(
            f"labels: {labels} is read as {DESCRIPTIONS[format]}, but the task `{task.type}` takes {wanted}."
        )
    if not path.exists():
        raise UserError(f"labels: {path} does not exist.")
    ignored.refuse(path)
    found: Labels = reader.read(format, path, task, root, samples, ignored)
    for index, value in found.by_sample.items():
        samples[index][reader.KEY] = value
    if bare := [sample["path"] for index, sample in enumerate(samples) if index not in found.by_sample]:
        warn(
            f"{path} has nothing for {len(bare)} of {len(samples)} holdout images, which count only towards "
            f"the metrics that need no labels: {listing(bare, 3)}."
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
