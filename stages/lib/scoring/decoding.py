"""What a task needs to read a model's outputs. An export runs this too, so it imports nothing heavy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import Task
from stages.lib.scoring.outputs import Arrays, numbers, only_output


@dataclass(frozen=True, kw_only=True)
class Decoding:
    task: Task
    size: tuple[int, int] | None = None
    """The height and width of the model's image input."""
    function: Callable[..., Any] | None = None
    """The user's `task.function`."""
    class_names: Mapping[int, str] = field(default_factory=dict)
    color: str = "rgb"

    @property
    def input_size(self) -> tuple[int, int]:
        if self.size is None:
            raise UserError(f"The task `{self.task.type}` needs a model with an image input. Set `preprocess.layout`.")
        return self.size[0], self.size[1]

    def chosen(self, outputs: Arrays) -> Arrays:
        return {name: outputs[name] for name in self.task.outputs or outputs}

    def call(self, outputs: Arrays) -> Any:
        """Runs `task.function` on copies, which it is free to change."""
        assert self.function is not None
        return self.function({name: value.copy() for name, value in self.chosen(outputs).items()})

    def one_array(self, outputs: Arrays, reader: str) -> np.ndarray:
        """What `task.function` returns, or else the only output. `reader` names who asks, for the message."""
        return numbers(self.call(outputs)) if self.function else only_output(self.chosen(outputs), reader)

    def class_name(self, index: int) -> str:
        own = self.task.classes or ()
        return own[index] if 0 <= index < len(own) else self.class_names.get(index, f"class {index}")
