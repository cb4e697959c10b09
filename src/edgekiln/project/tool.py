"""Runs a module of the pipeline that is not a stage, such as stages.tools.inspect, on files from anywhere."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgekiln.errors import UserError
from edgekiln.packed import runnable_code
from edgekiln.project.settings import needed_lines
from edgekiln.project.sources import Sources
from edgekiln.run.scratch import temporary_scratch
from edgekiln.run.step import run_step
from edgekiln.toolchain.spec import Toolchain


def run_tool(pipeline: Path, name: str, settings: dict[str, Any], files: Mapping[str, Path]) -> Any:
    """Gives the NAME.json that stages.tools.NAME writes. It sees a project that holds only `files`, by their keys."""
    code, module = runnable_code(pipeline), f"stages.tools.{name}"
    if not (code / module.replace(".", "/")).is_dir():
        raise UserError(f"{module.replace('.', '/')} is missing. Run `edgekiln upgrade` to restore it.")
    job = {"stage": name, "settings": settings}
    with tempfile.TemporaryDirectory(prefix="edgekiln-") as folder, temporary_scratch(job) as scratch:
        project = Path(folder)
        rules = pipeline / ".dvcignore"
        defaults = "\n".join(needed_lines(rules.name)).encode()
        (project / rules.name).write_bytes(rules.read_bytes() if rules.is_file() else defaults)
        for place, source in {"stages": code / "stages", "docker": pipeline / "docker", **files}.items():
            if not (project / place).exists():
                (project / place).parent.mkdir(parents=True, exist_ok=True)
                (project / place).symlink_to(source.resolve())
        run_step(name, module, Toolchain.named(project, "onnx"), scratch)
        return json.loads((scratch / "out" / f"{name}.json").read_bytes())


def inspect_model(
    pipeline: Path, sources: Sources, size: list[int] | None, preprocess: Mapping[str, Any], *, count: bool = False
) -> dict[str, Any]:
    """With labels, the result also holds `trials`: the formats and preprocessing choices that were scored, best first.

    With `count`, the targets' findings also say whether the images are too few.
    """
    given = sources.settings
    settings = {"onnx": given["onnx"], "size": size, "preprocess": dict(preprocess)}
    if count:
        settings["calibration"] = given.get("images")
    settings |= {"images": given.get("holdout") or given.get("images"), "labels": given.get("labels")}
    return dict(run_tool(pipeline, "inspect", settings, sources.files))
