"""The `openvino` section."""

from stages.lib.declare.precision_target import PrecisionSettings


class OpenvinoSettings(PrecisionSettings):
    pass
