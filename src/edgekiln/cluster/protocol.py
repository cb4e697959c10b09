"""What passes between the driver and a worker. Files go in parcels, so that neither holds a large one in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

PARCEL_BYTES = 8 << 20

Parcel = list[tuple[str, bytes]]
"""Pieces of files, in order, each with the name of its file."""


@dataclass(frozen=True)
class Order:
    """All that a worker is told about a job."""

    label: str
    arguments: list[str]
    files: dict[str, str]
    """The SHA-256 of each file that the job may read, by its path in the project."""
    outputs: list[str]
    runtime: str
    """`container`, `local`, or `any` if the driver has no engine and has not asked for one."""
    memory_limit: str
    wheels: list[str]
    """The licensed wheels that the worker must have, by their paths in a project."""


@dataclass(frozen=True)
class Listing:
    """The files that a worker has sent back, by their paths in the project."""

    hashes: dict[str, str]
    executable: list[str]
    folders: list[str]


@dataclass(frozen=True)
class Dismissal:
    """The driver's reply to a worker whose result it no longer wants."""


def pack(files: Iterable[tuple[str, Path]]) -> Iterator[Parcel]:
    parcel: Parcel = []
    room = PARCEL_BYTES
    for name, path in files:
        with path.open("rb") as file:
            while True:
                parcel.append((name, piece := file.read(room)))
                if room := room - len(piece):
                    break
                yield parcel
                parcel, room = [], PARCEL_BYTES
    if parcel:
        yield parcel


def unpack(parcel: Parcel, folder: Path) -> None:
    for name, piece in parcel:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("ab") as file:
            file.write(piece)
