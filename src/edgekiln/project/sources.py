"""The user's model, images and labels, and the place of each under a project's data/."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.files import overlap
from edgekiln.project.data_set import SUFFIXES, DataSet, labels_beside
from edgekiln.project.sidecars import sidecars


@dataclass
class Sources:
    settings: dict[str, str] = field(default_factory=dict)
    """The model's keys in params.yaml."""
    files: dict[str, Path] = field(default_factory=dict)
    """Each place under data/, with the file or folder that it comes from."""
    left_out: set[str] = field(default_factory=set)
    """Files inside those places that are not to be copied."""

    @classmethod
    def gather(
        cls,
        model: Path,
        images: Path | None = None,
        holdout: Path | None = None,
        labels: str | None = None,
        project: Path | None = None,
    ) -> "Sources":
        """A file that already lies under the project's data/ keeps its place."""
        if not model.is_file():
            raise UserError(f"{model} is {'a folder, not an ONNX file' if model.is_dir() else 'not there'}.")
        is_data_set = labels is not None and Path(labels).suffix.lower() in SUFFIXES and Path(labels).is_file()
        if labels and is_data_set:
            data_set = DataSet.read(Path(labels))
            images = images or data_set.split("train", "--images")
            holdout = holdout or data_set.split("val", "--holdout")
        if labels and not (images or holdout):
            raise UserError("--labels needs the images that they describe: add --images.")
        sources = cls()
        sources._add("onnx", model, f"data/models/{model.name}", project)
        for name in sidecars(model):
            sources.files[Path(sources.settings["onnx"]).parent.joinpath(name).as_posix()] = model.parent / name
        for key, folder in (("images", images), ("holdout", holdout)):
            if folder is not None:
                if not folder.is_dir():
                    raise UserError(f"--{key} takes a folder, and {folder} is not one.")
                sources._add(key, folder, f"data/{key}", project)
        if labels == "folders":
            sources.settings["labels"] = labels
        elif labels is not None:
            if not Path(labels).exists():
                raise UserError(f"{labels} is not there. --labels takes a file, a folder, or the word `folders`.")
            sources._add("labels", Path(labels), f"data/labels{Path(labels).suffix * Path(labels).is_file()}", project)
        if is_data_set and (scored := holdout or images) and (beside := labels_beside(scored)) != scored:
            # Where the images keep their place in the project, so do the label files beside them.
            sources._add("label files", beside, str(Path(sources.settings["labels"]).with_name("labels")), project)
            del sources.settings["label files"]
        return sources

    def to_copy(self, project: Path) -> dict[str, Path]:
        """The places whose content is not in the project yet."""
        return {
            place: source for place, source in self.files.items() if (project / place).resolve() != source.resolve()
        }

    def files_in(self, place: str) -> dict[str, Path]:
        """Each file that the place will hold, by its path in the project. UserError if one cannot be read."""
        source = self.files[place]
        found = _files_under(source, ()) if source.is_dir() else [source]
        paths = {Path(place, file.relative_to(source)).as_posix(): file for file in found}
        return {path: file for path, file in paths.items() if path not in self.left_out}

    def avoid(self, project: Path, tracked: Sequence[Path], folder: str) -> None:
        """If a copy would replace a file or land in a `tracked` one, all the copies go to data/FOLDER/ instead."""
        copies = self.to_copy(project)
        paths = [project / place for place in copies]
        if not any(os.path.lexists(path) or any(overlap(path, other) for other in tracked) for path in paths):
            return
        moved = {place: f"data/{folder}/{place.removeprefix('data/')}" for place in copies}

        def new_place(path: str) -> str:
            old = next((place for place in moved if Path(path).is_relative_to(place)), None)
            return path if old is None else moved[old] + path.removeprefix(old)

        self.settings = {key: new_place(path) for key, path in self.settings.items()}
        self.files = {new_place(place): source for place, source in self.files.items()}

    def _add(self, key: str, source: Path, place: str, project: Path | None) -> None:
        located = source.resolve() if source.is_dir() else source.parent.resolve() / source.name
        if project is not None and located.is_relative_to((project / "data").resolve()):
            place = Path("data", located.relative_to((project / "data").resolve())).as_posix()
        elif project is not None and project.resolve().is_relative_to(located):
            raise UserError(f"the project would lie inside {source}, which is copied into it. Choose another folder.")
        self.settings[key] = place
        self.files[place] = source


def _files_under(folder: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
    """Follows links. A folder that cannot be listed is an error, or its images would silently be missing."""
    if (real := folder.resolve()) in parents:
        raise UserError(f"{folder} is a link to a folder that contains it. Remove the link.")
    try:
        for entry in sorted(folder.iterdir()):
            if entry.is_dir():
                yield from _files_under(entry, (*parents, real))
            elif not entry.is_file():
                raise UserError(f"{entry} is a broken link, or not a file. Remove it.")
            elif not entry.name.endswith(".dvc"):  # DVC refuses a folder that has .dvc files inside.
                yield entry
    except OSError as error:
        raise UserError(
            f"{error.filename} cannot be read: {error.strerror}. Fix its permissions, or move it."
        ) from None
