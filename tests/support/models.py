"""Tiny generated models."""

from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
from onnx import numpy_helper

from stages.lib.declare.preprocess import Preprocess
from stages.prepare.canonical import prepare
from stages.prepare.settings import PrepareSettings


def parse(text, opset=17, seed=0, **weights):
    """A model from ONNX's text form. A weight is an array, or a tuple for seeded random values of that shape."""
    domains = "".join(f', "{domain}": 1' for domain in ("local", "custom", "com.microsoft") if f"{domain}." in text)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}{domains}]>\n{text}')
    random = np.random.default_rng(seed)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = (random.standard_normal(value) / np.sqrt(np.prod(value[1:]) if value[1:] else 10)).astype("f4")
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def classifier(size=16, batch=1, classes=5, seed=0, opset=17):
    return parse(
        f"""classifier (float[{batch}, 3, {size}, {size}] image) => (float[{batch}, {classes}] logits) {{
            [conv1] a = Conv <pads = [1, 1, 1, 1]> (image, w1, b1)
            [relu1] b = Relu(a)
            [conv2] c = Conv <strides = [2, 2]> (b, w2, b2)
            [relu2] d = Relu(c)
            [pool] e = GlobalAveragePool(d)
            [flatten] f = Flatten(e)
            [fc] logits = Gemm <transB = 1> (f, w3, b3)
        }}""",
        opset=opset,
        seed=seed,
        w1=(8, 3, 3, 3),
        b1=(8,),
        w2=(16, 8, 3, 3),
        b2=(16,),
        w3=(classes, 16),
        b3=(classes,),
    )


def prepared(model, **settings):
    """The model as the `prepare` stage leaves it."""
    copy = ir.from_proto(onnx.ModelProto.FromString(model.SerializeToString()))
    return prepare(copy, replace(PrepareSettings.for_model(Preprocess(), {}), **settings), "model.onnx")
