"""What compiling gives: a file with a HEF's header, and an ONNX that wraps it."""

import struct
import time

import onnx

CHIP_CODES = {"hailo8": 1, "hailo8r": 2, "hailo8l": 3, "hailo15m": 4, "hailo15l": 6, "hailo15h": 103, "hailo10h": 103}


def _varint(value):
    return bytes([value & 0x7F | 0x80]) + _varint(value >> 7) if value > 0x7F else bytes([value])


def _text_field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def make_hef(arch, sdk_version, payload):
    header = b"\x08" + _varint(CHIP_CODES[arch]) + b"\x10" + _varint(time.time_ns() // 10**6)
    protobuf = _text_field(1, header + _text_field(3, sdk_version.encode()))
    version, padding = (2, 16) if sdk_version.startswith("3.") else (3, 28)
    fields = struct.pack(">IIQQ", version, len(protobuf), 0, len(payload))
    return b"\x01HEF" + fields + bytes(padding) + protobuf + payload


def make_hailo_onnx(source, body, network, hef):
    """As the SDK is seen to: the chip's own tensors are numbered, what follows gets a prefix, and the batch is open."""
    graph, inside = source.graph, {node.name for node in body.graph.node}
    names = {value.name: f"post_{value.name}" for value in graph.output}
    names |= {entry["source"]: "input0" for entry in network["inputs"][:1] if entry["source"] == graph.input[0].name}
    # The order of the streams is the SDK's own, and need not be the source's.
    streams = network["outputs"][::-1]
    names |= {entry["tensor"]: f"output{index}" for index, entry in enumerate(streams) if entry["tensor"] in names}
    chip = onnx.helper.make_node(
        "HailoOp",
        [entry["source"] for entry in network["inputs"]],
        [entry["tensor"] for entry in streams],
        domain="ai.hailo",
        hef=hef,
        sorted_output_names=[entry["name"] for entry in streams],
    )
    last = max(index for index, node in enumerate(graph.node) if node.name in inside)
    nodes = [chip if i == last else node for i, node in enumerate(graph.node) if i == last or node.name not in inside]
    known, ordered = {value.name for value in (*graph.input, *graph.initializer)} | {""}, []
    while nodes:
        ordered.append(nodes.pop(next(i for i, node in enumerate(nodes) if known.issuperset(node.input))))
        known.update(ordered[-1].output)
    read = {name for node in ordered for name in node.input}
    constants = [tensor for tensor in graph.initializer if tensor.name in read]
    wrapped = onnx.helper.make_graph(ordered, graph.name, graph.input, graph.output, constants)
    for node in wrapped.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    for value in (*wrapped.input, *wrapped.output):
        value.name = names.get(value.name, value.name)
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    wrapped.output.sort(key=lambda value: value.name)
    opsets = [*source.opset_import, onnx.helper.make_opsetid("ai.hailo", 1)]
    return onnx.helper.make_model(wrapped, opset_imports=opsets, ir_version=source.ir_version)
