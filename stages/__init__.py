"""The pipeline: the stages that every project has, the targets, the tasks, and the code that they share.

This file sets up the process of a step. An export has another in its place, which changes nothing.
"""

import os
import sys

from stages.deferred import OnnxIrFinder

# ONNX Runtime reports its use to Microsoft unless this is set before it loads. Only a container would stop it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

OWN_PROCESS = True
"""Whether the code may change settings of the whole process. It may not in an application that loads an export."""

OPENED: set[str] = set()
"""The files that this process has opened and that may be the pipeline's own. A step must be hashed on all of them."""


def _note_open(event: str, arguments: tuple[object, ...]) -> None:
    if event == "open" and __name__ in str(arguments[0]):
        OPENED.add(os.path.abspath(str(arguments[0])))  # noqa: PTH100 (this runs for every file that Python opens)


sys.addaudithook(_note_open)
sys.meta_path.insert(0, OnnxIrFinder())
