"""The labels' masks. They are too large to hold in memory, so `plan` keeps them in one file, each under its hash."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError

KEY = "masks"
# DVC warns about an empty file.
HEADER = b"edgekiln masks 1\n"


@dataclass(frozen=True)
class MaskFile:
    written: Path
    published: Path
    """Where later stages find it."""

    def write_none(self) -> None:
        self.written.write_bytes(HEADER)

    def write(self, masks: Iterable[tuple[int, bytes]], samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Gives each sample the hash of its masks, and returns where each hash lies."""
        places: dict[str, list[int]] = {}
        with self.written.open("wb") as file:
            file.write(HEADER)
            for index, content in masks:
                digest = samples[index][KEY] = hashlib.sha256(content).hexdigest()
                if digest not in places:
                    places[digest] = [file.tell(), file.write(content)]
        return {"file": self.published.as_posix(), "places": places}


def read_masks(labels: Mapping[str, Any], entry: Mapping[str, Any]) -> bytes:
    path, content = Path(labels[KEY]["file"]), b""
    start, length = labels[KEY]["places"][entry[KEY]]
    if path.is_file():
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(length)
    if hashlib.sha256(content).hexdigest() != entry[KEY]:
        raise UserError(f"{path} has changed or gone since `plan` ran. Run `dvc checkout --force` to restore it.")
    return content
