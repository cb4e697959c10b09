"""Reading and writing files: strict JSON, hashes, planned files that are checked as they are read, and users' text."""

import codecs
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError

# In a planned sample: the files of the image inputs after the first, by input name.
PAIRED = "paired"
# In a planned sample from a video: the frame's number, and its time in milliseconds.
FRAME, TIME = "frame", "time"
# Marks a sample whose state comes from the one before it.
FOLLOWS = "follows"
# In a planned sample: its EXIF orientation, unless it is stored upright.
ORIENTATION = "orientation"
# In a planned image of floats: the stored value that would count as a pixel of 255.
WHITE = "white"
# Marks a holdout sample whose content is also among the calibration samples.
CALIBRATED_ON = "calibrated_on"
MAX_TEXT_BYTES = 1 << 30


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Run `dvc repro` to build it, or `dvc pull` to fetch it.") from None


def write_json(path: Path, value: Any) -> None:
    """Keys keep their order. NaN and infinity are refused, since one of them breaks most viewers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def describe(path: Path) -> dict[str, Any]:
    """How a plan records a file."""
    return {"path": path.as_posix(), "sha256": sha256(path)}


def files_of(sample: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A planned sample has one file, or one for each image input."""
    return [sample, *sample.get(PAIRED, {}).values()]


def checked_path(entry: Mapping[str, Any]) -> Path:
    """The path of a planned file, once its content is known to be what `plan` saw."""
    path = Path(entry["path"])
    if not path.is_file() or sha256(path) != entry["sha256"]:
        raise _changed(path)
    return path


def checked_bytes(entry: Mapping[str, Any]) -> bytes:
    path = Path(entry["path"])
    content = path.read_bytes() if path.is_file() else None
    if content is None or hashlib.sha256(content).hexdigest() != entry["sha256"]:
        raise _changed(path)
    return content


def _changed(path: Path) -> UserError:
    what = "has changed" if path.is_file() else "has gone"
    return UserError(f"{path} {what} since `plan` ran. Run `dvc repro` to plan again, or `dvc checkout` to restore it.")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text with no byte order mark, and with every line ending as a line feed."""
    size = path.stat().st_size
    if size > max_bytes:
        raise UserError(f"{path} holds {size:,} bytes, and the limit is {max_bytes:,}. Is it the right file?")
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text: it holds zero bytes. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_names(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[str]:
    """One name a line. Some programs count a blank line as a class and some do not, so only the end may have any."""
    text = read_text(path, max_bytes).rstrip()
    names = [line.strip() for line in text.split("\n")] if text else []
    if "" in names:
        raise UserError(
            f"{path}:{names.index('') + 1}: this line is blank, so the numbers of the classes after it are in doubt. "
            "Delete it, or give that class a name."
        )
    return names
