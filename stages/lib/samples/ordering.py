"""The order in which files and frames are picked, and which of them are kept for the holdout.

A rank is a hash of the name alone, so a new file replaces at most one sample. Frames that lie close in time are nearly
the same picture, so the holdout takes whole clips, or the end of the only one. A model with a state needs frames in
order: its samples are picked in runs, and the images of one folder count as a clip.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from stages.lib.samples.clips import Frame
from stages.lib.step.files import FOLLOWS, FRAME

T = TypeVar("T")
Candidate = Path | Frame
Candidates = dict[str, Candidate]
"""By the names that rank them. A frame's is its clip's, with `#` and its number."""

HELD_OUT = 5
SHORTEST_RUN, FEWEST_RUNS = 32, 4
# Of the only clip, this share before the holdout's end is used by neither side.
GAP = 1 / 20


def ranked(named: Mapping[str, T], seed: int | str) -> list[T]:
    def rank(name: str) -> bytes:
        return hashlib.sha256(f"{seed}:{name}".encode(errors="surrogateescape")).digest()

    return [named[name] for name in sorted(named, key=rank)]


def _natural(name: str) -> list[tuple[str, int]]:
    """So that frame9 comes before frame10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", name)]


def sequences(candidates: Candidates, in_order: bool) -> dict[str, list[str]]:
    """The names of each clip's frames and, if the model takes them `in_order`, of each folder's images."""
    found = defaultdict(list)
    for name, each in candidates.items():
        if isinstance(each, Frame) or in_order:
            found[name.rpartition("#" if isinstance(each, Frame) else "/")[0]].append(name)
    return {key: sorted(names, key=_natural) for key, names in sorted(found.items())}


def split(candidates: Candidates, in_order: bool) -> tuple[Candidates, Candidates]:
    """Those to calibrate on, and a fifth for the holdout."""
    clips = sequences(candidates, in_order)
    in_clips = {name for names in clips.values() for name in names}
    stills = ranked({name: name for name in candidates if name not in in_clips}, "holdout")
    held, unused = stills[: max(not clips, len(stills) // HELD_OUT)], []
    if len(clips) == 1:
        [names] = clips.values()
        start = len(names) - max(1, len(names) // HELD_OUT)
        held, unused = held + names[start:], names[start - int(len(names) * GAP) : start]
    else:
        held += [name for names in ranked(clips, "holdout")[: max(1, len(clips) // HELD_OUT)] for name in names]
    taken = {*held, *unused}
    return {name: each for name, each in candidates.items() if name not in taken}, {n: candidates[n] for n in held}


def in_runs(candidates: Candidates, seed: int | str, wanted: int | str) -> list[Candidate]:
    length = max(SHORTEST_RUN, wanted // FEWEST_RUNS if isinstance(wanted, int) else 0)
    runs = {
        names[start]: names[start : start + length]
        for names in sequences(candidates, True).values()
        for start in range(0, len(names), length)
    }
    return [candidates[name] for run in ranked(runs, seed) for name in run]


def linked(samples: Iterable[dict[str, Any]], candidates: Candidates) -> list[dict[str, Any]]:
    """The planned samples in the order of time. Each that comes right after the one before it is marked."""
    by_key = {(sample["path"], sample.get(FRAME)): sample for sample in samples}
    found = []
    for names in sequences(candidates, True).values():
        row: Sequence[dict[str, Any] | None] = [by_key.get(_key(candidates[name])) for name in names]
        pairs = zip([None, *row], row, strict=False)
        found += [sample | {FOLLOWS: True} if before else sample for before, sample in pairs if sample]
    return found


def _key(candidate: Candidate) -> tuple[str, int | None]:
    return (
        (candidate.path.as_posix(), candidate.number) if isinstance(candidate, Frame) else (candidate.as_posix(), None)
    )
