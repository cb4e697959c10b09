"""`task: {type: tensors}`, which has no keys and no metrics of its own."""

from stages.lib.declare.task import Task


class TensorsTask(Task):
    """The raw outputs are compared, and nothing is assumed about their meaning."""

    is_default = True


TASK = TensorsTask
