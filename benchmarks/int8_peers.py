"""Builds one peer's INT8 model: `PEER FLOAT.onnx FEEDS_FOLDER RESULT`. It also runs in NNCF's environment."""

import logging
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

os.environ.update(NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

Feeds = list[dict[str, np.ndarray]]


def advice(source: Path, feeds: Feeds, result: Path) -> None:
    from onnxruntime import quantization

    remaining = iter(feeds)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(remaining, None)

    with tempfile.TemporaryDirectory() as folder:
        ready = Path(folder, "ready.onnx")
        # Every shape is already fixed.
        quantization.quant_pre_process(source, ready, skip_symbolic_shape=True)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(ready, result, Reader(), per_channel=True, activation_type=unsigned)


def nncf_for_openvino(source: Path, feeds: Feeds, result: Path) -> None:
    """With the mixed preset, and for a model with attention, the setting for transformers."""
    import nncf
    import openvino

    model = openvino.Core().read_model(source)
    products = (node for node in model.get_ops() if node.get_type_name() == "MatMul")
    attends = any(
        all(each.get_node().get_type_name() != "Constant" for each in node.input_values()) for node in products
    )
    quantized = nncf.quantize(
        model,
        nncf.Dataset(feeds),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if attends else None,
    )
    openvino.save_model(quantized, result, compress_to_fp16=False)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    peer, model, samples, output = sys.argv[1:]
    arrays = [dict(np.load(path)) for path in sorted(Path(samples).iterdir())]
    {"advice": advice, "nncf": nncf_for_openvino}[peer](Path(model), arrays, Path(output))
