"""Format `gfl`: for each cell, class scores and the distance to each side of a box as a softmax over bins."""

from collections import defaultdict

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.scoring.maps import are_logits, planes, sigmoid
from stages.lib.scoring.outputs import Arrays, shapes
from stages.tasks.detection.boxes import Detections
from stages.tasks.detection.formats import best_class, softmax
from stages.tasks.detection.grids import cells_for, grid_cells, grid_shape, strides_for
from stages.tasks.detection.settings import DetectionTask

USUAL_BINS = (8, 16, 17)
DISTANCE_WORDS = ("dis", "box", "reg")


def gfl(outputs: Arrays, task: DetectionTask, size: tuple[int, int], extra: int) -> Detections:
    boxes, scores = [], []
    levels = by_level(outputs, size, task.strides)
    for count, tables in levels.items():
        class_scores, distances = split_level(tables, task)
        activate = sigmoid if are_logits(class_scores) else np.asarray
        kept = activate(class_scores.max(axis=1).astype(np.float32)) >= task.score_threshold
        cells = level_cells(count, size, task.strides)[kept]
        bins = distances.shape[1] // 4
        reach = softmax(distances[kept].astype(np.float32).reshape(-1, 4, bins)) @ np.arange(bins, dtype=np.float32)
        centres = cells[:, :2] + task.cell_offset
        boxes.append(np.concatenate([centres - reach[:, :2], centres + reach[:, 2:]], axis=1) * cells[:, 2:])
        scores.append(activate(class_scores[kept].astype(np.float32)))
    if len({each.shape[1] for each in scores}) > 1:
        raise _misfit(outputs)
    return best_class(np.concatenate(boxes), np.concatenate(scores))


def by_level(outputs: Arrays, size: tuple[int, int], strides: list[int] | None = None) -> dict[int, Arrays]:
    """Each output as a table with a row for each cell, grouped by the number of cells."""
    tables = {}
    for name, value in outputs.items():
        if value.ndim == 4 and (maps := planes(value, size)) is not None:
            tables[name] = maps.reshape(len(maps), -1).T
        elif value.ndim == 3:
            tables[name] = value[0]
        else:
            raise _misfit(outputs)
    flat = [name for name in tables if outputs[name].ndim == 3]

    def fitting(axis: int) -> tuple[int, int]:
        counts = [tables[name].shape[axis] for name in flat]
        return sum(_are_cells(count, size, strides) for count in counts), max(counts, default=0)

    is_turned = fitting(1) > fitting(0)
    levels: dict[int, Arrays] = defaultdict(dict)
    for name, table in tables.items():
        table = table.T if is_turned and name in flat else table
        levels[len(table)][name] = table
    return levels


def _are_cells(count: int, size: tuple[int, int], strides: list[int] | None) -> bool:
    if strides is None:
        return strides_for(count, size) is not None
    counts = [np.prod(grid_shape(size, stride)) for stride in strides]
    return count in (*counts, sum(counts))


def level_cells(count: int, size: tuple[int, int], strides: list[int] | None) -> np.ndarray:
    own = [stride for stride in strides or () if len(grid_cells(size, (stride,))) == count]
    return cells_for(count, size, own[:1] or strides)


def split_level(tables: Arrays, task: DetectionTask) -> tuple[np.ndarray, np.ndarray]:
    """One level's class scores and distances."""
    if len(tables) == 1:
        [table] = tables.values()
        scores_first = task.scores_first
        if scores_first is None:
            scores_first = are_logits(table[:, -16:]) and not are_logits(table[:, :1])
        width = 4 * (task.bins or (8 if scores_first else 16))
        if table.shape[1] <= width:
            raise _misfit(tables)
        return (table[:, :-width], table[:, -width:]) if scores_first else (table[:, width:], table[:, :width])
    if len(tables) == 3:
        # Rockchip's exports add the sum of the scores, as a last map of one channel.
        sums = [name for name, table in tables.items() if table.shape[1] == 1][-1:]
        tables = {name: table for name, table in tables.items() if name not in sums}
    widths = [4 * bins for bins in ([task.bins] if task.bins else USUAL_BINS)]
    fitting = [name for name, table in tables.items() if table.shape[1] in widths]
    named = [name for name in fitting if any(word in name.casefold() for word in DISTANCE_WORDS)]
    stated = [] if task.scores_first is None else fitting[-1:] if task.scores_first else fitting[:1]
    for distances in (fitting, stated, named):
        if len(tables) == 2 and len(distances) == 1:
            return next(table for name, table in tables.items() if name not in distances), tables[distances[0]]
    raise _misfit(tables)


def _misfit(outputs: Arrays) -> UserError:
    return UserError(
        "Format gfl expects class scores and 4 x `bins` distances for each cell, in one output or in two for each "
        f"stride, and cannot tell them apart in {shapes(outputs)}. "
        "Check `task.format`, or set `task.bins` and `task.scores_first`."
    )
