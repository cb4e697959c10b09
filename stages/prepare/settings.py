"""What `prepare` is told: only the settings that shape the graph, so that no other change reruns it."""

from typing import Any

from stages.lib.core.preprocess import Preprocess
from stages.lib.core.settings import Section


class PrepareSettings(Section):
    size: list[int] | None
    layout: str | None
    channels: int
    inputs: dict[str, Any]

    @classmethod
    def for_model(cls, preprocess: Preprocess, inputs: dict[str, Any]) -> "PrepareSettings":
        channels = 1 if preprocess.color == "gray" else 3
        return cls(size=preprocess.size, layout=preprocess.layout, channels=channels, inputs=inputs)
