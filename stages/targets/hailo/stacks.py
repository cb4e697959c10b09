"""Samples stacked in .npy files, one for each input or output, that no step ever holds in memory whole."""

from functools import cached_property

import numpy as np

from stages.lib.core.job import Job


class Stack:
    def __init__(self, job: Job, side: str, index: int) -> None:
        self.path = job.work / f"{side}-{index}.npy"

    def append(self, samples: np.ndarray, total: int) -> None:
        """Plain writes, where a writable map would keep every page resident, and die by SIGBUS on a full disk."""
        with self.path.open("ab") as file:
            if file.tell() == 0:
                header = {"descr": samples.dtype.str, "fortran_order": False, "shape": (total, *samples.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(np.ascontiguousarray(samples).data)

    def mapped(self) -> np.ndarray:
        """All the samples, as a plain array whose pages are read on demand."""
        return np.asarray(self._map)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Past the map, whose pages would stay resident."""
        whole = self._map
        values = whole[0].size
        offset = whole.offset + start * values * whole.itemsize
        return np.fromfile(self.path, whole.dtype, (stop - start) * values, offset=offset).reshape(-1, *whole.shape[1:])

    def __len__(self) -> int:
        return len(self._map)

    @cached_property
    def _map(self) -> np.memmap:
        return np.load(self.path, mmap_mode="r")
