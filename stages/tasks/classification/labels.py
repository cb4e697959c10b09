"""A labelled sample gains `label`, the index of its class."""

from pathlib import Path

from stages.lib.labels.files import Labels, Sample
from stages.lib.samples.ignored import Ignored
from stages.tasks.classification.folders import read_folders
from stages.tasks.classification.settings import ClassificationTask
from stages.tasks.classification.table import read_table

KEY = "label"
FORMATS = ("csv", "folders")


def read(
    format: str, path: Path, task: ClassificationTask, root: Path, samples: list[Sample], ignored: Ignored
) -> Labels:
    if format == "csv":
        return read_table(path, task, root, samples)
    return read_folders(path, task, root, samples, ignored)
