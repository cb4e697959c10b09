"""Pairs the rows of two models' outputs, so that their error can be taken element by element.

A TopK orders rows by score, so the least change of a score swaps them, and the last rows are arbitrary.
"""

import numpy as np

from stages.lib.scoring.outputs import Arrays
from stages.tasks.detection import formats
from stages.tasks.detection.boxes import Detections, pair_up
from stages.tasks.detection.decoder import Decoder


def matched_rows(decoder: Decoder, reference: Arrays, candidate: Arrays) -> tuple[Arrays, Arrays]:
    """The float model's confident rows, each beside the candidate's row for the same object."""
    expected, given = _rows(decoder, reference), _rows(decoder, candidate)
    confident = max(1, int((expected.scores >= decoder.task.confident_threshold).sum()))
    rows = np.argsort(-expected.scores, kind="stable")[: min(confident, decoder.task.max_detections)]
    partners = pair_up(expected[rows], given)
    if decoder.format == "detr":
        names = [name for name, value in decoder.decoding.chosen(reference).items() if value.ndim == 3]
        return {n: reference[n][0, rows] for n in names}, {n: candidate[n][0, partners] for n in names}
    # A row with no partner is compared with zeros, which the index -1 finds at the end.
    boxes, scores = np.vstack([given.boxes, np.zeros(4)]), np.append(given.scores, 0)
    return (
        {"boxes": expected.boxes[rows], "scores": expected.scores[rows]},
        {"boxes": boxes[partners], "scores": scores[partners]},
    )


def _rows(decoder: Decoder, outputs: Arrays) -> Detections:
    with np.errstate(all="ignore"):
        if decoder.format == "detr":
            return formats.best_class(*formats.detr_queries(decoder.decoding.chosen(outputs), decoder.task))
        return decoder.rows(outputs)
