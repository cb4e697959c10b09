"""Writes, loads and times a model for each of the three runtimes, all in this process.

LiteRT, OpenVINO and the peers come from an environment of their own, which lends its packages to this one.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import onnx_ir as ir

from edgekiln.files import cache_root
from edgekiln.toolchain.local import install_locked
from stages.lib.declare.plugins import target_module
from stages.lib.graph import io
from stages.lib.graph.nodes import name_of
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.quantize import Quantized
from stages.lib.int8.recipe import Backend
from stages.lib.step.files import read_json, write_json
from stages.lib.step.predictor import Arrays, Predictor
from stages.targets.litert.backend import XNNPACK
from stages.targets.litert.convert import Converter, to_int8
from stages.targets.openvino.backend import OPENVINO
from stages.targets.quantize.backend import ONNX_RUNTIME

BACKENDS: dict[str, Backend] = {"quantize": ONNX_RUNTIME, "litert": XNNPACK, "openvino": OPENVINO}
TITLES = {"quantize": "ONNX Runtime", "litert": "LiteRT", "openvino": "OpenVINO"}
FEWEST_ROUNDS = 5


@cache
def peers_python() -> Path:
    folder = cache_root() / "int8-peers"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "uv", "venv", "--quiet", "--python", sys.executable, folder], check=True)
    install_locked(Path(__file__).with_name("requirements.txt"), folder)
    sys.path += map(str, folder.glob("lib/python*/site-packages"))
    return folder / "bin/python"


def write(section: str, source: ir.Model, result: Quantized | None, calibration: Calibration, folder: Path) -> Path:
    """As the target's stage writes `result`, or else the float model, but with no proof."""
    peers_python()
    folder.mkdir(parents=True, exist_ok=True)
    tensors: object = {side: [*map(name_of, getattr(source.graph, side))] for side in ("inputs", "outputs")}
    if section == "litert":
        converter = Converter(source.graph, calibration.layouts)
        program = converter.to_float(source)
        if result:
            program = to_int8(program, converter, lambda _: result, calibration, integer_only=False)[0]
        (folder / "model.tflite").write_bytes(target_module(section, "save").serialize(program, metadata=b""))
        tensors = program.describe()
    else:
        io.save(result.finished() if result else source, folder / "model.onnx")
    if section == "openvino":
        target_module(section, "save").write_ir(folder / "model.onnx", folder / "model.xml")
    write_json(folder / "provenance.json", {"tensors": tensors})
    return folder


def load(section: str, folder: Path) -> Predictor:
    peers_python()
    return target_module(section, "predictor").PREDICTOR(folder, read_json(folder / "provenance.json"))


def repeating(predictor: Predictor, feeds: Arrays) -> Callable[[], object]:
    """One inference, with no copy of an array where the runtime needs none."""
    predictor.predict(feeds)
    return getattr(predictor, "repeat", None) or partial(predictor.predict, feeds)


def timings(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """For each call, the CPU time of each round. They take turns, so that a busy machine slows them alike."""
    times: list[list[float]] = [[] for _ in calls]
    while len(times[0]) < FEWEST_ROUNDS or sum(map(sum, times)) < seconds:
        for call, taken in zip(calls, times, strict=True):
            # Once unmeasured, so that each starts with its own weights in the cache.
            call()
            started = time.thread_time()
            call()
            taken.append(time.thread_time() - started)
    return times


def speeds(exact: Predictor, others: Sequence[Predictor], feeds: Arrays, seconds: float = 1.0) -> list[float]:
    """As multiples of the float model's: the median over the rounds."""
    floats, *rest = timings([repeating(each, feeds) for each in (exact, *others)], seconds)
    return [statistics.median(before / after for before, after in zip(floats, each, strict=True)) for each in rest]
