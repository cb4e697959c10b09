"""Quantizes a float artifact with the runtime's own tool, in the peers' environment: `SECTION FLOAT FEEDS RESULT`."""

import logging
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.scoring.store import SampleStore
from stages.lib.step.files import read_json
from stages.lib.step.predictor import Arrays

os.environ["NNCF_CI"] = "1"


def ai_edge_quantizer(source: Path, feeds: list[Arrays], result: Path) -> None:
    """Its static INT8 recipe, behind float inputs and outputs as in edgekiln's file."""
    from ai_edge_quantizer import Quantizer, recipe

    quantizer = Quantizer(str(source / "model.tflite"), recipe.static_wi8_ai8())
    for end in ("INPUT", "OUTPUT"):
        quantizer.update_quantization_recipe(".*", end, algorithm_key="no_quantize")
    ports = read_json(source / "provenance.json")["tensors"]["inputs"]
    data = [{port["name"]: _stored(each[port["name"]], port) for port in ports} for each in feeds]
    ranges = quantizer.calibrate({"serving_default": data}, num_threads=1)
    quantizer.quantize(ranges).export_model(str(result / "model.tflite"), overwrite=True)


def _stored(array: np.ndarray, port: dict[str, Any]) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(port["axes"]), port["dtype"])


def nncf_mixed(source: Path, feeds: list[Arrays], result: Path) -> None:
    """The mixed preset and, for a DETR, the setting for transformers."""
    from stages.targets.openvino.predictor import openvino  # isort: skip (it turns telemetry off)
    import nncf

    model = openvino.Core().read_model(source / "model.xml")
    kinds = {node.get_type_name() for node in model.get_ops()}
    kind = nncf.ModelType.TRANSFORMER if {"MatMul", "Softmax", "TopK"} <= kinds else None
    preset = nncf.QuantizationPreset.MIXED
    quantized = nncf.quantize(model, nncf.Dataset(feeds), preset=preset, subset_size=len(feeds), model_type=kind)
    openvino.save_model(quantized, result / "model.xml", compress_to_fp16=False)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    source, samples, result = map(Path, sys.argv[2:])
    result.mkdir(exist_ok=True)
    shutil.copy(source / "provenance.json", result)
    store = SampleStore(samples)
    peer = {"litert": ai_edge_quantizer, "openvino": nncf_mixed}[sys.argv[1]]
    peer(source, [store.read("inputs", index) for index in store.indices("inputs")], result)
