"""ONNX Runtime sessions, on one thread unless asked, so that results do not depend on the core count."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as native

from stages.lib.core.errors import UserError
from stages.lib.graph import io

Arrays = dict[str, np.ndarray]

_RUNTIME_ERRORS = (
    native.Fail,
    native.InvalidArgument,
    native.InvalidGraph,
    native.InvalidProtobuf,
    native.NotImplemented,
    native.RuntimeException,
    RuntimeError,
)

# Failures arrive as exceptions, so the runtime's log would only repeat them.
ort.set_default_logger_severity(4)


class RuntimeRefusal(UserError):
    """ONNX Runtime could not load or run a model."""


class Session:
    """`optimize=False` keeps results closest across CPUs. `fetch` names tensors to return in place of the outputs."""

    def __init__(
        self,
        model: ir.Model | Path,
        *,
        optimize: bool = True,
        fetch: Sequence[str] | None = None,
        threads: int = 1,
        profile: Path | None = None,
    ) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.inter_op_num_threads = 1
        options.log_severity_level = 4
        # One block for a whole run, between fetched tensors of all sizes, fragments the arena.
        options.enable_mem_pattern = fetch is None
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile)

        self._label = str(model) if isinstance(model, Path) else "the model"
        try:
            self.ort = _open(model, fetch, options)
        except _RUNTIME_ERRORS as error:
            raise self._refusal("load", error) from None
        self.inputs: list[str] = [value.name for value in self.ort.get_inputs()]
        self.outputs: list[str] = [value.name for value in self.ort.get_outputs()]

    def run(self, values: Mapping[str, np.ndarray]) -> Arrays:
        """Takes the inputs that it needs from `values`. Safe to call from several threads."""
        try:
            results = self.ort.run(self.outputs, {name: values[name] for name in self.inputs})
        except _RUNTIME_ERRORS as error:
            raise self._refusal("run", error) from None
        return dict(zip(self.outputs, results, strict=True))

    def _refusal(self, action: str, error: Exception) -> Exception:
        if re.search(r"bad_alloc|Failed to allocate memory", str(error)):
            return MemoryError()
        text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", str(error))
        text = re.sub(r"/onnxruntime_src/\S+ [^()]*\((?:[^()]|\([^()]*\))*\)( const)?( \[with .*?\])? ?", "", text)
        return RuntimeRefusal(f"ONNX Runtime {ort.__version__} cannot {action} {self._label}: {' '.join(text.split())}")


def _open(model: ir.Model | Path, fetch: Sequence[str] | None, options: ort.SessionOptions) -> ort.InferenceSession:
    def create(source: str | bytes) -> ort.InferenceSession:
        return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=False)

    if isinstance(model, Path):
        if fetch is None and not io.external_files(model):
            return create(str(model))
        model = io.load(model)
    if fetch is not None:
        model = model.clone()
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        model.graph.outputs.clear()
        model.graph.outputs.extend(values[name] for name in dict.fromkeys(fetch))
    if not io.is_large(model):
        return create(ir.to_proto(model).SerializeToString())
    with tempfile.TemporaryDirectory() as folder:
        io.save(model, Path(folder, "model.onnx"))
        return create(str(Path(folder, "model.onnx")))
