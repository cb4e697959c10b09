"""How a metric is declared, and the metrics that do not belong to one task or one target."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from stages.lib.declare.settings import Section

# With fewer labelled images than this, one image moves a score by over five points, and all can be wrong by bad luck.
ENOUGH_LABELLED = 20


@dataclass(frozen=True)
class Doubt:
    """A reason to distrust a score. It is stored beside the score, under `doubts`."""

    kind: str
    message: str
    voids: bool = False
    """Whether the score then shows nothing, so that the target fails."""


class Metric(Section):
    name: str
    title: str
    unit: str = ""
    digits: int = 2
    """How many decimals the report shows."""
    lower_is_better: bool = False
    needs_labels: bool = False
    measured_on_float: bool = False
    """Whether the float model gets the same measurement, as `float_NAME`. That holds for all that need labels."""
    of_float: float | None = None
    """For a comparison with the float model: what that model would score against itself."""
    poor_below: float | None = None
    """For a comparison with the float model: a value that no sound artifact has been seen to fall under."""
    is_indirect: bool = False
    """Whether the answers themselves can be far from float's while this figure is good."""
    meaning: str = ""
    """A sentence for the report."""
    is_cost: bool = False
    """Whether it measures size or time, as opposed to accuracy."""
    is_own: bool = False
    """Whether it comes from the user's `task.metric`."""
    is_operating_point: bool = False
    """Whether it holds at a threshold that was chosen for each model by itself. Such figures trade against each other,
    so only a gate judges them."""
    in_report: bool = True
    in_summary: bool = False
    """Whether it is in the short tables that `edgekiln check` and the build print."""

    @property
    def names(self) -> list[str]:
        """Its keys in a file under metrics/."""
        return [self.name, f"float_{self.name}"] if self.needs_labels or self.measured_on_float else [self.name]

    @property
    def gives_way(self) -> bool:
        """Whether a figure of the user's own may take its name. Nothing but a gate reads such a metric."""
        return self.is_operating_point and self.name != THRESHOLD.name

    def worse_by(self, value: float, reference: float) -> float:
        # Rounded, or 24.48 - 23.48 would be over 1.
        return round(value - reference if self.lower_is_better else reference - value, 9)


AGREEMENT = Metric(
    name="agreement",
    title="Agreement",
    of_float=100.0,
    poor_below=70.0,
    meaning="Agreement takes the float model's answers as the truth.",
    in_summary=True,
)
SQNR = Metric(
    name="sqnr_db",
    title="SQNR",
    unit="dB",
    digits=1,
    poor_below=10.0,
    meaning="SQNR is signal over error in the worst output; 6 dB is one bit.",
    in_summary=True,
)
COSINE = Metric(name="cosine", title="Cosine", digits=4, of_float=1.0, in_report=False)
MAX_ABS_DIFF = Metric(
    name="max_abs_diff", title="Largest difference", digits=6, lower_is_better=True, of_float=0.0, in_report=False
)
SIZE = Metric(name="size_bytes", title="Size", unit="bytes", is_cost=True, lower_is_better=True, in_summary=True)
LATENCY = Metric(
    name="latency_ms",
    title="Latency",
    unit="ms",
    is_cost=True,
    lower_is_better=True,
    measured_on_float=True,
    in_summary=True,
)
SPEEDUP = Metric(name="speedup", title="Speed", is_cost=True, of_float=1.0, in_report=False, in_summary=True)

THRESHOLD = Metric(
    name="threshold",
    title="Threshold",
    digits=3,
    needs_labels=True,
    is_operating_point=True,
    in_report=False,
)
"""The value of the task's `lowest_score_key` that an export takes."""

DIFFERENCES = (SQNR, COSINE, MAX_ABS_DIFF)
TIMINGS = (LATENCY, SPEEDUP)


def accuracies(declared: Iterable[Metric], measured: Container[str]) -> list[Metric]:
    """The measures of accuracy that there is a figure for, the most telling first."""
    judged = (each for each in in_order(declared) if not (each.is_cost or each.is_own or each.is_operating_point))
    return [each for each in judged if each.name in measured]


def headline(declared: Iterable[Metric], measured: Container[str]) -> Metric | None:
    """`margin` belongs to this one."""
    return next(iter(accuracies(declared, measured)), None)


def in_order(metrics: Iterable[Metric]) -> list[Metric]:
    """As tables show them: the tasks' own first, then those above, then the costs that a target adds."""
    shared = [metric.name for metric in (AGREEMENT, *DIFFERENCES, SIZE, *TIMINGS)]
    return sorted(metrics, key=lambda m: shared.index(m.name) if m.name in shared else len(shared) if m.is_cost else -1)
