"""hailo-compile, in the SDK's toolchain: from the quantized HAR to the HEF, and what a deployer needs beside it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import onnx

from stages.lib.declare.errors import UserError, listing
from stages.lib.graph.interface import InputSpec, Interface, OutputSpec
from stages.lib.step.console import say, warn
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.lib.step.provenance import write_provenance
from stages.targets.hailo import hef
from stages.targets.hailo.folders import HAR, NMS_CONFIG, RECIPE, SCRIPT, copy_present, optimize_folder, parse_folder
from stages.targets.hailo.network import Network
from stages.targets.hailo.sdk import session
from stages.targets.hailo.settings import HailoSettings

CHIP = {"hailo8": "hailo", "hailo8l": "hailo-8l"}
# The newest that Hailo's build of ONNX Runtime is known to load.
RUNTIME_OPSET = 16


def main(job: Job) -> None:
    settings = HailoSettings.of(job)
    arch, out = settings.arch, job.out_folder(job.artifact_folder)
    interface = read_json(job.graph_folder / "interface.json")
    commands = _compile_commands(settings)
    network = Network.load(parse_folder(job))
    if settings.hailo_onnx:
        check_one_input(network)
    with session(job) as sdk:
        runner = sdk.open(optimize_folder(job) / HAR, arch)
        copy_present(sdk.project / optimize_folder(job), sdk.folder, NMS_CONFIG)
        if commands:
            with sdk.doing("reading the compile commands", lambda _: "Check `compile_commands`."):
                runner.load_model_script(commands, append=True)
        with sdk.doing("compiling"):
            content = bytes(runner.compile())
        header = hef.read_header(content)
        hef.check_chip(header, arch)
        (out / "model.hef").write_bytes(content)
        if settings.hailo_onnx:
            with sdk.doing("wrapping the HEF in an ONNX", lambda _: "With `hailo_onnx: false` you get the HEF alone."):
                wrapped = runner.get_hailo_runtime_model()
            onnx.save(prepare_for_nx(wrapped, arch, interface, network), str(out / "model.onnx"))

    recipe = read_json(optimize_folder(job) / RECIPE)
    (out / SCRIPT).write_bytes((optimize_folder(job) / SCRIPT).read_bytes() + commands.encode())
    copy_present(optimize_folder(job), out, NMS_CONFIG)
    copy_present(parse_folder(job), out, "head.onnx*", *([] if recipe["nms"] else ["tail.onnx*"]))
    _write_provenance(job, sdk.version, header, recipe, network)


def _compile_commands(settings: HailoSettings) -> str:
    effort = settings.compiler_optimization_level
    generated = [] if effort is None else [f"performance_param(compiler_optimization_level={effort})"]
    return "".join(f"{command}\n" for command in (*generated, *settings.compile_commands))


def hailort_version(sdk_version: str) -> str:
    """The runtime released with this compiler, and the oldest that is sure to load its HEF."""
    major, minor = (int(part) for part in sdk_version.split(".")[:2])
    return f"4.{minor - 10}" if major == 3 else f"{major}.{minor}"


def _write_provenance(job: Job, sdk_version: str, header: hef.Header, recipe: dict[str, Any], network: Network) -> None:
    settings = HailoSettings.of(job)
    normalized = [each["layer"] for each in recipe["normalizations"]]
    more: dict[str, Any] = {
        "cut": network.cut,
        "pixel_inputs": [port.tensor for port in network.inputs if port.layer in normalized],
        "hailo": {
            "arch": settings.arch,
            "sdk_version": sdk_version,
            "hailort_version": hailort_version(sdk_version),
            "hef_format": header.format_version,
            **recipe,
            "inputs": [asdict(port) for port in network.inputs],
            "outputs": None if recipe["nms"] else [asdict(port) for port in network.outputs],
        },
    }
    if image := settings.sdk.image:
        # Our lock says nothing of what the vendor's image holds.
        more["toolchains"] = {"suite": {"image": image}}
    write_provenance(job, job.out_folder(job.artifact_folder), calibrated=True, **more)


def check_one_input(network: Network) -> None:
    if len(network.inputs) > 1:
        raise UserError(
            f"`hailo_onnx`: Hailo's ONNX Runtime runs only networks with one input, and the chip has "
            f"{len(network.inputs)}: {listing(port.tensor for port in network.inputs)}. Turn `hailo_onnx` off and use "
            "the HEF, or start `cut.inputs` where there is one."
        )


def prepare_for_nx(model: onnx.ModelProto, arch: str, interface: Interface, network: Network) -> onnx.ModelProto:
    """The Hailo-ONNX as Nx AI Cloud expects it: with `chip` metadata, and with the source's own names and shapes."""
    graph = model.graph
    chip = next((node for node in graph.node if node.op_type == "HailoOp"), None)
    if chip is None:
        raise UserError("the compiler's ONNX holds no HailoOp, so it would not use the chip. Turn `hailo_onnx` off.")
    _restore_names(graph, graph.input, interface["inputs"], {})
    _restore_names(graph, graph.output, interface["outputs"], _tensors_by_output(chip, network))
    order = [spec["name"] for spec in interface["outputs"]]
    graph.output.sort(key=lambda value: order.index(value.name) if value.name in order else len(order))
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    model = _for_hailos_runtime(model)
    onnx.helper.set_model_props(model, metadata | {"chip": CHIP[arch]})
    return model


def _for_hailos_runtime(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if opset > RUNTIME_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, RUNTIME_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            warn(
                f"model.onnx keeps opset {opset}, and Hailo's ONNX Runtime is known to load only up to {RUNTIME_OPSET} "
                f"({str(error).rpartition(': ')[2].strip()}). If it is refused, export the model with that opset."
            )
            return model
        say(f"model.onnx is lowered from opset {opset} to {RUNTIME_OPSET}, for Hailo's ONNX Runtime.")
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return model


def _tensors_by_output(chip: onnx.NodeProto, network: Network) -> dict[str, str]:
    """The source's tensor behind each of the HailoOp's outputs. The node lists their streams in the same order."""
    streams = [name.decode() for each in chip.attribute if each.name == "sorted_output_names" for name in each.strings]
    tensors = {port.bare_layer: port.tensor for port in network.outputs}
    layers = (stream.rpartition("/")[2] for stream in streams)
    return {name: tensors[layer] for name, layer in zip(chip.output, layers, strict=False) if layer in tensors}


def _restore_names(
    graph: onnx.GraphProto,
    values: Sequence[onnx.ValueInfoProto],
    specs: Sequence[InputSpec | OutputSpec],
    known: Mapping[str, str],
) -> None:
    """The SDK adds a prefix to what it leaves on the host, numbers the chip's own tensors, and opens some axes.

    `known` comes first, since the SDK's `output0` need not be the source's `output0`.
    """
    shapes = {spec["name"]: spec["shape"] for spec in specs}
    names = {}
    for value in values:
        candidates = known.get(value.name), value.name, re.sub(r"^(pre|post)_", "", value.name)
        names[value.name] = next((name for name in candidates if name in shapes), None)
    unknown = [old for old, new in names.items() if new is None]
    missing = [name for name in shapes if name not in names.values()]
    if len(unknown) == len(missing) == 1 and re.fullmatch(r"(in|out)put\d+", unknown[0]):
        names[unknown[0]] = missing[0]
    elif unknown and missing:
        warn(f"model.onnx has {listing(unknown)} in place of {listing(missing)}, and it is unknown which is which.")
    renamed = {old: new for old, new in names.items() if new and new != old}
    # In two steps, since two tensors may swap their names.
    for old in renamed:
        _replace(graph, old, f"{old}:renamed")
    for old, new in renamed.items():
        _rename(graph, f"{old}:renamed", new)

    for value in values:
        axes, sizes = value.type.tensor_type.shape.dim, shapes.get(value.name) or []
        if len(axes) == len(sizes):
            for axis, size in zip(axes, sizes, strict=True):
                if axis.dim_value <= 0 and isinstance(size, int):
                    axis.dim_value = size


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    taken = {name for node in graph.node for name in node.output} | {tensor.name for tensor in graph.initializer}
    if new in taken:
        _replace(graph, new, f"{new}_inner")
    _replace(graph, old, new)


def _replace(graph: onnx.GraphProto, old: str, new: str) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        if value.name == old:
            value.name = new
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _replace(attribute.g, old, new)
