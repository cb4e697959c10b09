"""Builds a peer's INT8 model from edgekiln's float file, by the route that the peer's own docs advise.

Each advises leaving a decoder in float, and so is told the names of the nodes that follow the network.
"""

import importlib
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
from onnxruntime import quantization

from benchmarks.common import machine
from stages.lib.declare.plugins import target_module
from stages.lib.step.files import read_json
from stages.lib.step.predictor import Arrays

os.environ.update(NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

TITLES = {"quantize": "ORT's advice", "litert": "ai-edge-quantizer", "openvino": "NNCF"}


def advice(source: Path, feeds: list[Arrays], decoder: Collection[str], result: Path) -> None:
    """Pre-processing, then QDQ with unsigned activations and a scale for each channel of the weights."""
    remaining = iter(feeds)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Arrays | None:
            return next(remaining, None)

    with tempfile.TemporaryDirectory() as folder:
        ready = Path(folder, "ready.onnx")
        # Every shape is already fixed.
        quantization.quant_pre_process(source / "model.onnx", ready, skip_symbolic_shape=True)
        settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(ready, result / "model.onnx", Reader(), nodes_to_exclude=[*decoder], **settings)


def ai_edge_quantizer(source: Path, feeds: list[Arrays], decoder: Collection[str], result: Path) -> None:
    """Its static INT8 recipe, behind float inputs and outputs as in edgekiln's file."""
    peer, recipe = (importlib.import_module(f"ai_edge_quantizer{part}") for part in ("", ".recipe"))
    quantizer = peer.Quantizer(str(source / "model.tflite"), recipe.static_wi8_ai8())
    ports = read_json(source / "provenance.json")["tensors"]
    for end in ("INPUT", "OUTPUT"):
        quantizer.update_quantization_recipe(".*", end, algorithm_key="no_quantize")
    if decoder:
        # It matches the names of an operator's results.
        names = "|".join(map(re.escape, [*decoder, *(port["name"] for port in ports["outputs"])]))
        quantizer.update_quantization_recipe(f"^({names})(;|$)", "*", algorithm_key="no_quantize")
    data = [
        {
            port["name"]: np.array(each[port["name"]].transpose(port["axes"]), port["dtype"], order="C")
            for port in ports["inputs"]
        }
        for each in feeds
    ]
    ranges = quantizer.calibrate({"serving_default": data}, num_threads=1)
    quantizer.quantize(ranges).export_model(str(result / "model.tflite"), overwrite=True)


def nncf(source: Path, feeds: list[Arrays], decoder: Collection[str], result: Path) -> None:
    """The mixed preset and, for a model with attention, the setting for transformers. It starts from the IR.

    On a CPU without VNNI, its docs advise 7-bit weights against overflow.
    """
    openvino, peer = target_module("openvino", "predictor").openvino, importlib.import_module("nncf")
    model = openvino.Core().read_model(source / "model.xml")
    attends = {"MatMul", "Softmax", "TopK"} <= {node.get_type_name() for node in model.get_ops()}
    quantized = peer.quantize(
        model,
        peer.Dataset(feeds),
        preset=peer.QuantizationPreset.MIXED,
        subset_size=len(feeds),
        model_type=peer.ModelType.TRANSFORMER if attends else None,
        ignored_scope=peer.IgnoredScope(names=[*decoder], validate=False),
        advanced_parameters=peer.AdvancedQuantizationParameters(
            overflow_fix=None if "VNNI" in machine() else peer.OverflowFix.ENABLE
        ),
    )
    openvino.save_model(quantized, result / "model.xml", compress_to_fp16=False)


def build_peer(section: str, source: Path, feeds: list[Arrays], decoder: Collection[str], result: Path) -> None:
    logging.disable(logging.WARNING)
    result.mkdir(parents=True, exist_ok=True)
    shutil.copy(source / "provenance.json", result)
    {"quantize": advice, "litert": ai_edge_quantizer, "openvino": nncf}[section](source, feeds, decoder, result)
