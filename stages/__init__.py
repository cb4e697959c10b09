"""The pipeline: the stages that every project has, the targets, the tasks, and the code that they share.

An export has another file in place of this one, which changes nothing in the process that loads it.
"""

import os

# ONNX Runtime reports its use to Microsoft unless this is set before it loads. Only a container would stop it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

PROTOCOL = 3
"""Versions all that passes between the host and this pipeline. The host reads it from this line."""

OWN_PROCESS = True
"""Whether the code may change settings of the whole process. It may not in an application that loads an export."""
