"""Polygons and RLE as labels give them, checked and turned into COCO's compressed RLE."""

from pathlib import Path
from typing import Any

import numpy as np
from faster_coco_eval.core import mask as coco_masks

from stages.lib.declare.errors import UserError
from stages.lib.labels.common import Labelled, Labels, Sample

Encoded = dict[str, Any]
# Of one object. The library holds five points for each pixel along an edge, and a whole image for each polygon.
MAX_LENGTH, MAX_POLYGONS = 1_000_000, 2_000


class _TooIntricate(Exception):
    """The message says which limit an outline is over."""


def check_outlined(path: Path, found: Labels) -> None:
    objects = [each for row in found.by_sample.values() for each in row]
    if not any(each.outline for each in objects):
        raise UserError(f"{path} has no polygon and no mask on any of the holdout's images, and this task needs them.")


def encoded_mask(found: Labelled, sample: Sample, path: Path) -> Encoded:
    """An object with no outline gets its box."""
    left, top, right, bottom = found.box
    outline = found.outline or [[left, top, right, top, right, bottom, left, bottom]]
    size = sample["height"], sample["width"]
    try:
        encoded = _from_runs(outline, size) if isinstance(outline, dict) else _from_polygons(outline, size)
    except _TooIntricate as reason:
        raise UserError(
            f"{path}: an object of {sample['path']} has {reason}. Simplify it, or give it as RLE."
        ) from None
    except (TypeError, ValueError, KeyError, IndexError, OverflowError):
        raise UserError(
            f"{path}: an object of {sample['path']} needs polygons [[x, y, x, y, ...]] in pixels, or the RLE of a mask "
            f"of {size[0]} x {size[1]}, not {str(outline)[:60]}."
        ) from None
    return {"size": list(size), "counts": encoded["counts"].decode()}


def _from_polygons(outline: Any, size: tuple[int, int]) -> Encoded:
    polygons = [np.array(each, np.float64).reshape(-1, 2) for each in (outline if np.ndim(outline[0]) else [outline])]
    # The library walks along every edge, pixel by pixel.
    if not all((np.abs(polygon) <= 4 * max(size)).all() for polygon in polygons):
        raise ValueError
    if len(polygons) > MAX_POLYGONS:
        raise _TooIntricate(f"{len(polygons):,} polygons, and the limit is {MAX_POLYGONS:,}")
    length = sum(np.abs(polygon - np.roll(polygon, 1, axis=0)).max(axis=1).sum() for polygon in polygons)
    if length > MAX_LENGTH:
        raise _TooIntricate(f"an outline of {length:,.0f} pixels in length, and the limit is {MAX_LENGTH:,}")
    drawn = [polygon.ravel().tolist() for polygon in polygons if len(polygon) > 2]
    if not drawn:
        return _from_runs({"size": size, "counts": [size[0] * size[1]]}, size)
    return coco_masks.merge(coco_masks.frPyObjects(drawn, *size))


def _from_runs(outline: Encoded, size: tuple[int, int]) -> Encoded:
    """The library trusts the counts, and would write past the end of the mask."""
    counts = outline["counts"]
    counts = _decompressed(counts) if isinstance(counts, str) else [int(count) for count in counts]
    if tuple(outline["size"]) != size or min(counts) < 0 or sum(counts) != size[0] * size[1]:
        raise ValueError
    return coco_masks.frPyObjects({"size": list(size), "counts": counts}, *size)


def _decompressed(text: str) -> list[int]:
    """Five bits to a letter, with a sixth that says whether more follow. Later counts are stored as differences."""
    counts: list[int] = []
    value = shift = 0
    for letter in text:
        bits = ord(letter) - 48
        value, shift = value | (bits & 31) << shift, shift + 5
        if not 0 <= bits < 64 or shift > 40:
            raise ValueError
        if not bits & 32:
            value -= (bits & 16) << (shift - 4)
            counts.append(value + counts[-2] if len(counts) > 2 else value)
            value = shift = 0
    return counts
