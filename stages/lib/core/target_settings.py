"""The keys that every target has."""

from typing import Annotated, Literal

from stages.lib.core.settings import Before, Expecting, Limits, Section
from stages.lib.core.values import Name

Ends = Annotated[
    Literal["auto"] | Annotated[list[str], Limits(min_length=1)],
    Before(lambda value: [value] if isinstance(value, str) and value != "auto" else value),
    Expecting("`auto`, or a list of tensor or node names (put numbers in quotes)"),
]


class Cut(Section):
    inputs: Ends | None = None
    """Where the body starts: tensor names, node names, or `auto` to peel off in-graph preprocessing."""
    outputs: Ends | None = None
    """Where the body ends: tensor names, node names, or `auto` for where decoding begins."""

    def validate(self) -> None:
        if not self.changed("inputs", "outputs"):
            raise ValueError("a cut needs `inputs` or `outputs`, such as {outputs: auto}.")


class TargetSettings(Section):
    model: Name
    """The entry of `models` to build from."""
    cut: Cut | None = None
    """Build only part of the graph. The rest ships beside it in float, as head.onnx and tail.onnx."""
