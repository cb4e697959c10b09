"""Task `tensors`: the outputs are compared as they are, or as `task.function` turns them."""

from stages.lib.convert.compare import lined_up
from stages.lib.samples.samples import Sample
from stages.lib.scoring.decoding import Arrays
from stages.lib.scoring.scorer import Scorer
from stages.tasks.tensors.results import compared_arrays


class TensorScorer(Scorer[None]):
    watches_channels = True

    def aligned(self, reference: Arrays, candidate: Arrays) -> tuple[Arrays, Arrays]:
        picked = () if self.setup.function else self.setup.samples.interface["picked"]
        return lined_up(compared_arrays(reference, self.setup), compared_arrays(candidate, self.setup), picked)

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> None:
        return None

    def record(self, measured: None) -> None:
        return None

    def metrics(self) -> dict[str, float]:
        return {}


SCORER = TensorScorer
