"""Attaches the holdout's labels to its samples. The task's own `labels` module reads the files."""

from collections import Counter
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError, listing
from stages.lib.declare.plugins import task_module
from stages.lib.declare.task import Task
from stages.lib.labels.common import NAME_LIST, Labels, Sample
from stages.lib.labels.mask_file import MaskFile
from stages.lib.samples.ignored import NOTHING, Ignored, files_under
from stages.lib.step.console import say, warn
from stages.lib.step.files import FRAME

DESCRIPTIONS = {
    "coco": "a COCO JSON file",
    "yolo": "a folder of YOLO .txt files (or their data.yaml)",
    "voc": "a folder of Pascal VOC .xml files",
    "labelme": "a folder of LabelMe .json files",
    "masks": "a folder of PNG masks",
    "arrays": "a folder of .npy files",
    "csv": "a CSV file with a row for each image",
    "folders": "`folders`, for a holdout with one subfolder for each class",
}
FORMATS_OF_FILES = {".json": "coco", ".yaml": "yolo", ".yml": "yolo"}
FORMATS_OF_FOLDERS = {".txt": "yolo", ".xml": "voc", ".json": "labelme", ".png": "masks", ".npy": "arrays"}
# These label a whole file, and so each frame of a clip.
FORMATS_FOR_CLIPS = ("csv", "folders")


def attach_labels(
    labels: str,
    task: Task,
    root: Path,
    samples: list[Sample],
    ignored: Ignored = NOTHING,
    mask_file: MaskFile | None = None,
) -> dict[str, Any]:
    """Adds each sample's labels to it, and returns what the scorer needs to know of them all."""
    path = root if labels == "folders" else Path(labels)
    if not path.exists():
        raise UserError(f"labels: {path} does not exist.")
    reader = task_module(task.type, "labels")
    formats = reader.FORMATS if reader else ()
    if (format := _format_of(labels, formats, samples)) not in formats:
        wanted = " or ".join(DESCRIPTIONS[each] for each in formats) or "no labels"
        raise UserError(
            f"labels: {labels} is read as {DESCRIPTIONS[format]}, but the task `{task.type}` takes {wanted}."
        )
    ignored.refuse(path)
    if format not in FORMATS_FOR_CLIPS and (clip := next((each for each in samples if FRAME in each), None)):
        raise UserError(
            f"labels: {labels} describes single images, and {clip['path']} is a video. "
            "Save the labelled frames as images, and name their folder in `holdout`."
        )
    found: Labels = reader.read(format, path, task, root, samples, ignored)
    for index, value in found.by_sample.items():
        samples[index].update({reader.KEY: value, **found.more.get(index, {})})
    if bare := [sample["path"] for index, sample in enumerate(samples) if index not in found.by_sample]:
        fate = "count only towards the metrics that need no labels" if found.parts is None else "are left out"
        warn(f"{path} has nothing for {len(bare)} of {len(samples)} holdout images, which {fate}: {listing(bare, 3)}.")
    summary = {
        "format": format,
        # So that scoring need not import the reader, whose edits would then rerun it.
        "key": reader.KEY,
        "path": path.as_posix(),
        "labelled": len(found.by_sample),
        "ranked": found.ranked,
        "in_sorted_order": found.in_sorted_order,
        "likely_ids": found.likely_ids,
        "names": {str(index): name for index, name in sorted(found.names.items())},
    }
    if unscored := found.left_out + found.set_aside:
        reasons = ", ".join(f"{count} {reason}" for reason, count in unscored.most_common())
        total = found.scored + unscored.total()
        message = f"{unscored.total()} of the holdout's {total} objects in {path} are not scored: {reasons}."
        summary["objects"] = {"all": total, "scored": found.scored, "left_out": found.left_out.total(), "why": message}
        say(message)
    if found.masks is not None and mask_file:
        summary["masks"] = mask_file.write(found.masks, samples)
    if found.parts is not None:
        samples[:] = [samples[index] | part for index, parts in sorted(found.parts.items()) for part in parts]
        summary["labelled"] = len(samples)
    return summary


def _format_of(labels: str, taken: tuple[str, ...], samples: list[Sample]) -> str:
    """A folder has the format of most of its files, among the formats that the task takes."""
    if labels == "folders":
        return "folders"
    if not (path := Path(labels)).is_dir():
        return FORMATS_OF_FILES.get(path.suffix.casefold(), "csv")
    holds_images = Path(samples[0]["path"]).is_relative_to(path)
    among_samples = ("masks", "arrays")
    files = (file for file in files_under(path) if file.name.casefold() != NAME_LIST)
    counts = Counter(FORMATS_OF_FOLDERS.get(file.suffix.casefold(), "") for file in files)
    present = [
        format for format, _ in counts.most_common() if format and not (format in among_samples and holds_images)
    ]
    return next((format for format in present if format in taken), present[0] if present else "yolo")
