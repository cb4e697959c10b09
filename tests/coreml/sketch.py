"""Small graphs with many outputs, so that one conversion covers an op over its attributes."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from stages.lib.declare.preprocess import Preprocess
from stages.targets.coreml.handoff import Handoff
from stages.targets.coreml.naming import name_features
from stages.targets.coreml.settings import CoremlSettings
from stages.targets.coreml.stage_in import hand_over, rewrite
from tests.coreml.toolchains import call

SETTINGS = {
    "toolchain": "coreml",
    "precision": "fp32",
    "keep_fp32": "auto",
    "compress": "none",
    "deployment_target": "iOS17",
}


class Sketch:
    def __init__(self, opset=18):
        self.opset, self.random = opset, np.random.default_rng(0)
        self.nodes, self.weights, self.feeds, self.labels, self.shapes = [], [], {}, {}, {}

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def input(self, *shape, values=None):
        name = f"in{len(self.feeds)}"
        self.feeds[name] = self.normal(*shape) if values is None else np.asarray(values)
        return name

    def __call__(self, op_type, *inputs, count=1, **attributes):
        """An input is a tensor's name, None, an array, a list of int64, or a float32."""
        names = [each or "" if each is None or isinstance(each, str) else self._weight(each) for each in inputs]
        outputs = [f"t{len(self.nodes)}_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, f"{op_type}_{len(self.nodes)}", **attributes))
        return outputs if count > 1 else outputs[0]

    def out(self, op_type, *inputs, **attributes):
        results = self(op_type, *inputs, **attributes)
        for name in [results] if isinstance(results, str) else results:
            self.labels[name] = f"{op_type} {attributes} of {[each for each in inputs if np.size(each) < 9]}"
        return results

    def shaped(self, name, like):
        """For an op that ONNX infers no shape for."""
        self.shapes[name] = self.feeds[like].shape

    def proto(self):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feeds.items()
        ]
        outputs = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, self.shapes[name])
            if name in self.shapes
            else helper.make_empty_tensor_value_info(name)
            for name in self.labels
        ]
        graph = helper.make_graph(self.nodes, "sketch", inputs, outputs, self.weights)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", self.opset)])
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)

    def expected(self):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(self.proto().SerializeToString(), options)
        return dict(zip(self.labels, session.run(None, self.feeds), strict=True))

    def adapted(self, toolchain="coreml"):
        body = ir.from_proto(self.proto())
        features = name_features(body.graph, {})
        settings = CoremlSettings(model="m", toolchain=toolchain)
        return body, rewrite(body, body.graph, features, Preprocess(), settings), features

    def stage(self, folder, toolchain="coreml", synthetic=False):
        """What the first step of the `coreml` stage leaves for the second."""
        folder.mkdir(parents=True, exist_ok=True)
        body, adapted, features = self.adapted(toolchain)
        samples = [(self.feeds, features.feed(self.feeds))]
        hand_over(Handoff(folder), body, adapted, features, samples, Preprocess(), synthetic)

    def convert(self, folder, synthetic=False, **settings):
        settings = SETTINGS | settings
        self.stage(folder, settings["toolchain"], synthetic)
        return call("convert", folder, settings, toolchain=settings["toolchain"])

    def assert_same(self, actual, tolerance=1e-4):
        wrong = [
            self.labels[name]
            for name, expected in self.expected().items()
            if actual[name].size != expected.size
            or not np.allclose(actual[name].reshape(expected.shape), expected, rtol=tolerance, atol=tolerance)
        ]
        assert not wrong, "\n".join(wrong)

    def _weight(self, value):
        if not isinstance(value, np.ndarray | np.generic):
            value = np.array(value, np.int64 if isinstance(value, list) else np.float32)
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name
