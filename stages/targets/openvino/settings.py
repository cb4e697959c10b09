"""The `openvino` section."""

from stages.lib.declare.target import PrecisionSettings


class OpenvinoSettings(PrecisionSettings):
    pass
