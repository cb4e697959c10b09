"""`labels: folders`: an image's class is the subfolder that it lies in."""

import os
from pathlib import Path

from stages.lib.declare.errors import UserError, listing
from stages.lib.declare.task import Task
from stages.lib.labels.class_names import ClassNumbers, folded
from stages.lib.labels.files import Labels, Sample, class_index
from stages.lib.samples.ignored import Ignored, is_litter
from stages.lib.step.console import warn


def read_folders(path: Path, task: Task, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    """Folders named by numbers are those classes. Others count as in `task.classes`, or else in sorted order."""
    files = [Path(sample["path"]) for sample in samples]
    if not root.is_dir():
        root = Path(os.path.commonpath([file.parent.parent for file in files]))
    folders = sorted(entry.name for entry in root.iterdir() if entry.is_dir() and not is_litter(entry.name))
    folders = [name for name in folders if root / name not in ignored]
    homes = {number: file.relative_to(root).parts[0] for number, file in enumerate(files)}
    known = set(folders)
    homes = {number: home for number, home in homes.items() if home in known}
    if not homes:
        raise UserError(f"`labels: folders` needs one subfolder for each class, and the images lie directly in {root}.")
    if all(name.isascii() and name.isdigit() for name in folders):
        return Labels({number: class_index(int(home), task, str(root / home)) for number, home in homes.items()})
    if task.classes and {folded(home) for home in homes.values()} <= set(map(folded, task.classes)):
        numbers = ClassNumbers(task, [], ())
        return Labels({number: numbers.index(home, str(root / home)) for number, home in homes.items()})
    if len(folders) == 1:
        raise UserError(
            f"`labels: folders` needs one subfolder for each class, and {root} has only {folders[0]!r}. "
            "If the classes lie inside it, name that as the holdout."
        )
    if empty := [name for name in folders if not any((root / name).iterdir())]:
        warn(
            f"{root} has empty class folders: {listing(empty)}. DVC does not keep them, so a clone would number the "
            "classes differently. Put a file such as .keep in each."
        )
    indices = {name: class_index(rank, task, str(root / name)) for rank, name in enumerate(folders)}
    return Labels(
        {number: indices[home] for number, home in homes.items()},
        names={index: name for name, index in indices.items()},
        ranked=len(folders) + task.label_offset,
    )
