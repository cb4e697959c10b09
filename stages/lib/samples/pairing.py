"""Pairs the files of a model's image inputs by name."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from stages.lib.declare.errors import UserError, listing
from stages.lib.samples.arrays import is_array_file
from stages.lib.samples.ignored import Ignored
from stages.lib.samples.listing import find_samples
from stages.lib.step.console import warn

Partners = dict[Path, dict[str, Path]]
"""For each file of the first input: the other inputs' files, by input name."""


def find_pairs(
    folders: Mapping[str, str], key: str, ignored: Ignored, *, skip_unpaired: bool
) -> tuple[dict[str, Path], Partners]:
    """The first input's files, by the name that ranks them, and their partners. `key` is the setting, for messages."""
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
