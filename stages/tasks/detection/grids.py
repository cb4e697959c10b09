"""The grids of cells that an anchor-free detector predicts from."""

import functools
import math

import numpy as np

from stages.lib.declare.errors import UserError

USUAL_STRIDES = (2, 4, 8, 16, 32, 64, 128)


@functools.cache
def strides_for(rows: int, size: tuple[int, int]) -> tuple[int, ...] | None:
    """The run of usual strides whose grids have this many cells in all."""
    count = len(USUAL_STRIDES)
    runs = (USUAL_STRIDES[start:stop] for start in range(count) for stop in range(start + 1, count + 1))
    return next((run for run in runs if sum(math.prod(grid_shape(size, each)) for each in run) == rows), None)


def grid_shape(size: tuple[int, int], stride: int) -> tuple[int, int]:
    return math.ceil(size[0] / stride), math.ceil(size[1] / stride)


def cells_for(rows: int, size: tuple[int, int], strides: list[int] | None) -> np.ndarray:
    """The column, the row and the stride of the cell behind each row of an output."""
    cells = grid_cells(size, tuple(strides or strides_for(rows, size) or ()))
    if len(cells) != rows:
        tried = f"the strides {strides} give {len(cells)}" if strides else "no usual strides give that many"
        raise UserError(
            f"The output has {rows} rows, and on an input of {size[0]} x {size[1]} {tried}. "
            "Check `task.format`, or set `task.strides`."
        )
    return cells


@functools.cache
def grid_cells(size: tuple[int, int], strides: tuple[int, ...]) -> np.ndarray:
    cells = [(x, y, stride) for stride in strides for y, x in np.ndindex(grid_shape(size, stride))]
    return np.array(cells, np.float32).reshape(-1, 3)
