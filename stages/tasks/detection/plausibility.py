"""Whether the float model's decoded boxes could be real ones. Two models that are decoded wrongly agree on nonsense."""

from collections import Counter

import numpy as np

from stages.tasks.detection.boxes import Detections

FRAME = "Set `task.box_frame`, the [height, width] that boxes are measured in."
FORMAT = "Check `task.format`."
COLUMNS = "Check `task.format` and `task.columns`."
# Each fault, with the share of boxes from which it is no accident.
FAULTS = {
    "normalised": (0.9, f"all lie in one pixel, as if they were normalised. {FRAME}"),
    "cornered": (0.9, f"all lie in a few pixels at the top left, as if they were still offsets from a grid. {FORMAT}"),
    "outside": (0.3, f"lie far outside its input. {FRAME}"),
    "inverted": (0.2, f"end before they start. {COLUMNS}"),
    "tiny": (0.5, f"are about a pixel in size. {FORMAT}"),
    "overhanging": (0.3, f"hang far over the edge of its input. {COLUMNS}"),
}


class Plausibility:
    def __init__(self, size: tuple[int, int], confident: float) -> None:
        self._sides, self._confident = np.array(size[::-1]), confident
        self._faults: Counter[str] = Counter()
        self._count, self._best_score = 0, 0.0

    def add(self, found: Detections) -> None:
        """One image's detections in the input's pixels, best first."""
        boxes = found.boxes[: max(1, int((found.scores >= self._confident).sum()))]
        start, end = boxes[:, :2], boxes[:, 2:]
        faults = {
            "normalised": (np.abs(boxes) <= 1.5).all(axis=1),
            "cornered": (np.abs(boxes) <= 6).all(axis=1),
            "outside": (np.abs((start + end) / 2 / self._sides - 0.5) > 1).any(axis=1),
            "inverted": (end < start).any(axis=1),
            "tiny": (end - start < 1.5).all(axis=1),
            "overhanging": ((start < -0.2 * self._sides) | (end > 1.2 * self._sides)).any(axis=1),
        }
        self._faults.update({name: int(flags.sum()) for name, flags in faults.items()})
        self._count += len(boxes)
        self._best_score = max(self._best_score, float(found.scores.max(initial=0)))

    def fault(self) -> str | None:
        if not self._count:
            return "The float model detects nothing. Check `preprocess` and `task`."
        if self._best_score > 1.01:
            return f"The float model's scores reach {self._best_score:.3g}, not 1. {COLUMNS}"
        for name, (share, message) in FAULTS.items():
            if self._faults[name] > share * self._count:
                return f"The float model's boxes {message}"
        return None
