"""Where the stages leave their results for each other."""

import shutil
from pathlib import Path

import numpy as np

from stages.lib.step.job import Job

HAR = "model.har"
RECIPE = "recipe.json"
SCRIPT = "model.alls"
NMS_CONFIG = "nms.json"


def parse_folder(job: Job) -> Path:
    return Path("build/hailo", job.name, "parse")


def optimize_folder(job: Job) -> Path:
    return Path("build/hailo", job.name, "optimize")


def copy_present(source: Path, target: Path, *patterns: str) -> None:
    for pattern in patterns:
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)


class Stack:
    """The calibration set, which the SDK takes as one array for each input. No step holds it in memory whole."""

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
