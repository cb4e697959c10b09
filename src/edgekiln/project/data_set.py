"""The folders that a YOLO data set's data.yaml names."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from edgekiln.errors import UserError

SUFFIXES = (".yaml", ".yml")
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class DataSet:
    file: Path
    keys: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> "DataSet":
        if file.stat().st_size > MAX_BYTES:
            raise UserError(f"{file} is over the limit of {MAX_BYTES:,} bytes. Is it a data set's data.yaml?")
        try:
            keys = YAML(typ="base", pure=True).load(file.read_bytes())
        except (YAMLError, RecursionError, TypeError, ValueError, AssertionError) as error:
            raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())[:200]}.") from None
        if not isinstance(keys, dict) or "names" not in keys:
            raise UserError(f"{file} is not a YOLO data set: it needs `train`, `val` and `names`.")
        return cls(file, keys)

    def split(self, key: str, option: str) -> Path | None:
        """The folder of a split's images. `path` often names the machine that made the file, so it may be wrong."""
        value, root = self.keys.get(key), self.keys.get("path")
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not value:
            return None
        if isinstance(value, str):
            home, parts = self.file.parent, Path(value.replace("\\", "/")).parts
            places = [home / root.replace("\\", "/") / Path(*parts)] if isinstance(root, str) else []
            # Roboflow writes ../train/images for a folder that lies beside the file.
            places += [home.joinpath(*parts[start:]) for start in range(max(len(parts) - 1, 1))]
            if found := next((place for place in places if os.path.isdir(place)), None):  # noqa: PTH112 (any text)
                return found / "images" if (found / "images").is_dir() else found
        shown = repr(value[:80]) if isinstance(value, str) else "a list"
        raise UserError(
            f"{self.file}: `{key}` is {shown}, which is not one folder here. Name the folder with {option}."
        )


def labels_beside(images: Path) -> Path:
    """The format keeps labels in the images' own path with `labels` for `images`, or else among the images."""
    parts = Path(os.path.abspath(images)).parts  # noqa: PTH100 (a link is not followed)
    places = [place for place, part in enumerate(parts) if part.casefold() == "images"]
    beside = (Path(*parts[:place], "labels", *parts[place + 1 :]) for place in places[-1:])
    return next((folder for folder in beside if folder.is_dir()), images)
