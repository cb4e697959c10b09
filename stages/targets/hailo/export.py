"""hailo-parse, in the onnx toolchain: finds the body's ends, checks it, and writes the graph as the SDK can read it."""

import numpy as np
import onnx
import onnx_ir as ir

from stages.lib.core.console import warn
from stages.lib.core.errors import UserError
from stages.lib.core.files import write_json
from stages.lib.core.job import Job, run
from stages.lib.graph import io
from stages.lib.graph.boundary import SELECTING
from stages.lib.graph.builder import Editor
from stages.lib.graph.cut import Parts, cut_model
from stages.lib.graph.interface import Interface
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.probes import probe_feeds
from stages.lib.graph.proof import prove_same
from stages.lib.graph.runtime import Session
from stages.lib.graph.walk import name_of
from stages.lib.rewrite.passes import run_passes, tidy
from stages.targets.hailo.folders import parse_folder
from stages.targets.hailo.network import End
from stages.targets.hailo.older_forms import use_older_forms
from stages.targets.hailo.preflight import preflight
from stages.targets.hailo.settings import HailoSettings

# The newest that the SDK's own ONNX Runtime loads.
NEWEST_LOADABLE_OPSET = 21


def main(job: Job) -> None:
    prepared = Prepared.load(job.graph_folder)
    parts = cut_model(prepared, HailoSettings.of(job).cut)
    errors, warnings = preflight(parts.body, parts.body.graph, job.steps[-1]["toolchain"]["name"])
    if errors:
        raise UserError("Hailo's compiler cannot take this graph:" + "".join(f"\n  {error}" for error in errors))
    for warning in warnings:
        warn(warning)

    values = parts.chain(optimize=False).before(probe_feeds(prepared.interface))
    values |= Session(parts.body, optimize=False).run(values)
    body = {"starts": _starts(parts, prepared, values), "ends": _ends(parts, values)}
    for side, ends in body.items():
        for index, end in enumerate(ends):
            np.save(job.work / f"probe-{side}-{index}.npy", values[end["tensor"]])
    write_json(job.work / "body.json", {**body, "cut": parts.describe()})
    io.save(_as_the_sdk_reads_it(prepared), job.work / "model.onnx")
    parts.save_ends(job.out_folder(parse_folder(job)))


def _starts(parts: Parts, prepared: Prepared, values: dict[str, np.ndarray]) -> list[End]:
    """The SDK knows an input of the graph by its own name, and a tensor inside it by each node that reads it."""
    sources = {spec["name"] for spec in prepared.interface["inputs"]}
    starts = []
    for value in parts.body.graph.inputs:
        tensor, readers = name_of(value), value.consumers()
        if values[tensor].ndim < 2:
            raise UserError(
                f"the body reads {tensor!r}, of shape {list(values[tensor].shape)}, and the chip takes only inputs "
                "with a batch and channels. Cut before it is used, or export the model with it as a constant."
            )
        # A graph that takes NHWC transposes it for its first convolution, and the SDK drops that node.
        channels_last = _is_nhwc(prepared, tensor) or all(node.op_type == "Transpose" for node in readers)
        for node in [tensor] if tensor in sources else [name_of(reader) for reader in readers]:
            starts.append(_end(node, tensor, values[tensor], channels_last=channels_last))
    return starts


def _is_nhwc(prepared: Prepared, tensor: str) -> bool:
    return any((image["name"], image["layout"]) == (tensor, "nhwc") for image in prepared.interface["images"])


def _ends(parts: Parts, values: dict[str, np.ndarray]) -> list[End]:
    ends = []
    for value in parts.body.graph.outputs:
        if (node := value.producer()) is None:
            raise UserError(f"the output {value.name!r} is computed by no node. Name the others in `cut.outputs`.")
        ends.append(_end(name_of(node), name_of(value), values[name_of(value)], op=node.op_type))
    return ends


def _end(node: str, tensor: str, array: np.ndarray, channels_last: bool = False, op: str | None = None) -> End:
    shape, dtype = list(array.shape), array.dtype.name
    return End(node=node, tensor=tensor, shape=shape, dtype=dtype, channels_last=channels_last, op=op)


def _as_the_sdk_reads_it(prepared: Prepared) -> ir.Model:
    """The whole graph, since the Hailo-ONNX is made from it, in versions and forms that the SDK's old onnx knows."""
    model = prepared.model.clone()
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    if model.opset_imports[""] > NEWEST_LOADABLE_OPSET:
        model = _with_older_opset(model, prepared.interface)
    if run_passes(Editor(model), [use_older_forms, tidy]):
        before, after = (Session(version, optimize=False).run for version in (prepared.model, model))
        ranks_rows = any(node.op_type in SELECTING for node in model.graph)
        prove_same(before, after, prepared.interface, "Rewriting the graph for Hailo's parser", any_order=ranks_rows)
    model.ir_version = io.lowest_ir_version(model)
    return model


def _with_older_opset(model: ir.Model, interface: Interface) -> ir.Model:
    opset = model.opset_imports[""]
    try:
        older = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), NEWEST_LOADABLE_OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise UserError(
            f"Hailo's compiler cannot load opset {opset}, and the model does not convert to {NEWEST_LOADABLE_OPSET} "
            f"({str(error).rpartition(': ')[2].strip()}). Export it again with opset 17."
        ) from None
    before, after = (Session(version, optimize=False).run for version in (model, older))
    prove_same(before, after, interface, f"Lowering the opset from {opset}")
    return older


if __name__ == "__main__":
    run(main)
