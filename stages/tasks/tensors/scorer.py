"""Task `tensors`: the outputs are compared as they are, or as `task.function` turns them."""

from collections.abc import Mapping

from stages.lib.samples.samples import Sample
from stages.lib.scoring.outputs import Arrays, numbers
from stages.lib.scoring.scorer import Scorer


class TensorScorer(Scorer[None]):
    watches_channels = True

    def aligned(self, reference: Arrays, candidate: Arrays) -> tuple[Arrays, Arrays]:
        return self._read(reference), self._read(candidate)

    def _read(self, outputs: Arrays) -> Arrays:
        if self.setup.function is None:
            return self.setup.chosen(outputs)
        result = self.setup.call(outputs)
        if isinstance(result, Mapping) and result:
            return {str(name): numbers(value) for name, value in result.items()}
        return {"result": numbers(result)}

    def measure(self, sample: Sample, reference: Arrays, candidate: Arrays) -> None:
        return None

    def record(self, measured: None) -> None:
        return None

    def metrics(self) -> dict[str, float]:
        return {}

    def doubts(self) -> list[str]:
        if not self.setup.picks_rows or self.setup.function:
            return []
        return [
            "The model picks rows by score (TopK or NMS), so comparing outputs element by element overstates the "
            "error. For a detector, set `task.type: detection`, which matches the rows first."
        ]


SCORER = TensorScorer
