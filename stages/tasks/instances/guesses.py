"""Whether a model's outputs are boxes with mask coefficients, and prototypes."""

from collections.abc import Iterator
from dataclasses import replace

from stages.lib.declare.errors import UserError
from stages.lib.scoring.evidence import Evidence, Reading
from stages.tasks.detection.guesses import anchor_maps, as_task, rows_with
from stages.tasks.instances.results import find_prototypes


def guesses(evidence: Evidence) -> Iterator[Reading]:
    try:
        name, prototypes = find_prototypes(evidence.first, evidence.size)
    except UserError:
        return
    rest = replace(evidence, runs=[{key: value for key, value in run.items() if key != name} for run in evidence.runs])
    found = [*rows_with(rest, len(prototypes)), *anchor_maps(rest, len(prototypes))]
    for reading in as_task(found, "instances", evidence.stated("task") == "segment"):
        yield replace(reading, why=f"{reading.why}, then a coefficient for each of {len(prototypes)} prototypes")
