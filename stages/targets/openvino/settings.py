"""The `openvino` section."""

from stages.lib.declare.target import PrecisionSettings


class OpenvinoSettings(PrecisionSettings):
    snippets: bool = True
    """Whether OpenVINO may fuse nodes into kernels that it generates. Turn it off if the build says that they crash.
    Your application must then compile the model with `SNIPPETS_MODE: DISABLE` too."""
