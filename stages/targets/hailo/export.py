"""hailo-parse, in the onnx toolchain: finds the body's ends, checks it, and writes the graph as the SDK can read it."""

from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from stages.lib.convert.proof import UNCHANGED
from stages.lib.convert.reference import cut_model, probes, prove_graph, reference
from stages.lib.declare.errors import UserError
from stages.lib.graph import io
from stages.lib.graph.builder import Builder, Editor, Watch, set_attributes
from stages.lib.graph.cut import Parts
from stages.lib.graph.interface import probe_feeds
from stages.lib.graph.nodes import attribute, constant, dims, name_of, operand
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.runtime import Session
from stages.lib.rewrite.passes import Rule, each_node, run_passes, tidy
from stages.lib.step.console import warn
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.targets.hailo.folders import parse_folder
from stages.targets.hailo.network import End
from stages.targets.hailo.preflight import preflight
from stages.targets.hailo.settings import HailoSettings

# The newest that the SDK's own ONNX Runtime loads.
NEWEST_LOADABLE_OPSET = 21


def main(job: Job) -> None:
    prepared = Prepared.load(job.graph_folder)
    parts = cut_model(prepared, HailoSettings.of(job).cut)
    errors, warnings = preflight(parts.body, job.steps[-1]["toolchain"]["name"])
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
    replay = partial(_as_the_sdk_reads_it, prepared.model)
    io.save(replay(), job.work / "model.onnx")
    proof = reference(prepared.model, probes(prepared.interface))
    prove_graph(proof, "the graph for Hailo's parser", io.load(job.work / "model.onnx"), replay, UNCHANGED)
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


def _as_the_sdk_reads_it(whole: ir.Model, watch: Watch | None = None) -> ir.Model:
    """The whole graph, since the Hailo-ONNX is made from it, in versions and forms that the SDK's old onnx knows."""
    model = whole.clone()
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    model = run_passes(Editor(model, watch=watch), [use_older_opset, use_older_forms, tidy]).model
    model.ir_version = io.lowest_ir_version(model)
    return model


def use_older_opset(editor: Editor) -> None:
    if editor.opset <= NEWEST_LOADABLE_OPSET:
        return
    try:
        older = onnx.version_converter.convert_version(ir.to_proto(editor.model), NEWEST_LOADABLE_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise UserError(
            f"Hailo's compiler cannot load opset {editor.opset}, and the model does not convert to "
            f"{NEWEST_LOADABLE_OPSET} ({str(error).rpartition(': ')[2].strip()}). Export it again with opset 17."
        ) from None
    editor.take(ir.from_proto(older))


def _state_kernel_shape(node: ir.Node, build: Builder) -> None:
    weights = dims(node.inputs[1])
    if "kernel_shape" in node.attributes or weights is None:
        return
    set_attributes(node, kernel_shape=list(weights[2:]))


def _resize_by_scales(node: ir.Node, build: Builder) -> None:
    before, after = dims(node.inputs[0]), dims(node.outputs[0])
    by_sizes = operand(node, 3) is not None and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (before and after and by_sizes) or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return
    scales = np.array(after, np.float32) / np.array(before, np.float32)
    if tuple(np.floor(scales * np.array(before, np.float32))) != after:
        return
    node.resize_inputs(3)
    node.replace_input_with(2, build.editor.store(scales, f"{node.name}/scales"))
    set_attributes(node, axes=None, keep_aspect_ratio_policy=None)


def _state_split_sizes(node: ir.Node, build: Builder) -> None:
    parts = [dims(value) for value in node.outputs]
    if operand(node, 1) is not None or None in parts:
        return
    sizes = np.array([part[attribute(node, "axis", 0)] for part in parts if part], np.int64)
    node.resize_inputs(2)
    node.replace_input_with(1, build.editor.store(sizes, f"{node.name}/sizes"))
    set_attributes(node, num_outputs=None)


def _drop_allowzero(node: ir.Node, build: Builder) -> None:
    """The attribute only matters where the new shape holds a 0."""
    allowzero, shape = attribute(node, "allowzero"), constant(node.inputs[1])
    if allowzero is None or (allowzero and (shape is None or not shape.all())):
        return
    set_attributes(node, allowzero=None)


_RULES: dict[str, Rule] = {
    "Conv": _state_kernel_shape,
    "ConvTranspose": _state_kernel_shape,
    "Reshape": _drop_allowzero,
    "Resize": _resize_by_scales,
    "Split": _state_split_sizes,
}


@each_node(*_RULES)
def use_older_forms(node: ir.Node, build: Builder) -> None:
    """Rewrites what PyTorch's dynamo exporter writes into the forms that Hailo's parser is known to read.

    The parser fails on a Conv with no `kernel_shape`. The others are the forms that its users' work-arounds remove.
    """
    _RULES[node.op_type](node, build)
