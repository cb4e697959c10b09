"""What `prepare` is told: only the settings that shape the graph, so that no other change reruns it."""

from collections.abc import Sequence
from typing import Any

from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.settings import Section


class PrepareSettings(Section):
    size: list[int] | None
    layout: str | None
    channels: int
    inputs: dict[str, Any]
    image_inputs: list[str]
    """The inputs that have a folder of images each. Empty: the image input is found from the shapes."""
    open_axes: list[str]

    @classmethod
    def for_model(
        cls,
        preprocess: Preprocess,
        inputs: dict[str, Any],
        image_inputs: Sequence[str] = (),
        open_axes: Sequence[str] = (),
    ) -> "PrepareSettings":
        return cls(
            size=preprocess.size,
            layout=preprocess.layout,
            channels=preprocess.channels,
            inputs=inputs,
            image_inputs=list(image_inputs),
            open_axes=list(open_axes),
        )
