"""Time and peak memory of a Core ML conversion by each route: python -m benchmarks.coreml [MODEL...]

Each step runs in a process of its own, in the local runtime. The peer is onnx2coreml alone, on the graph that
edgekiln has already cut and patched, with no parity check and no search for what overflows.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import REPOSITORY, Usage, measure, print_table
from edgekiln.toolchain.local import ensure_environment
from edgekiln.toolchain.spec import Toolchain
from tests.support.project import Project
from tests.support.zoo import MODELS, add_zoo_model

ROUTES = ("coreml", "coreml-torch")
VARIANTS = {"fp32": {"precision": "fp32"}, "fp16": {}, "int8": {"compress": "int8"}}
PEER = "import sys, stages.targets.coreml.tools, onnx2coreml; onnx2coreml.convert(sys.argv[1]).save(sys.argv[2])"


def run(toolchain: str, *arguments: str | Path, cwd: Path) -> Usage:
    python = ensure_environment(Toolchain.named(REPOSITORY, toolchain)) / "bin/python"
    return measure(*arguments, cwd=cwd, python=python)


def measure_model(name: str, folder: Path) -> dict[str, list[Usage]]:
    """The steps of each conversion, the peer's first."""
    project = Project(folder / "project")
    cut = {"cut": {"outputs": "auto"}} if "inputs" in MODELS[name] else {}
    targets = {
        f"{route}-{variant}": {"model": "m", "toolchain": route, **cut, **settings}
        for route in ROUTES
        for variant, settings in VARIANTS.items()
    }
    project.write_params(
        {"models": {"m": add_zoo_model(project, name, samples=8, holdout_samples=1)}, "coreml": targets}
    )
    project.run_stages("plan@m", "prepare@m")
    usages = {}
    for target in targets:
        job = f"build/config/coreml/{target}.json"
        usages[" ".join(target.rsplit("-", 1))] = [
            run(step["toolchain"]["name"], "-m", "stages.step", step["module"], job, folder / target, cwd=project.root)
            for step in project.read_json(job)["steps"]
        ]
    peer = run("coreml", "-c", PEER, folder / "coreml-fp16/work/adapted.onnx", "peer.mlpackage", cwd=folder)
    return {"onnx2coreml alone, fp16": [peer]} | usages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["deimv2_atto_opset18"], help=", ".join(MODELS))
    rows = []
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            measured = measure_model(name, Path(folder))
        peer = next(iter(measured.values()))[0]
        for label, steps in measured.items():
            seconds, cpu = sum(step.seconds for step in steps), sum(step.cpu_seconds for step in steps)
            figures = f"{seconds:.1f}", f"{cpu:.1f}", f"{cpu / peer.cpu_seconds:.1f}"
            rows.append([name, label, *figures, round(max(step.peak_mb for step in steps))])
    print_table(["Model", "Conversion", "Seconds", "CPU seconds", "CPU / peer's", "Peak MB"], rows)


if __name__ == "__main__":
    main()
