"""Chooses which files become samples.

The files of a folder or a .txt list are found, and paired by name if the model has several image inputs. They are then
read, in the order that `ordering` gives, until there are enough.
"""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from stages.lib.declare.errors import UserError, listing
from stages.lib.samples.clips import Frame, frames_of, is_clip
from stages.lib.samples.decode import (
    ARRAY_SUFFIXES,
    MAX_FILE_BYTES,
    BadSample,
    decode_arrays,
    is_array_file,
    read_image,
)
from stages.lib.samples.ignored import NOTHING, Ignored, files_under
from stages.lib.samples.ordering import Candidate, Candidates
from stages.lib.step.console import progress, say, warn
from stages.lib.step.files import ORIENTATION, PAIRED, WHITE, read_text
from stages.lib.step.parallel import ordered_map

_READABLE = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".jp2", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", *ARRAY_SUFFIXES),
}
UNREADABLE = {".heic", ".heif", ".jxl", ".exr", ".psd", ".svg", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf"}
_COMPANIONS = {".txt", ".json", ".csv", ".xml", ".yaml", ".yml", ".md", ".cache", ".py", ".onnx"}
SYNTHETIC_SAMPLES = 8

Partners = dict[Path, dict[str, Path]]
"""For each file of the first input: the other inputs' files, by input name."""


def find_samples(root: Path, key: str, ignored: Ignored = NOTHING) -> dict[str, Path]:
    """The files by their relative names, which decide their rank and stay the same when the folder is moved."""
    ignored.refuse(root)
    if root.is_dir():
        files, base = list(_in_folder(root, ignored)), root
    elif is_clip(root) and root.is_file():
        files, base = [root], root.parent
    elif root.suffix.lower() == ".txt" and root.is_file():
        files, base = list(_in_list(root)), Path("data")
        for file in files:
            ignored.refuse(file)
    else:
        state = "is neither a folder nor a .txt list of files, nor a video" if root.exists() else "does not exist"
        raise UserError(f"`{key}`: {root} {state}.")
    if not files:
        raise UserError(
            f"`{key}`: {root} holds no images (JPEG, PNG, WebP, TIFF, ...), no video, and no .npy or .npz files."
        )
    return {_composed(file.relative_to(base).as_posix()): file for file in sorted(files)}


def _composed(name: str) -> str:
    """Joins accents to their letters, which macOS stores apart."""
    return unicodedata.normalize("NFC", name)


def _in_folder(root: Path, ignored: Ignored) -> Iterator[Path]:
    not_images: Counter[str] = Counter()
    hidden = 0
    for file in files_under(root):
        suffix = file.suffix.lower()
        if file in ignored:
            hidden += 1
        elif suffix in _READABLE or suffix in UNREADABLE or is_clip(file):
            yield file
        elif suffix not in _COMPANIONS:
            not_images[suffix or "no suffix"] += 1
    if hidden:
        say(f"{root}: left out {hidden} file(s) that .dvcignore hides")
    if not_images:
        counts = listing(f"{count} with {suffix}" for suffix, count in sorted(not_images.items()))
        say(f"{root}: left out files that are not named as images: {counts}")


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


def find_pairs(
    folders: str | Mapping[str, str], key: str, ignored: Ignored = NOTHING, *, skip_unpaired: bool = False
) -> tuple[dict[str, Path], Partners]:
    """The first input's files, by the name that ranks them, and their partners. `key` is the setting, for messages."""
    if isinstance(folders, str):
        return find_samples(Path(folders), key, ignored), {}
    files = {name: _by_relative_name(Path(folder), f"{key}.{name}", ignored) for name, folder in folders.items()}
    if len({frozenset(each) for each in files.values()}) > 1:
        files = {name: _without_suffixes(each, key) for name, each in files.items()}
    first, *others = files
    common = [name for name in files[first] if all(name in files[other] for other in others)]
    paired = set(common)
    if unpaired := [path for each in files.values() for name, path in each.items() if name not in paired]:
        problem = f"`{key}`: {len(unpaired)} file(s) have no file of the same name in the other inputs' folders"
        if not (skip_unpaired and common):
            remedy = (
                "Add their partners, remove them, or set `bad_images: skip`." if common else "Rename them to match."
            )
            raise UserError(f"{problem}: {listing(unpaired, 6)}. {remedy}")
        warn(f"{problem}, and are skipped: {listing(unpaired, 6)}.")
    partners = {files[first][name]: {other: files[other][name] for other in others} for name in common}
    return {name: files[first][name] for name in common}, partners


def _by_relative_name(root: Path, key: str, ignored: Ignored) -> dict[str, Path]:
    files = find_samples(root, key, ignored)
    if array := next(filter(is_array_file, files), None):
        raise UserError(
            f"`{key}`: {files[array]} is not an image. For arrays, use one folder of .npz files that each hold all the "
            "inputs by name."
        )
    if clip := next(filter(is_clip, files.values()), None):
        raise UserError(f"`{key}`: {clip} is a video. For several image inputs, save the frames as images.")
    if root.is_dir():
        return files
    # A list names its files from data/, so the folder that they share is not part of the name.
    shared = os.path.commonpath([PurePosixPath(name).parent for name in files])
    return {PurePosixPath(name).relative_to(shared).as_posix(): path for name, path in files.items()}


def _without_suffixes(files: dict[str, Path], key: str) -> dict[str, Path]:
    """So that a photo in JPEG pairs with a depth map in PNG."""
    stems = {name: name.rpartition(".")[0] or name for name in files}
    counts = Counter(stems.values())
    if same := [files[name] for name, stem in stems.items() if counts[stem] > 1]:
        raise UserError(f"`{key}`: {listing(same, 4)} differ only in their suffix, so they cannot be paired. Keep one.")
    return {stems[name]: path for name, path in files.items()}


@dataclass
class Picked:
    samples: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)
    synthetic: bool = False

    @classmethod
    def noise(cls) -> "Picked":
        return cls([{"path": f"synthetic sample {index + 1}"} for index in range(SYNTHETIC_SAMPLES)], synthetic=True)


def with_frames(files: Mapping[str, Path], purpose: str, skip_bad: bool) -> Candidates:
    """Each clip gives way to its frames."""

    def read(name: str) -> list[Frame] | BadSample:
        try:
            return frames_of(files[name])
        except BadSample as reason:
            return reason

    clips, damaged = [name for name, file in files.items() if is_clip(file)], []
    found: Candidates = {name: file for name, file in files.items() if not is_clip(file)}
    for name, frames in zip(clips, progress(ordered_map(read, clips), len(clips), "reading clips"), strict=True):
        if isinstance(frames, BadSample):
            damaged.append({"path": files[name].as_posix(), "reason": str(frames)})
        else:
            found |= {f"{name}#{frame.number}": frame for frame in frames}
    _report_unreadable(damaged, purpose, skip_bad, bool(found))
    return found


def _report_unreadable(skipped: list[dict[str, Any]], purpose: str, skip_bad: bool, has_others: bool) -> None:
    files = listing((f"{entry['path']}: {entry['reason']}" for entry in skipped), 20, "\n  ")
    if skipped and not (skip_bad and has_others):
        remedy = "No other is left." if skip_bad else "Repair or remove them, or set `bad_images: skip`."
        raise UserError(f"{len(skipped)} {purpose} file(s) cannot be read. {remedy}\n  {files}")
    if skipped:
        warn(f"skipped {len(skipped)} {purpose} file(s) that cannot be read:\n  {files}")


def pick(
    candidates: Sequence[Candidate],
    wanted: int | str,
    purpose: str,
    *,
    skip_bad: bool,
    exif: bool,
    alpha: bool = False,
    partners: Partners | None = None,
) -> Picked:
    """The first files that can be read. Each is decoded in full, since only that finds a truncated file."""
    opaque: list[Path] = []

    def examine(path: Candidate) -> dict[str, Any]:
        if isinstance(path, Frame):
            return path.entry
        entry = _examine(path, exif, opaque if alpha else None)
        paired = {name: _examine(file, exif, None) for name, file in (partners or {}).get(path, {}).items()}
        unreadable = next((each for each in (entry, *paired.values()) if "reason" in each), None)
        return unreadable or entry | ({PAIRED: paired} if paired else {})

    picked = Picked()
    usable = [path for path in candidates if isinstance(path, Frame) or path.suffix.lower() not in UNREADABLE]
    for path in candidates:
        if isinstance(path, Path) and path.suffix.lower() in UNREADABLE:
            reason = f"edgekiln cannot read {path.suffix[1:].upper()}; convert it to JPEG or PNG"
            picked.skipped.append({"path": path.as_posix(), "reason": reason})

    count = min(wanted, len(usable)) if isinstance(wanted, int) else len(usable)
    for entry in progress(ordered_map(examine, usable), count, f"reading {purpose} samples"):
        (picked.skipped if "reason" in entry else picked.samples).append(entry)
        if len(picked.samples) == count:
            break

    _report_unreadable(picked.skipped, purpose, skip_bad, bool(picked.samples))
    if without_alpha := sorted({path.as_posix() for path in opaque} & {entry["path"] for entry in picked.samples}):
        warn(
            f"{len(without_alpha)} of {len(picked.samples)} {purpose} images have nothing in a fourth channel, so the "
            f"model gets 255 there: {listing(without_alpha, 3)}."
        )
    fewer = isinstance(wanted, int) and len(picked.samples) < wanted
    say(f"{purpose}: {len(picked.samples)} samples" + (f", all there are, of the {wanted} asked for" if fewer else ""))
    return picked


def _examine(path: Path, exif: bool, opaque: list[Path] | None) -> dict[str, Any]:
    """The file's entry in the plan, or the `reason` that it cannot be read. An image with no alpha joins `opaque`."""
    entry: dict[str, Any] = {"path": path.as_posix()}
    try:
        if not path.is_file():
            raise BadSample("it is a link to a file that is not there" if path.is_symlink() else "it is not a file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadSample(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
        content = path.read_bytes()
        entry["sha256"] = hashlib.sha256(content).hexdigest()
        if is_array_file(path.name):
            decode_arrays(content)
        else:
            stored = read_image(content, exif, alpha=opaque is not None)
            entry["height"], entry["width"] = stored.pixels.shape[:2]
            entry |= {ORIENTATION: stored.orientation} if stored.orientation > 1 else {}
            entry |= {WHITE: stored.white} if stored.pixels.dtype.kind == "f" else {}
            if opaque is not None and stored.levels(alpha=True)[..., 3].min() == 255:
                opaque.append(path)
    except BadSample as reason:
        return {"path": entry["path"], "reason": str(reason)}
    except PermissionError:
        return {"path": entry["path"], "reason": "you may not read it"}
    return entry
