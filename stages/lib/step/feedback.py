"""An artifact with a state is given its own, as in an application, so that its errors build up from frame to frame."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stages.lib.declare.errors import UserError
from stages.lib.step.predictor import Arrays


def loops_of(inputs: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """For each input with `from`, the output that it is fed back from."""
    return {spec["name"]: spec["from"] for spec in inputs if "from" in spec}


class Feedback:
    """Call it with the frames in order. Where one does not follow the last, its inputs hold the first state."""

    def __init__(self, predict: Callable[[Arrays], Arrays], loops: Mapping[str, str]) -> None:
        self._predict, self._loops = predict, loops
        self._state: Arrays = {}

    def __call__(self, inputs: Arrays, follows: bool = True) -> Arrays:
        outputs = self._predict(inputs | self._state if follows else inputs)
        for name, output in self._loops.items():
            if name not in inputs or output not in outputs:
                raise UserError(
                    f"the state goes from {output!r} back to {name!r}, and the artifact's body lacks one of the two. "
                    "Name both in its `cut`, or remove `cut` and `nms`."
                )
        self._state = {name: outputs[output].copy() for name, output in self._loops.items()}
        return outputs

    def reset(self) -> None:
        self._state = {}
