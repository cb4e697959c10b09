"""What a target may ask of `plan`, the only stage that looks through data/."""

from stages.lib.core.settings import Section

# The key under which a target asks for the file of the model's `task.function`.
TASK_FUNCTION = "task.function"


class NamedFile(Section):
    path: str
    is_onnx: bool = False
    """Whether its external data files must be tracked with it."""


class SampleMinimum(Section):
    count: int
    reason: str
    """What needs that many, such as 'optimization level 2'."""
    remedy: str
