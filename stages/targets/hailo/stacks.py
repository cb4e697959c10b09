"""The calibration set, which the SDK takes as one array for each input. No step holds it in memory whole."""

import numpy as np

from stages.lib.step.job import Job


class Stack:
    def __init__(self, job: Job, index: int) -> None:
        self.path = job.work / f"input-{index}.npy"

    def append(self, samples: np.ndarray, total: int) -> None:
        """Uses plain writes. A writable memory map would keep every page in memory, and crash on a full disk."""
        with self.path.open("ab") as file:
            if file.tell() == 0:
                header = {"descr": samples.dtype.str, "fortran_order": False, "shape": (total, *samples.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(np.ascontiguousarray(samples).data)

    def mapped(self) -> np.ndarray:
        """All the samples, as a plain array whose pages are read on demand."""
        return np.asarray(np.load(self.path, mmap_mode="r"))
