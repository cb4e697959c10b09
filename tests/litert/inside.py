"""Runs inside the litert toolchain."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from stages.targets.litert import save
from stages.targets.litert.predictor import LitertPredictor

CODES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def run(program, samples, xnnpack=True):
    with tempfile.TemporaryDirectory() as folder:
        predictor = save.save(program, Path(folder), LitertPredictor if xnnpack else save.WithoutXnnpack)
        return [predictor.predict(sample) for sample in samples]


def outside_xnnpack(program):
    with tempfile.TemporaryDirectory() as folder:
        return save.save(program, Path(folder)).outside_xnnpack()


def save_with_a_faulty_delegate(job):
    """As if XNNPACK doubled every result."""
    predict = LitertPredictor.predict

    def faulty(self, inputs):
        factor = 1 if isinstance(self, save.WithoutXnnpack) else 2
        return {name: factor * array for name, array in predict(self, inputs).items()}

    with mock.patch.object(LitertPredictor, "predict", faulty):
        save.main(job)


def read(path):
    """What an app sees of a file, with none of edgekiln's records."""
    content = Path(path).read_bytes()
    model = schema.ModelT.InitFromPackedBuf(content)
    (graph,) = model.subgraphs
    codes = [model.operatorCodes[operator.opcodeIndex] for operator in graph.operators]
    start = np.frombuffer(content, np.uint8).ctypes.data
    facts = {
        "operators": [(code.customCode or b"").decode() or CODES[code.builtinCode] for code in codes],
        "versions": {(CODES[code.builtinCode], code.version) for code in codes},
        "records": {each.name.decode(): model.buffers[each.buffer].data.tobytes() for each in model.metadata},
        "types": {tensor.type for tensor in graph.tensors},
        "offsets": [buffer.data.ctypes.data - start for buffer in model.buffers if buffer.data is not None],
    }
    if "ethos-u" not in facts["operators"]:
        interpreter = Interpreter(model_content=content)
        for side, details in (
            ("inputs", interpreter.get_input_details()),
            ("outputs", interpreter.get_output_details()),
        ):
            facts[side] = [(each["name"], each["shape"].tolist(), each["dtype"].__name__) for each in details]
        facts["signatures"] = interpreter.get_signature_list()
    return facts


def corrupt_weights(path):
    """Reverses the bytes of the largest constant."""
    content = bytearray(Path(path).read_bytes())
    buffers = [each.data for each in schema.ModelT.InitFromPackedBuf(bytes(content)).buffers if each.data is not None]
    largest = max(buffers, key=len).tobytes()
    Path(path).write_bytes(content.replace(largest, largest[::-1]))


def file_of(program):
    with tempfile.TemporaryDirectory() as folder:
        save.save(program, Path(folder))
        return Path(folder, "model.tflite").read_bytes()
