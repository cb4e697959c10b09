"""Which label belongs to which image, when the label file names it by another path, or in another letter case."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from stages.lib.declare.errors import UserError, listing
from stages.lib.labels.common import Sample, Source

Parts = tuple[str, ...]
Rows = list[tuple[int, Parts]]
"""Names, each with its index."""
# Folders further up than this tell no two images apart, and indexing them would let one long name fill the memory.
MAX_DEPTH = 32


def parts(name: str) -> Parts:
    # Makes equal both ways to store an accent, and every kind of space.
    text = unicodedata.normalize("NFKC", name).replace("\\", "/")
    return tuple(part for part in text.strip().split("/") if part not in ("", ".", ".."))


def base_names(samples: list[Sample]) -> set[str]:
    """What a label may call these images, case folded, leaving folders aside."""
    return {name for sample in samples for name in _spellings(parts(sample["path"])[-1].casefold())}


def match_names(names: Sequence[str], source: Path, root: Path, samples: list[Sample]) -> dict[int, list[int]]:
    """For each sample that has any, the indices of the names that fit it best."""
    endings, above = _Endings(names, base_names(samples)), len(parts(root.as_posix())) if root.is_dir() else None
    fits: dict[int, tuple[int, Rows]] = {}
    for number, sample in enumerate(samples):
        path = parts(sample["path"])
        if fit := endings.best_fit(path, 1 if above is None else len(path) - above):
            fits[number] = fit

    # Where the file tells val/1.jpg from train/1.jpg, the second is no label for an image in val/.
    if any(shared > 1 for shared, _ in fits.values()):
        fits = {number: (shared, rows) for number, (shared, rows) in fits.items() if shared > 1 or len(rows[0][1]) == 1}
    if not fits:
        raise UserError(
            f"No image of the holdout matches a name in {source}. It names {listing(map(repr, names), 3) or 'none'}; "
            f"the holdout has {listing((sample['path'] for sample in samples), 3)}."
        )
    _refuse_shared_names(fits, names, source, samples)
    return {number: [index for index, _ in rows] for number, (_, rows) in fits.items()}


def match_files(files: list[Path], source: Source, ending: str = "") -> dict[int, Path]:
    """For labels with a file for each image, which is named as the image is, but for its suffix and `ending`."""
    names = [file.relative_to(source.path).with_suffix("").as_posix().removesuffix(ending) for file in files]
    matches = match_names(names, source.path, source.root, source.samples)
    for number, indices in matches.items():
        if len(indices) > 1:
            raise UserError(
                f"{source.samples[number]['path']} matches {listing(files[index] for index in indices)}. "
                "Name the folder that holds the holdout's labels alone."
            )
    return {number: files[index] for number, [index] in matches.items()}


def common_ending(files: list[Path], samples: list[Sample]) -> str:
    """Such as `_mask`."""
    if base_names(samples) & {file.stem.casefold() for file in files}:
        return ""
    endings = {re.search(r"([-_.][A-Za-z_]+)?$", file.stem) for file in files}
    shortest = min((ending[0] for ending in endings if ending), key=len, default="")
    return shortest if all(file.stem.endswith(shortest) for file in files) else ""


def _spellings(base: str) -> list[str]:
    return list(dict.fromkeys([base, PurePosixPath(base).stem]))


class _Endings:
    """The names by each ending of their paths, so that an image is never compared with all that share its base name."""

    def __init__(self, names: Sequence[str], wanted: set[str]) -> None:
        self._rows: dict[tuple[Parts, bool], Rows] = defaultdict(list)
        self._closest: dict[tuple[Parts, str, bool], Rows] = {}
        for index, name in enumerate(names):
            if (split := parts(name)) and split[-1].casefold() in wanted:
                folded = tuple(part.casefold() for part in split[-MAX_DEPTH:])
                for length in range(1, len(folded) + 1):
                    self._rows[folded[-length:], False].append((index, split))
                self._rows[folded, True].append((index, split))

    def best_fit(self, path: Parts, depth: int) -> tuple[int, Rows] | None:
        """How many parts of the path the best names share. One that shares fewer than `depth` must have no others."""
        for shared in range(min(len(path), MAX_DEPTH), 0, -1):
            for base in _spellings(path[-1].casefold()):
                if rows := self._fitting(path[-shared:], base, whole=shared < min(depth, MAX_DEPTH)):
                    return shared, rows
        return None

    def _fitting(self, ending: Parts, base: str, whole: bool) -> Rows:
        """Those in the same letter case, if there are any."""
        rows = self._rows.get(((*(part.casefold() for part in ending[:-1]), base), whole))
        if rows and (ending, base, whole) not in self._closest:
            same = [
                row for row in rows if row[1][-len(ending) : -1] == ending[:-1] and ending[-1].startswith(row[1][-1])
            ]
            self._closest[ending, base, whole] = same or rows
        return self._closest[ending, base, whole] if rows else []


def _refuse_shared_names(
    fits: dict[int, tuple[int, Rows]], names: Sequence[str], source: Path, samples: list[Sample]
) -> None:
    owners: dict[int, str] = {}
    for number, (_, rows) in fits.items():
        path = samples[number]["path"]
        if (other := owners.setdefault(rows[0][0], path)) != path:
            raise UserError(
                f"{source}: {names[rows[0][0]]!r} could be {other} or {path}. Give its folder and suffix too."
            )
