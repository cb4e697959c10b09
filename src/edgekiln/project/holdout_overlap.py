"""Keeps the images that a model is scored on apart from those that it is calibrated on."""

from pathlib import Path

from edgekiln.console import say
from edgekiln.files import sha256
from edgekiln.project.sources import Sources

# Label files may lie among the images, and may well be the same in both folders.
NOT_IMAGES = (".txt", ".json", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".md", ".db", ".ini")


def separate_holdout(sources: Sources, project: Path) -> None:
    """Leaves the shared images out of one folder's copy, or else lets `plan` split a single folder. It says which."""
    places = [sources.settings.get(key, "") for key in ("images", "holdout")]
    if not all(place in sources.files for place in places):
        return
    images, holdout = (_images_in(sources, place) for place in places)
    in_images, in_holdout = _shared(images, holdout)
    if not in_images:
        return
    copied = sources.to_copy(project)
    images_remain, holdout_remains = len(in_images) < len(images), len(in_holdout) < len(holdout)
    if images_remain and places[0] in copied:
        sources.left_out |= in_images
        say(f"{len(in_images)} of the --images are also in --holdout, so they are left out of {places[0]}.")
    elif holdout_remains and places[1] in copied:
        sources.left_out |= in_holdout
        say(f"{len(in_holdout)} of the --holdout images are also in --images, so they are left out of {places[1]}.")
    elif not images_remain:
        if places[0] != places[1]:
            del sources.files[places[0]]
        sources.settings["images"] = sources.settings.pop("holdout")
        say("All the --images are also in --holdout, so a fifth of that folder is kept apart for scoring.")
    else:
        say(
            f"warning: {len(in_holdout)} images are in both {places[0]} and {places[1]}, which makes the scores look "
            f"better than they are. Remove them from one folder. The first is {min(in_holdout)}."
        )


def _images_in(sources: Sources, place: str) -> dict[str, Path]:
    files = sources.files_in(place).items()
    return {path: file for path, file in files if file.suffix.lower() not in NOT_IMAGES and file.name[0] != "."}


def _shared(*sides: dict[str, Path]) -> list[set[str]]:
    """For each side, the paths whose content the other has too. Only files of equal size are read."""
    sizes = [{path: file.stat().st_size for path, file in side.items()} for side in sides]
    common_sizes = set(sizes[0].values()) & set(sizes[1].values())
    digests = [
        {path: sha256(side[path]) for path in side if size[path] in common_sizes}
        for side, size in zip(sides, sizes, strict=True)
    ]
    common = set(digests[0].values()) & set(digests[1].values())
    return [{path for path, digest in side.items() if digest in common} for side in digests]
