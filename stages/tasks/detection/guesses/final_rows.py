"""Outputs with one row for each object. What a column holds shows in its values."""

from collections.abc import Iterator

import numpy as np

from stages.lib.scoring.evidence import Evidence, Reading, Support, are_probabilities
from stages.tasks.detection.final_boxes import USUAL_COLUMNS
from stages.tasks.detection.guesses.common import IDS_OF_COUNT, LETTERBOX, box_frame, box_orders, reading

MOST_ROWS, WIDEST = 1000, 7


def final_rows(evidence: Evidence, extra: int) -> Iterator[Reading]:
    name, value = max(evidence.first.items(), key=lambda item: item[1].ndim)
    if (
        value.ndim < 2
        or not 4 <= (width := value.shape[-1] - extra) <= WIDEST
        or value.size > MOST_ROWS * (width + extra)
    ):
        return
    count = value.size // (width + extra)
    beside = [each for other, each in evidence.first.items() if other != name and each.size == count]
    rows = np.concatenate([run[name].reshape(-1, width + extra)[:, :width] for run in evidence.runs])
    # Exports with a fixed number of rows pad them with 0 or -1.
    rows = rows[(rows > 0).sum(axis=1) > 1].astype(np.float32)
    if len(rows) < 2 or width + len(beside) < 5 or (value.ndim == 2 and count == 1 and not beside and width < 6):
        return
    for start, roles in _layouts(rows, alone=not beside):
        boxes = rows[:, start : start + 4]
        for order in box_orders(boxes):
            columns = [*roles[:start], *order, *roles[start:]]
            is_usual = tuple(columns) == USUAL_COLUMNS[:width] and (width == 6) == (len(evidence.first) == 1)
            task = {"format": "boxes"} | ({} if is_usual else {"columns": columns}) | box_frame(boxes)
            why, usual = "each row holds one object's box, with a score", {} if beside else LETTERBOX
            yield reading(task, Support.SHOWN, why, usual)
            for ids in IDS_OF_COUNT.values():
                yield reading(task | {"category_ids": ids}, Support.POSSIBLE, why, usual)


def _layouts(rows: np.ndarray, alone: bool) -> Iterator[tuple[int, list[str]]]:
    """Where the box may start, and what the other columns then hold. `alone`: no other output can hold the score."""
    for start in range(rows.shape[1] - 3):
        others = [column for place, column in enumerate(rows.T) if not start <= place < start + 4]
        whole = [place for place, column in enumerate(others) if (column == column.round()).all()]
        scores = [place for place, column in enumerate(others) if place not in whole and are_probabilities(column)]
        if len(whole) + len(scores) < len(others) or not alone <= len(scores) <= 1:
            continue
        if np.ptp(rows[:, start : start + 4], axis=0).min() == 0:
            continue
        # Of two columns of whole numbers, the first is the image's place in the batch.
        yield start, ["score" if at in scores else "class" if at == whole[-1] else "other" for at in range(len(others))]
