"""Runs a graph in ONNX Runtime, on one thread unless asked, so that results do not depend on the core count.

Its inner tensors are fetched a segment at a time, so that they need not all be in memory at once.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from stages.lib.graph import io
from stages.lib.graph.builder import extract
from stages.lib.graph.nodes import ancestors, elements, name_of, reads
from stages.lib.graph.session import BaseSession, RuntimeRefusal, create_session, session_options
from stages.lib.step.parallel import workers_within_budget
from stages.lib.step.predictor import Arrays

__all__ = ["Arrays", "Runner", "RuntimeRefusal", "Session"]

Runner = Callable[[Arrays], Arrays]
SEGMENT_BYTES = 280_000_000
# Besides the fetched tensors, a run holds one kernel's input and result, and the caller holds a copy or two.
_WORKING_TENSORS = 4
# A stage holds the source, the rewritten graph, rounded weights and their samples, beside what its workers need.
_COPIES_OF_WEIGHTS = 5
_LENT_VALUES = 1 << 14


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
        self._lent = {} if optimize or isinstance(model, Path) or io.is_large(model) else _heavy_weights(model)
        super().__init__(label, lambda: _open(model, fetch, options, self._lent))
        self.inputs = [name for name in self.inputs if name not in self._lent]

    def feeds(self, values: Mapping[str, np.ndarray]) -> Arrays:
        return super().feeds(values) | self._lent


def _heavy_weights(model: ir.Model) -> Arrays:
    """A session holds copies of its weights. With no optimizer to need them, they can be inputs of each run."""
    if io.weight_bytes(model) <= io.HEAVY_BYTES:
        return {}
    stored = ((name, value.const_value) for name, value in model.graph.initializers.items() if value.uses())
    return {
        name: tensor.numpy()
        for name, tensor in stored
        if tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size >= _LENT_VALUES
    }


def _without(model: ir.Model, lent: Arrays) -> onnx.ModelProto:
    graph = model.graph
    kept = [value for name, value in graph.initializers.items() if name not in lent]
    inputs = [value for value in graph.inputs if value.name not in lent]
    inputs += [ir.val(name, ir.DataType.FLOAT, array.shape) for name, array in lent.items()]
    view = ir.GraphView(inputs, graph.outputs, nodes=graph, initializers=kept, opset_imports=model.opset_imports)
    return ir.to_proto(ir.Model(view, ir_version=model.ir_version, functions=list(model.functions.values())))  # type: ignore[arg-type]


def _open(
    model: ir.Model | Path, fetch: Sequence[str] | None, options: ort.SessionOptions, lent: Arrays
) -> ort.InferenceSession:
    if isinstance(model, Path):
        if fetch is None and not io.external_files(model):
            return create_session(str(model), options)
        model = io.load(model)
    values = {} if fetch is None else ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    if not io.is_large(model):
        proto = _without(model, lent) if lent else ir.to_proto(model)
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


def size_in_bytes(value: ir.Value) -> int:
    """The tensor's size as float32, at the size of the samples."""
    return 4 * elements(value)


@dataclass(frozen=True)
class _Segment:
    nodes: list[ir.Node]
    session: Session
    passed_on: list[str]
    """The tensors that later segments read."""


class Fetcher:
    """Runs only the nodes that the named tensors need, with unoptimized kernels, which agree best across CPUs."""

    def __init__(self, model: ir.Model, names: Iterable[str]) -> None:
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self._names = dict.fromkeys(names)
        wanted = {values[name] for name in self._names}
        needed = ancestors(wanted)
        nodes = [node for node in model.graph if node in needed]
        self._inputs = [name_of(value) for value in model.graph.inputs if value in wanted]
        runs = _split(nodes, wanted)
        self._segments = []
        for index, run in enumerate(runs):
            later = [node for other in runs[index + 1 :] for node in other]
            passed_on = _inputs_of(later)
            outputs = [value for node in run for value in node.outputs if value in wanted or value in passed_on]
            part = extract(model, run, list(_inputs_of(run)), outputs)
            session = Session(part, optimize=False, fetch=[*map(name_of, outputs)], arena=len(runs) == 1)
            self._segments.append(_Segment(run, session, [*map(name_of, passed_on)]))
        sizes = [size_in_bytes(value) for node in nodes for value in (*reads(node), *node.outputs)]
        fetched = min(sum(map(size_in_bytes, wanted)), SEGMENT_BYTES)
        each = fetched + _WORKING_TENSORS * max(sizes, default=0)
        self.workers = workers_within_budget(each, held=_COPIES_OF_WEIGHTS * io.weight_bytes(model))
        """How many samples may run at once."""

    def batches(self, feeds: Arrays) -> Iterator[Arrays]:
        """The named tensors, some at a time. Each batch is emptied when the next is asked for."""
        yield {name: feeds[name] for name in self._inputs}
        live = dict(feeds)
        for segment in self._segments:
            live |= (results := segment.session.run(live))
            live = {name: live[name] for name in segment.passed_on if name in live}
            results = {name: array for name, array in results.items() if name in self._names}
            yield results
            results.clear()

    def backwards(self, feeds: Arrays) -> Iterator[tuple[list[ir.Node], Arrays]]:
        """Each segment's nodes with the tensors that they read and write, last first. Earlier ones are run again."""
        for end in reversed(range(len(self._segments))):
            live = dict(feeds)
            for segment in self._segments[:end]:
                live |= segment.session.run(live)
                live = {name: live[name] for name in segment.passed_on if name in live}
            live |= self._segments[end].session.run(live)
            yield self._segments[end].nodes, live
            live.clear()


def _split(nodes: Sequence[ir.Node], wanted: set[ir.Value]) -> list[list[ir.Node]]:
    runs: list[list[ir.Node]] = []
    held = 0
    for position, node in enumerate(nodes):
        size = sum(size_in_bytes(value) for value in node.outputs if value in wanted)
        full = held > 0 and size > 0 and held + size > SEGMENT_BYTES
        # An input of a graph needs a type.
        if not runs or (full and all(value.type is not None for value in _inputs_of(nodes[position:]))):
            runs.append([])
            held = 0
        runs[-1].append(node)
        held += size
    return runs


def _inputs_of(nodes: Sequence[ir.Node]) -> dict[ir.Value, None]:
    own = {value for node in nodes for value in node.outputs}
    return dict.fromkeys(v for node in nodes for v in reads(node) if v not in own and not v.is_initializer())
