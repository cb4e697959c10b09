"""Boxes, with their masks or keypoints, wait in temporary files until all the images have been seen."""

import pickle
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from stages.tasks.detection.boxes import Detections, corner_and_size

ROW = np.dtype([("image", "i4"), ("label", "i4"), ("box", "f4", 4), ("score", "f4"), ("crowd", "?"), ("shape", "i8")])
ROWS_A_READ = 1 << 16

Shape = dict[str, Any]
"""What COCO's annotation of an object has beyond its box: `segmentation`, or `keypoints` and `area`."""


@dataclass(frozen=True)
class Rows:
    """Some of a store's objects."""

    table: np.ndarray
    shapes: IO[bytes]

    def where(self, kept: np.ndarray) -> "Rows":
        return Rows(self.table[kept], self.shapes)

    def read_shapes(self) -> Iterator[Shape]:
        for start in self.table["shape"].tolist():
            self.shapes.seek(start)
            yield pickle.load(self.shapes)


class BoxStore:
    """The objects of many images."""

    def __init__(self) -> None:
        self._rows, self._shapes = self._temporary(), self._temporary()
        self.counts: Counter[int] = Counter()

    def _temporary(self) -> IO[bytes]:
        file = tempfile.SpooledTemporaryFile(1 << 18)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def add(
        self, image: int, found: Detections, crowd: np.ndarray | bool = False, shapes: Sequence[Shape] = ()
    ) -> None:
        rows = np.zeros(len(found), ROW)
        rows["image"], rows["label"], rows["crowd"] = image, found.labels, crowd
        rows["box"], rows["score"] = corner_and_size(found.boxes), found.scores
        for index, shape in enumerate(shapes):
            rows["shape"][index] = self._shapes.seek(0, 2)
            self._shapes.write(pickle.dumps(shape))
        self._rows.seek(0, 2)
        self._rows.write(rows.tobytes())
        self.counts.update(found.labels.tolist())

    def of_class(self, label: int) -> Rows:
        parts = (rows[rows["label"] == label] for rows in self._chunks())
        return Rows(np.concatenate([np.empty(0, ROW), *parts]), self._shapes)

    def _chunks(self) -> Iterator[np.ndarray]:
        self._rows.seek(0)
        while chunk := self._rows.read(ROWS_A_READ * ROW.itemsize):
            yield np.frombuffer(chunk, ROW)
