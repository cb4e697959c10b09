"""What the pipeline can tell about a model before there is a project."""

from pathlib import Path
from typing import Any

from edgekiln.project.sources import Sources
from edgekiln.run.tool import run_tool


def inspect_model(pipeline: Path, sources: Sources, size: list[int] | None, *, count: bool = False) -> dict[str, Any]:
    """With labels, the result also holds `trials`: the formats and preprocessing choices that were scored, best first.

    With `count`, the targets' findings also say whether the images are too few.
    """
    given = sources.settings
    settings = {"onnx": given["onnx"], "size": size}
    if count:
        settings["calibration"] = given.get("images")
    settings |= {"images": given.get("holdout") or given.get("images"), "labels": given.get("labels")}
    return dict(run_tool(pipeline, "inspect", settings, sources.files))
