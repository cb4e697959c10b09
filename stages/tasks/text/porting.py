"""The decoding in words, for an export's manifest."""

from collections.abc import Iterator

from stages.lib.scoring.decoding import Arrays, Decoding, origin
from stages.tasks.text.settings import TextTask


def steps(outputs: Arrays, decoding: Decoding[TextTask]) -> Iterator[str]:
    task = decoding.task
    if decoding.function:
        yield origin(outputs, decoding, "the text")
        return
    yield origin(outputs, decoding, f"each step's scores for the characters, with the blank's {task.blank}")
    yield "Take the index of each step's highest score. Merge runs of the same index, and then drop the blanks."
    if task.tokens:
        place = "index - 1" if task.blank == "first" else "index"
        key = "characters" if task.characters else "classes"
        yield f"The character is number {place} of the task's `{key}`, from 0. One past their end is a space."
        yield "Remove the spaces at both ends of the text."
