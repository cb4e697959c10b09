"""OpenVINO, with its telemetry off. Import it from here and nowhere else."""

import os
import sys

import stages

TELEMETRY = "openvino_telemetry"

# `import openvino` sends an event through this package, and uses a stub if it cannot be imported.
_was_absent = TELEMETRY not in sys.modules
sys.modules.setdefault(TELEMETRY, None)  # type: ignore[arg-type]
if stages.OWN_PROCESS:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
try:
    import openvino
finally:
    if _was_absent and not stages.OWN_PROCESS:
        del sys.modules[TELEMETRY]

__all__ = ["openvino"]
