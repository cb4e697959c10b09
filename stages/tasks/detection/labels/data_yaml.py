"""The data.yaml of a YOLO data set, which names its classes and gives the shape of its keypoints."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from stages.lib.declare.errors import UserError
from stages.lib.labels.files import whole_number
from stages.lib.samples.ignored import Ignored
from stages.lib.step.console import warn
from stages.lib.step.text import read_text

MAX_BYTES = 1 << 20
USUAL_NAMES = ("data.yaml", "data.yml", "dataset.yaml")


@dataclass(frozen=True)
class DataSet:
    names: dict[int, str] = field(default_factory=dict)
    values_per_keypoint: int | None = None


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
        document = YAML(typ="base", pure=True).load(read_text(file, MAX_BYTES))
    except (YAMLError, RecursionError, TypeError, ValueError, AssertionError) as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())[:200]}.") from None
    names: Any = document.get("names") if isinstance(document, dict) else None
    pairs = list(enumerate(names) if isinstance(names, list) else names.items() if isinstance(names, dict) else ())
    numbered = {whole_number(str(key)) if isinstance(key, str | int) else None: name for key, name in pairs}
    if not numbered or None in numbered or not all(isinstance(name, str) for name in numbered.values()):
        raise UserError(f"{file} is not a YOLO data set: it needs `names`, as a list or by class number.")
    shape = document.get("kpt_shape")
    values = int(shape[1]) if isinstance(shape, list) and shape[1:] in (["2"], ["3"]) else None
    return DataSet({index: name.strip() for index, name in numbered.items() if index is not None}, values)
