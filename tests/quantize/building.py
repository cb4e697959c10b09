"""Quantizes a generated model, in memory or in a project."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from stages.lib.graph.calibrator import Calibrator
from stages.lib.graph.difference import Difference
from stages.lib.graph.runtime import Session
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.recipe import Recipe
from stages.targets.quantize import modes
from stages.targets.quantize.backend import ONNX_RUNTIME
from stages.targets.quantize.modes import build
from tests.support.models import prepared


class Noise(list):
    """Seeded samples for each input of a model, with what `Calibration` uses of `Samples`."""

    synthetic = False

    def __init__(self, model, count=8, seed=0):
        random = np.random.default_rng(seed)
        for _ in range(count):
            self.append({value.name: random.uniform(-1, 1, value.shape).astype("f4") for value in model.graph.inputs})
        self.entries = [{"path": f"{index}.npy"} for index in range(count)]

    def load(self, index):
        return SimpleNamespace(feeds=self[index])


def calibrated(source, count=8):
    samples = Noise(source, count)
    return Calibration(samples, lambda: Calibrator(source).gather(samples))


def quantized(proto, **settings):
    """The result, with the float model as `source` and the calibration samples as `samples`."""
    source = prepared(proto).model
    calibration = calibrated(source)
    result = build(source.clone(), Recipe(**settings), calibration)
    return SimpleNamespace(**vars(result), source=source, samples=calibration.samples)


def sqnr_db(source, model, samples, optimize=True):
    """Of the worst output, in a session with the default options."""
    exact, rounded, differences = Session(source), Session(model, optimize=optimize), {}
    for feeds in samples:
        results = rounded.run(feeds)
        for name, expected in exact.run(feeds).items():
            differences.setdefault(name, Difference()).add(expected, results[name])
    return min(difference.sqnr_db for difference in differences.values())


class ExactSession:
    """It makes the weights unsigned where the CPU's kernels saturate, and so gives the sums that VNNI does."""

    def __init__(self, model):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.x64quantprecision", "1")
        self._session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)

    def run(self, feeds):
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, feeds), strict=True))


def kernels(model, folder):
    """The operators that a stock ONNX Runtime runs, after its own fusions."""
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(folder / "optimized.onnx")
    ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return [node.op_type for node in ir.load(folder / "optimized.onnx").graph]


def build_targets(project, proto, samples=None, settings=None, **targets):
    """Runs the stages as far as `quantize`. `samples` are arrays for the one input; without them, images."""
    if samples is None:
        project.add_images("data/samples", 10)
    else:
        (project.root / "data/samples").mkdir(exist_ok=True)
        for index, array in enumerate(samples):
            np.save(project.root / f"data/samples/{index}.npy", np.asarray(array, "f4"))
    model = {"onnx": project.add_model("data/m.onnx", proto), "images": "data/samples", "holdout": "data/samples"}
    quantize = {name: {"model": "m"} | target for name, target in targets.items()}
    project.write_params({"models": {"m": model | (settings or {})}, "quantize": quantize})
    project.build(skip=("evaluate", "benchmark"))


def artifact(project, name):
    return project.root / "artifacts" / name / "model.onnx"


def precisions(project, name):
    return {row["node"]: row["precision"] for row in project.read_json(f"artifacts/{name}/layers.json")["layers"]}


def without_pass(monkeypatch, unwanted):
    finishing = [each for each in ONNX_RUNTIME.finishing if each is not unwanted]
    monkeypatch.setattr(modes, "ONNX_RUNTIME", replace(ONNX_RUNTIME, finishing=finishing))
