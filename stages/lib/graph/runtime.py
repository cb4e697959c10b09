"""ONNX Runtime sessions, on one thread unless asked, so that results do not depend on the core count."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from stages.lib.graph import io
from stages.lib.graph.builder import extract
from stages.lib.graph.session import BaseSession, RuntimeRefusal, create_session, session_options
from stages.lib.step.predictor import Arrays

__all__ = ["Arrays", "Runner", "RuntimeRefusal", "Session"]

Runner = Callable[[Arrays], Arrays]


class Session(BaseSession):
    """`optimize=False` keeps results closest across CPUs. `fetch` names tensors to return in place of the outputs."""

    def __init__(
        self,
        model: ir.Model | Path,
        *,
        optimize: bool = True,
        fetch: Sequence[str] | None = None,
        threads: int = 1,
        profile: Path | None = None,
        arena: bool = True,
        exact_sums: bool = False,
    ) -> None:
        options = session_options(threads)
        # The memory pattern takes one large block for each run, which fragments the arena when tensors are fetched.
        options.enable_mem_pattern = fetch is None
        # An arena keeps its memory between runs, which is quicker, but adds up over sessions that take turns.
        options.enable_cpu_mem_arena = arena
        if exact_sums:
            options.add_session_config_entry("session.x64quantprecision", "1")
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile)
        label = str(model) if isinstance(model, Path) else "the model"
        super().__init__(label, lambda: _open(model, fetch, options))


def _open(model: ir.Model | Path, fetch: Sequence[str] | None, options: ort.SessionOptions) -> ort.InferenceSession:
    if isinstance(model, Path):
        if fetch is None and not io.external_files(model):
            return create_session(str(model), options)
        model = io.load(model)
    values = {} if fetch is None else ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    if not io.is_large(model):
        proto = ir.to_proto(model)
        if fetch is not None:
            proto.graph.value_info.extend(proto.graph.output)
            del proto.graph.output[:]
            proto.graph.output.extend(ir.serde.serialize_value(values[name]) for name in dict.fromkeys(fetch))
        return create_session(proto.SerializeToString(), options)
    if fetch is not None:
        model = extract(model, set(model.graph), model.graph.inputs, [values[name] for name in dict.fromkeys(fetch)])
    with tempfile.TemporaryDirectory() as folder:
        io.save(model, Path(folder, "model.onnx"))
        return create_session(str(Path(folder, "model.onnx")), options)
