"""Whether a model's outputs are boxes, and in which format."""

from collections.abc import Iterator
from dataclasses import replace

from stages.lib.scoring.evidence import Evidence, Reading, Support
from stages.tasks.detection.guesses.candidates import candidate_rows, queries
from stages.tasks.detection.guesses.final_rows import final_rows
from stages.tasks.detection.guesses.raw_maps import anchor_maps, distance_maps


def guesses(evidence: Evidence) -> Iterator[Reading]:
    found = [*rows_with(evidence, 0), *queries(evidence), *distance_maps(evidence), *anchor_maps(evidence, 0)]
    return as_task(found, "detection", evidence.stated("task") == "detect")


def rows_with(evidence: Evidence, extra: int) -> list[Reading]:
    """The formats with a row for each box, where `extra` further columns end each row."""
    return list(final_rows(evidence, extra)) or list(candidate_rows(evidence, extra))


def as_task(readings: list[Reading], task_type: str, is_stated: bool, **keys: object) -> Iterator[Reading]:
    for reading in readings:
        typed = replace(reading, task={"type": task_type, **reading.task, **keys})
        if is_stated and reading.support == max(each.support for each in readings) > Support.POSSIBLE:
            typed = replace(typed, support=Support.STATED, why=f"the model's metadata names the task, and {typed.why}")
        yield typed
