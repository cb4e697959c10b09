"""The sample files that a folder or a .txt list holds."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from stages.lib.declare.errors import UserError, listing
from stages.lib.samples.arrays import ARRAY_SUFFIXES
from stages.lib.samples.ignored import NOTHING, Ignored, is_litter
from stages.lib.step.console import say
from stages.lib.step.text import read_text

_READABLE = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".jp2", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", *ARRAY_SUFFIXES),
}
UNREADABLE = {".heic", ".heif", ".jxl", ".exr", ".psd", ".svg", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf"}
_COMPANIONS = {".txt", ".json", ".csv", ".xml", ".yaml", ".yml", ".md", ".cache", ".py", ".onnx"}


def find_samples(root: Path, key: str, ignored: Ignored = NOTHING) -> dict[str, Path]:
    """The files by their relative names, which decide their rank and stay the same when the folder is moved."""
    ignored.refuse(root)
    if root.is_dir():
        files, base = list(_in_folder(root, ignored)), root
    elif root.suffix.lower() == ".txt" and root.is_file():
        files, base = list(_in_list(root)), Path("data")
        for file in files:
            ignored.refuse(file)
    else:
        state = "is neither a folder nor a .txt list of files" if root.exists() else "does not exist"
        raise UserError(f"`{key}`: {root} {state}.")
    if not files:
        raise UserError(f"`{key}`: {root} holds no images (JPEG, PNG, WebP, TIFF, ...) and no .npy or .npz files.")
    return {_composed(file.relative_to(base).as_posix()): file for file in sorted(files)}


def _composed(name: str) -> str:
    """Joins accents to their letters, which macOS stores apart."""
    return unicodedata.normalize("NFC", name)


def _in_folder(root: Path, ignored: Ignored) -> Iterator[Path]:
    not_images: Counter[str] = Counter()
    hidden = 0
    for file in _walk(root, frozenset()):
        suffix = file.suffix.lower()
        if file in ignored:
            hidden += 1
        elif suffix in _READABLE or suffix in UNREADABLE:
            yield file
        elif suffix not in _COMPANIONS:
            not_images[suffix or "no suffix"] += 1
    if hidden:
        say(f"{root}: left out {hidden} file(s) that .dvcignore hides")
    if not_images:
        counts = listing(f"{count} with {suffix}" for suffix, count in sorted(not_images.items()))
        say(f"{root}: left out files that are not named as images: {counts}")


def _walk(folder: Path, parents: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in parents:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_litter(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(folder / entry.name, parents | {real})
            else:
                yield folder / entry.name


def _in_list(path: Path) -> Iterator[Path]:
    """One file a line, named from the list's folder or from the project's root."""
    missing, first = [], True
    _entries.cache_clear()
    for number, line in enumerate(read_text(path).split("\n"), 1):
        name = line.strip().rstrip(",;\t ").strip('"').replace("\\", "/")
        if not name or name.startswith("#"):
            continue
        readings = [Path(os.path.normpath(base / name)) for base in (path.parent, Path())]
        inside = [reading for reading in readings if reading.parts[:1] == ("data",)]
        if not inside or name[1:3] == ":/":
            raise UserError(f"{path}:{number}: {name} is not under data/. Name files from the list's own folder.")
        if file := next(filter(None, map(_existing, inside)), None):
            yield file
        elif not first or Path(name).suffix.lower() in _READABLE:
            missing.append(f"line {number}: {name}")
        first = False
    if missing:
        raise UserError(f"{path} names {len(missing)} file(s) that do not exist: {listing(missing, separator='; ')}")


def _existing(path: Path) -> Path | None:
    """The file of that name, or else the only one whose name differs in letter case, as in a list from Windows."""
    found = Path()
    for part in path.parts:
        matches = _entries(found).get(_composed(part).casefold(), [])
        if part not in matches and len(matches) != 1:
            return None
        found /= part if part in matches else matches[0]
    return None if found.is_dir() else found


@cache
def _entries(folder: Path) -> dict[str, list[str]]:
    by_folded: dict[str, list[str]] = {}
    for entry in folder.iterdir() if folder.is_dir() else ():
        by_folded.setdefault(_composed(entry.name).casefold(), []).append(entry.name)
    return by_folded
