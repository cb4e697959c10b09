"""Runs an ONNX file, alone or between the ends of a cut. It needs only numpy and ONNX Runtime, as a device has."""

import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

import stages
from stages.lib.declare.errors import UserError
from stages.lib.step.predictor import Arrays, Decoded, Predictor

_RUNTIME_ERRORS = (
    native.Fail,
    native.InvalidArgument,
    native.InvalidGraph,
    native.InvalidProtobuf,
    native.NoSuchFile,
    native.NotImplemented,
    native.RuntimeException,
    RuntimeError,
)

if stages.OWN_PROCESS:
    # Failures arrive as exceptions, so the runtime's log would only repeat them.
    ort.set_default_logger_severity(4)


class RuntimeRefusal(UserError):
    """ONNX Runtime could not load or run a model."""


class BaseSession:
    """`label` names the model in messages."""

    def __init__(self, label: str, load: Callable[[], ort.InferenceSession]) -> None:
        self._label = label
        try:
            self.ort = load()
        except _RUNTIME_ERRORS as error:
            raise self._refusal("load", error) from None
        self.inputs: list[str] = [value.name for value in self.ort.get_inputs()]
        self.outputs: list[str] = [value.name for value in self.ort.get_outputs()]

    def run(self, values: Mapping[str, np.ndarray]) -> Arrays:
        """Takes the inputs that it needs from `values`. Safe to call from several threads."""
        try:
            results = self.ort.run(self.outputs, self.feeds(values))
        except _RUNTIME_ERRORS as error:
            raise self._refusal("run", error) from None
        return dict(zip(self.outputs, results, strict=True))

    def feeds(self, values: Mapping[str, np.ndarray]) -> Arrays:
        return {name: values[name] for name in self.inputs}

    def _refusal(self, action: str, error: Exception) -> Exception:
        if re.search(r"bad_alloc|Failed to allocate memory", str(error)):
            return MemoryError()
        text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", str(error))
        text = re.sub(r"/onnxruntime_src/\S+ [^()]*\((?:[^()]|\([^()]*\))*\)( const)?( \[with .*?\])? ?", "", text)
        return RuntimeRefusal(f"ONNX Runtime {ort.__version__} cannot {action} {self._label}: {' '.join(text.split())}")


class FileSession(BaseSession):
    def __init__(self, path: Path, threads: int = 1) -> None:
        super().__init__(str(path), lambda: _open_file(path, session_options(threads)))


class OnnxPredictor(Predictor):
    """For the targets whose artifact is a model.onnx."""

    files = ("model.onnx",)
    thread_safe = True

    def __init__(self, folder: Path, provenance: Mapping[str, Any], threads: int = 1) -> None:
        super().__init__(folder, provenance, threads)
        self._session = FileSession(folder / "model.onnx", threads)

    def predict(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return self.results_in(self._session.run(inputs))


def session_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    return options


def create_session(source: str | bytes, options: ort.SessionOptions) -> ort.InferenceSession:
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def _open_file(path: Path, options: ort.SessionOptions) -> ort.InferenceSession:
    try:
        return create_session(str(path), options)
    except _RUNTIME_ERRORS:
        if not any(file.is_symlink() or file.stat().st_nlink > 1 for file in path.parent.rglob("*") if file.is_file()):
            raise
    # ONNX Runtime refuses weights in a file that is a link, which is what DVC's cache can make of it.
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(path.parent, Path(folder, "model"), copy_function=shutil.copyfile)
        return create_session(str(copy / path.name), options)


@dataclass(frozen=True)
class Chain:
    """Runs head.onnx before a body, and tail.onnx after it."""

    head: BaseSession | None = None
    tail: BaseSession | None = None

    @classmethod
    def load(cls, folder: Path, threads: int = 1) -> "Chain":
        paths = folder / "head.onnx", folder / "tail.onnx"
        return cls(*(FileSession(path, threads) if path.exists() else None for path in paths))

    def before(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        """Runs the head. Returns the source's inputs together with the body's."""
        return {**feeds, **(self.head.run(feeds) if self.head else {})}

    def after(self, values: Mapping[str, np.ndarray], body_outputs: Mapping[str, np.ndarray]) -> Arrays:
        """Runs the tail to get the source's outputs. Results that the body has decoded itself skip it."""
        if isinstance(body_outputs, Decoded):
            return body_outputs
        return self.tail.run({**values, **body_outputs}) if self.tail else dict(body_outputs)

    def run(self, body: BaseSession, feeds: Mapping[str, np.ndarray]) -> Arrays:
        values = self.before(feeds)
        return self.after(values, body.run(values))
