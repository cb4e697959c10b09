"""The user's model, images and labels, and the place of each under a project's data/."""

import mmap
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import overlap, sha256

DATA_SET_SUFFIXES = (".yaml", ".yml")
MAX_DATA_SET_BYTES = 1 << 20
# The protobuf of {key: "location", value: ...}, up to the value's length.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x01-\x7f])")
# Label files may lie among the images, and may well be the same in both folders.
NOT_IMAGES = (".txt", ".json", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".md", ".db", ".ini")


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
        is_data_set = labels is not None and Path(labels).suffix.lower() in DATA_SET_SUFFIXES and Path(labels).is_file()
        listed: dict[str, tuple[Path, set[Path]]] = {}
        if labels and is_data_set:
            data_set = DataSet.read(Path(labels))
            given = {"images": images or data_set.split("train", "--images")}
            given["holdout"] = holdout or data_set.split("val", "--holdout")
            lists = {key: file for key, file in given.items() if file and file.suffix.lower() == ".txt"}
            listed = {key: (file, listed_images(file)) for key, file in lists.items()}
            given |= {
                key: Path(os.path.commonpath([each.parent for each in files])) for key, (_, files) in listed.items()
            }
            images, holdout = given.values()
        if labels and not (images or holdout):
            raise UserError("--labels needs the images that they describe: add --images.")
        sources = cls()
        sources._add("onnx", model, f"data/models/{model.name}", project)
        for name in sidecars(model):
            sources.files[Path(sources.settings["onnx"]).parent.joinpath(name).as_posix()] = model.parent / name
        for key, folder in (("images", images), ("holdout", holdout)):
            if folder is not None and key in listed:
                sources._add_listed(key, folder, *listed[key], project)
            elif folder is not None:
                if not folder.exists() or (folder.is_file() and folder.suffix.lower() in (*NOT_IMAGES, "")):
                    raise UserError(f"--{key} takes a folder or a video, and {folder} is not one.")
                sources._add(key, folder, f"data/{key}{folder.suffix * folder.is_file()}", project)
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
        self.left_out = set(map(new_place, self.left_out))

    def _add_listed(self, key: str, folder: Path, file: Path, listed: set[Path], project: Path | None) -> None:
        """Only the listed images are copied. Where they keep their place in the project, the list stands for them."""
        self._add(key, folder, f"data/{key}", project)
        if project is not None and self.settings[key] not in self.to_copy(project):
            self._add(key, file, f"data/{key}.txt", project)
        else:
            files = self.files_in(self.settings[key]).items()
            self.left_out |= {
                path for path, each in files if each not in listed and each.suffix.lower() not in NOT_IMAGES
            }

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


@dataclass(frozen=True)
class DataSet:
    """The folders that a YOLO data set's data.yaml names."""

    file: Path
    keys: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> "DataSet":
        if file.stat().st_size > MAX_DATA_SET_BYTES:
            raise UserError(f"{file} is over the limit of {MAX_DATA_SET_BYTES:,} bytes. Is it a data set's data.yaml?")
        try:
            keys = YAML(typ="base", pure=True).load(file.read_bytes())
        except (YAMLError, RecursionError, TypeError, ValueError, AssertionError) as error:
            raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())[:200]}.") from None
        if not isinstance(keys, dict) or not keys.keys() & {"names", "nc"}:
            raise UserError(f"{file} is not a YOLO data set: it needs `train`, `val`, and `names` or `nc`.")
        return cls(file, keys)

    def split(self, key: str, option: str) -> Path | None:
        """A split's folder or list of images. `path` often names the machine that made the file, so it may be wrong."""
        value, root = self.keys.get(key), self.keys.get("path")
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not value:
            return None
        if isinstance(value, str):
            home, parts = self.file.parent, Path(value.replace("\\", "/")).parts
            places = [home / root.replace("\\", "/") / Path(*parts)] if isinstance(root, str) else []
            is_there = os.path.isfile if value.lower().endswith(".txt") else os.path.isdir
            # Roboflow writes ../train/images for a folder that lies beside the file.
            places += [home.joinpath(*parts[start:]) for start in range(max(len(parts) - 1, 1))]
            if found := next((place for place in places if is_there(place)), None):
                return found / "images" if (found / "images").is_dir() else found
        shown = repr(value[:80]) if isinstance(value, str) else "a list"
        raise UserError(
            f"{self.file}: `{key}` is {shown}, which is not one folder or list here. Name the folder with {option}."
        )


def listed_images(file: Path) -> set[Path]:
    """A list names them from its own folder, or by their path on the machine that made it."""
    found = set()
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save the file as UTF-8.") from None
    for number, name in ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()):
        parts = Path(name.replace("\\", "/")).parts
        places = (
            Path(os.path.normpath(file.parent.absolute().joinpath(*parts[start:]))) for start in range(len(parts))
        )
        if not (image := next(filter(os.path.isfile, places), None)):
            raise UserError(f"{file}:{number}: {name[:200]} is not there.")
        found.add(image)
    if not found:
        raise UserError(f"{file} lists no images.")
    return found


def labels_beside(images: Path) -> Path:
    """The format keeps labels in the images' own path with `labels` for `images`, or else among the images."""
    parts = Path(os.path.abspath(images)).parts  # noqa: PTH100 (a link is not followed)
    places = [place for place, part in enumerate(parts) if part.casefold() == "images"]
    beside = (Path(*parts[:place], "labels", *parts[place + 1 :]) for place in places[-1:])
    return next((folder for folder in beside if folder.is_dir()), images)


def sidecars(model: Path) -> list[str]:
    """The external data that an ONNX file names, found without the onnx package, which the host does not have.

    The stages, which parse the file, report one that is missing or lies outside its folder.
    """
    if model.stat().st_size == 0:
        return []
    names = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for found in _LOCATION.finditer(content):
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
            names.add(content[found.end() : found.end() + length].decode(errors="replace"))
    return sorted(name for name in names if _lies_beside(model, name))


def _lies_beside(model: Path, name: str) -> bool:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not name.isprintable() or len(name) > 255:
        return False
    return (model.parent / path).is_file()


def separate_holdout(sources: Sources, project: Path) -> None:
    """Leaves the shared images out of one folder's copy, or else lets `plan` split a single folder. It says which."""
    places = [sources.settings.get(key, "") for key in ("images", "holdout")]
    if not all(place in sources.files for place in places):
        return
    images, holdout = (_images_in(sources, place) for place in places)
    in_images, in_holdout = _shared(images, holdout)
    if not in_images:
        return
    copied = sources.to_copy(project)
    images_remain, holdout_remains = len(in_images) < len(images), len(in_holdout) < len(holdout)
    if images_remain and places[0] in copied:
        sources.left_out |= in_images
        say(f"{len(in_images)} of the --images are also in --holdout, so they are left out of {places[0]}.")
    elif holdout_remains and places[1] in copied:
        sources.left_out |= in_holdout
        say(f"{len(in_holdout)} of the --holdout images are also in --images, so they are left out of {places[1]}.")
    elif not images_remain:
        if places[0] != places[1]:
            del sources.files[places[0]]
        sources.settings["images"] = sources.settings.pop("holdout")
        say("All the --images are also in --holdout, so a fifth of that folder is kept apart for scoring.")
    else:
        say(
            f"warning: {len(in_holdout)} images are in both {places[0]} and {places[1]}, which makes the scores look "
            f"better than they are. Remove them from one folder. The first is {min(in_holdout)}."
        )


def _images_in(sources: Sources, place: str) -> dict[str, Path]:
    files = sources.files_in(place).items()
    return {path: file for path, file in files if file.suffix.lower() not in NOT_IMAGES and file.name[0] != "."}


def _shared(*sides: dict[str, Path]) -> list[set[str]]:
    """For each side, the paths whose content the other has too. Only files of equal size are read."""
    sizes = [{path: file.stat().st_size for path, file in side.items()} for side in sides]
    common_sizes = set(sizes[0].values()) & set(sizes[1].values())
    digests = [
        {path: sha256(side[path]) for path in side if size[path] in common_sizes}
        for side, size in zip(sides, sizes, strict=True)
    ]
    common = set(digests[0].values()) & set(digests[1].values())
    return [{path for path, digest in side.items() if digest in common} for side in digests]
