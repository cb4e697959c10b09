"""Chooses which files become samples."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError, listing
from stages.lib.samples.arrays import decode_arrays, is_array_file
from stages.lib.samples.decode import MAX_FILE_BYTES, BadSample, decode_image
from stages.lib.samples.listing import UNREADABLE
from stages.lib.samples.pairing import Partners
from stages.lib.step.console import progress, say, warn
from stages.lib.step.files import PAIRED
from stages.lib.step.parallel import ordered_map

SYNTHETIC_SAMPLES = 8
# Marks a holdout sample whose content is also among the calibration samples.
CALIBRATED_ON = "calibrated_on"


@dataclass
class Picked:
    samples: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)
    synthetic: bool = False

    @classmethod
    def noise(cls) -> "Picked":
        return cls([{"path": f"synthetic sample {index + 1}"} for index in range(SYNTHETIC_SAMPLES)], synthetic=True)


def ranked(files: Mapping[str, Path], seed: int | str) -> list[Path]:
    """Each file's rank depends on its name alone, so a new file replaces at most one sample."""

    def rank(name: str) -> bytes:
        return hashlib.sha256(f"{seed}:{name}".encode(errors="surrogateescape")).digest()

    return [files[name] for name in sorted(files, key=rank)]


def pick(
    candidates: Sequence[Path],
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

    def examine(path: Path) -> dict[str, Any]:
        entry = _examine(path, exif, opaque if alpha else None)
        paired = {name: _examine(file, exif, None) for name, file in (partners or {}).get(path, {}).items()}
        unreadable = next((each for each in (entry, *paired.values()) if "reason" in each), None)
        return unreadable or entry | ({PAIRED: paired} if paired else {})

    picked = Picked()
    usable = [path for path in candidates if path.suffix.lower() not in UNREADABLE]
    for path in candidates:
        if path.suffix.lower() in UNREADABLE:
            reason = f"edgekiln cannot read {path.suffix[1:].upper()}; convert it to JPEG or PNG"
            picked.skipped.append({"path": path.as_posix(), "reason": reason})

    count = min(wanted, len(usable)) if isinstance(wanted, int) else len(usable)
    for entry in progress(ordered_map(examine, usable), count, f"reading {purpose} samples"):
        (picked.skipped if "reason" in entry else picked.samples).append(entry)
        if len(picked.samples) == count:
            break

    if picked.skipped:
        files = listing((f"{entry['path']}: {entry['reason']}" for entry in picked.skipped), 20, "\n  ")
        if not (skip_bad and picked.samples):
            remedy = "No other is left." if skip_bad else "Repair or remove them, or set `bad_images: skip`."
            raise UserError(f"{len(picked.skipped)} {purpose} file(s) cannot be read. {remedy}\n  {files}")
        warn(f"skipped {len(picked.skipped)} {purpose} file(s) that cannot be read:\n  {files}")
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
            pixels = decode_image(content, exif, alpha=opaque is not None)
            entry["height"], entry["width"] = pixels.shape[:2]
            if opaque is not None and pixels[..., 3].min() == 255:
                opaque.append(path)
    except BadSample as reason:
        return {"path": entry["path"], "reason": str(reason)}
    except PermissionError:
        return {"path": entry["path"], "reason": "you may not read it"}
    return entry
