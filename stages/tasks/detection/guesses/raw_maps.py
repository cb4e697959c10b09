"""Outputs that are still a detector's raw maps, one or two for each stride."""

from collections.abc import Iterator

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.scoring.evidence import IMAGENET, Evidence, Reading, Support, are_probabilities
from stages.tasks.detection.gfl import by_level, gfl, split_level
from stages.tasks.detection.guesses.common import LETTERBOX, reading
from stages.tasks.detection.heads import anchor_cells
from stages.tasks.detection.settings import DetectionTask

# By the number of maps, finest first.
ANCHORS = {
    3: {
        "YOLOv3 and YOLOv5": [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]],
        "YOLOv4 and YOLOv7": [[12, 16, 19, 36, 40, 28], [36, 75, 76, 55, 72, 146], [142, 110, 192, 243, 459, 401]],
    },
    2: {"YOLOv3-tiny": [[10, 14, 23, 27, 37, 58], [81, 82, 135, 169, 344, 319]]},
}
NANODET = {"color": "bgr", "mean": IMAGENET["mean"][::-1], "std": IMAGENET["std"][::-1]}
# Nearly every cell is background, so the typical logit of a score lies below this.
BACKGROUND = -2


def distance_maps(evidence: Evidence) -> Iterator[Reading]:
    task = DetectionTask(type="detection", format="gfl")
    try:
        gfl(evidence.first, task, evidence.size, 0)
        levels = [split_level(tables, task) for tables in by_level(evidence.first, evidence.size).values()]
    except UserError:
        return
    scores, distances = levels[0]
    is_quiet = np.median(scores) < (0.1 if are_probabilities(scores) else BACKGROUND)
    if not is_quiet or np.median(distances) < BACKGROUND or are_probabilities(distances):
        return
    is_nanodet = distances.shape[1] == 4 * 8
    why = f"each cell has {scores.shape[1]} class score(s), and {distances.shape[1] // 4} bins for each side of a box"
    # NanoDet-Plus, which measures from a cell's corner, is the one that joins everything in one output.
    for offset in ({}, {"cell_offset": 0})[:: -1 if is_nanodet and len(evidence.first) == 1 else 1]:
        yield reading({"format": "gfl", **offset}, Support.SHOWN, why, NANODET if is_nanodet else LETTERBOX)


def anchor_maps(evidence: Evidence, extra: int) -> Iterator[Reading]:
    try:
        cells = [anchor_cells(name, value, 3, evidence.size, extra) for name, value in evidence.first.items()]
    except UserError:
        return
    heights = sorted({each.shape[1] for each in cells}, reverse=True)
    if len(heights) < len(cells) or len({each.shape[3] for each in cells}) > 1:
        return
    is_shown = all(np.median(each[..., 4]) < BACKGROUND < np.median(each[..., :2]) for each in cells)
    for origin, anchors in ANCHORS.get(len(cells), {}).items():
        for style in ({}, {"style": "v4"}):
            task = {"format": "heads", "anchors": [anchors[heights.index(each.shape[1])] for each in cells], **style}
            why = "each output is a map with a box, an objectness and classes for three anchors"
            note = f"the defaults of {origin}; the graph does not hold them"
            yield reading(task, Support.SHOWN if is_shown else Support.POSSIBLE, why, LETTERBOX, anchors=note)
