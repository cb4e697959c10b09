"""OpenVINO, with its telemetry off. Import it from here and nowhere else."""

import os
import sys

# `import openvino` sends an event through this package, and uses a stub if it cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import openvino  # noqa: E402

__all__ = ["openvino"]
