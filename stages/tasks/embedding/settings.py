"""The metrics of `task: {type: embedding}`, which has no keys of its own."""

from dataclasses import replace

from stages.lib.declare.metrics import AGREEMENT
from stages.lib.declare.task import Task


class EmbeddingTask(Task):
    """The output is one vector, for search or re-identification. Vectors are compared by their cosine."""

    metrics = (replace(AGREEMENT, is_indirect=True),)


TASK = EmbeddingTask
