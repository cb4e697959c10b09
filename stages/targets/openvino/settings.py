"""The `openvino` section."""

from stages.lib.core.precision_target import PrecisionSettings


class OpenvinoSettings(PrecisionSettings):
    pass
