"""`runs_on: [gpu]`: runs the saved file on LiteRT's GPU accelerator, over a Vulkan driver that computes on the CPU.

The accelerator raises nothing when it computes something else, and says only in its log what it leaves to the CPU.
"""

import ctypes
import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.options import GpuOptions, HardwareAccelerator, Options

from stages.lib.convert.proof import (
    AS_SIMULATED,
    FLOAT_SAMPLES,
    HALF,
    SAME,
    DecodedRuns,
    Proof,
    undecoded_folder,
)
from stages.lib.declare.errors import UserError, listing
from stages.lib.step.console import say, warn
from stages.lib.step.files import read_json
from stages.lib.step.isolated import isolated
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays
from stages.targets.litert.ports import MODEL, file_inputs, results_of
from stages.targets.litert.predictor import LitertPredictor
from stages.targets.litert.runs import record_run, replaying
from stages.targets.litert.settings import LitertSettings

_PARTITION = re.compile(
    r"not supported by GPU delegate:\n(.*?)^(No|\d+) operations will run on the GPU(.*?)$", re.MULTILINE | re.DOTALL
)
_LEAVE_OUT = "Leave the operators at fault out with a `cut`, or remove `gpu` from `runs_on` and run it on the CPU."
_NEEDS_32_BITS = (
    "It is right if the GPU computes in 32 bits, so set `precision: fp32`, and have your application ask for that."
)


def main(job: Job) -> None:
    settings, proof, folder = LitertSettings.of(job), Proof.load(job.work), job.out_folder(job.artifact_folder)
    network = undecoded_folder(job) if settings.nms else folder
    if settings.precision != "int8":
        on_cpu = LitertPredictor(network, read_json(network / "provenance.json"))
        inputs = proof.inputs[:FLOAT_SAMPLES]
        proof = replace(proof, inputs=inputs, expected=[*map(on_cpu.predict, inputs)])
    # 32 bits show a wrong operator most sharply. An application gets 16 unless it asks for more.
    trials = {"fp32": {32: SAME}, "fp16": {32: SAME, 16: HALF}, "int8": dict.fromkeys((32, 16), AS_SIMULATED)}
    for bits, standard in trials[settings.precision].items():
        label, (results, log) = f"{MODEL} on the GPU in {bits} bits", _on_gpu(network, proof.inputs, bits)
        advice = _NEEDS_32_BITS if bits == 16 else _LEAVE_OUT
        proof.require(label, replaying(results), standard, advice, source="the CPU")
        if settings.nms:
            results, log = _on_gpu(folder, proof.inputs, bits)
            DecodedRuns(job.work).add(label, results, is_rounded=bits == 16)

    share, left = _coverage(log, _widenings(folder / MODEL))
    metrics: dict[str, Any] = {"gpu_share": share}
    say(f"{job.name}: the GPU accelerator gives the CPU's answers, and takes {share:g}% of the operators")
    if share < 100:
        metrics["gpu_warning"] = (
            f"The GPU accelerator takes only {share:g}% of the operators. It refuses {listing(left, 6, '; ')}. "
            "The CPU runs those, and all that they part from the largest piece of the graph."
        )
        warn(f"{job.name}: {metrics['gpu_warning']}")
    record_run(folder, "gpu", {"cpu_operators": left, "metrics": metrics})


def _on_gpu(folder: Path, samples: Sequence[Arrays], bits: int) -> tuple[list[Arrays], str]:
    driver = next(Path(sys.prefix, "share/vulkan/icd.d").glob("lvp_icd*.json"))
    provenance = read_json(folder / "provenance.json")
    outcome = isolated(run, folder / MODEL, provenance, samples, bits, VK_DRIVER_FILES=str(driver))
    # If the accelerator cannot start or cannot compile, LiteRT runs the whole file on the CPU.
    if outcome.result is None or not (outcome.result[1] or _PARTITION.search(outcome.log)):
        errors = re.findall(r"^(?:ERROR|E\d{4}[^\]]*\]|\w*Error):? (.+)", outcome.log, re.MULTILINE)
        reason = listing(dict.fromkeys(errors), 3, "; ") or "it crashes"
        raise UserError(f"LiteRT's GPU accelerator cannot run {MODEL}: {reason}. Nothing was built. {_LEAVE_OUT}")
    return outcome.result[0], outcome.log


def run(path: Path, provenance: Mapping[str, Any], samples: Sequence[Arrays], bits: int) -> tuple[list[Arrays], bool]:
    """Also gives whether it compiles with no CPU, since `is_fully_accelerated` says so for any file."""
    ctypes.CDLL(str(Path(sys.prefix, "lib/libvulkan.so.1")))

    def compiled(accelerators: Any) -> Any:
        options = Options(hardware_accelerators=accelerators, gpu_options=GpuOptions(enforce_f32=bits == 32))
        return CompiledModel.from_file(str(path), options=options)

    try:
        model, is_whole = compiled(HardwareAccelerator.GPU), True
    except RuntimeError:
        model, is_whole = compiled(HardwareAccelerator.GPU | HardwareAccelerator.CPU), False
    results = []
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    for sample in samples:
        # As bytes, since a buffer takes only a few types.
        for buffer, array in zip(inputs, file_inputs(sample, provenance), strict=True):
            buffer.write(array.ravel().view(np.int8))
        model.run_by_index(0, inputs, outputs)
        results.append(results_of(map(_read, outputs, provenance["tensors"]["outputs"]), provenance))
    return results, is_whole


def _read(buffer: Any, port: Mapping[str, Any]) -> np.ndarray:
    size = math.prod(port["shape"]) * np.dtype(port["dtype"]).itemsize
    return np.array(buffer.read(size, np.int8)).view(port["dtype"]).reshape(port["shape"])


def _widenings(path: Path) -> int:
    """How many operators only widen fp16 weights. The log counts them all as the CPU's, wherever their layers run."""
    graph = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0).subgraphs[0]
    first_inputs = (graph.tensors[operator.inputs[0]] for operator in graph.operators)
    return sum(each.type == schema.TensorType.FLOAT16 and each.buffer > 0 for each in first_inputs)


def _coverage(log: str, widenings: int) -> tuple[float, list[str]]:
    """The percentage of operators on the GPU, rounded down, and those that it refuses, each with its reason."""
    if (found := _PARTITION.search(log)) is None:
        return 100.0, []
    on_gpu, on_cpu = int(found[2].replace("No", "0")), int(re.findall(r"\d+", found[3])[0]) - widenings
    # A widening has no reason, and a custom operator has its name for one.
    lines = re.findall(r"^(?:CUSTOM )?(\w+): (.+?)\.?$", found[1], re.M)
    refused = [code if reason == code else f"{code} ({reason})" for code, reason in lines]
    return 1000 * on_gpu // (on_gpu + on_cpu) / 10, refused
