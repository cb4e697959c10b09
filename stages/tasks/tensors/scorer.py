"""Task `tensors`: the outputs are compared as they are, or as `task.function` turns them."""

from stages.lib.declare.metrics import Doubt
from stages.lib.samples.samples import Sample
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.scorer import Scorer
from stages.tasks.tensors.results import compared_arrays


class TensorScorer(Scorer[None]):
    watches_channels = True

    def aligned(self, reference: Arrays, candidate: Arrays) -> tuple[Arrays, Arrays]:
        return compared_arrays(reference, self.setup), compared_arrays(candidate, self.setup)

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> None:
        return None

    def record(self, measured: None) -> None:
        return None

    def metrics(self) -> dict[str, float]:
        return {}

    def doubts(self) -> list[Doubt]:
        if not self.setup.picks_rows or self.setup.function:
            return []
        message = (
            "The model picks rows by score (TopK or NMS), so comparing outputs element by element overstates the "
            "error. For a detector, set `task.type: detection`, which matches the rows first."
        )
        return [Doubt("picked_rows", message)]


SCORER = TensorScorer
