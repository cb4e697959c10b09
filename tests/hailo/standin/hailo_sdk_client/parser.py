"""From an ONNX graph and its start and end nodes to the body and its named layers."""

from collections import Counter

import onnx

from hailo_sdk_client.exceptions import ParsingWithRecommendationException, require

REJECTED = {"TopK", "GatherElements", "Mod", "Tile", "NonMaxSuppression", "NonZero", "If", "Loop", "Scan"}
LAYER_KINDS = {"Conv": "conv", "Gemm": "fc", "Sub": "normalization", "Div": "normalization", "Concat": "concat"}
FUSED_INTO_PRODUCER = {"Sigmoid", "Relu", "BatchNormalization"}


def output_order(outputs):
    return outputs


def translate(path, net_name, start_names, end_names):
    """The body as a model of its own, and the description of the network."""
    model = onnx.load(path)
    opset = next(entry.version for entry in model.opset_import if entry.domain == "")
    require(model.ir_version <= 10 and opset <= 21, f"cannot load IR {model.ir_version} with opset {opset}")
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
    constants = {tensor.name for tensor in graph.initializer}
    nodes = {node.name: node for node in graph.node}
    sources = [value.name for value in graph.input]

    inputs = []
    for name in start_names or sources:
        require(name in sources or name in nodes, f"Unable to find start node name: {name}")
        for tensor in [name] if name in sources else [t for t in nodes[name].input if t and t not in constants]:
            alias = f"{tensor}:{len(inputs)}"
            readers = [node for node in graph.node if tensor in node.input] if name in sources else [nodes[name]]
            for node in readers:
                node.input[:] = [alias if read == tensor else read for read in node.input]
            values[alias] = onnx.ValueInfoProto(name=alias, type=values[tensor].type)
            nhwc = all(node.op_type == "Transpose" for node in readers)
            inputs.append({"tensor": alias, "source": tensor, "original": name, "nhwc": nhwc})

    ends = end_names or [value.name for value in graph.output]
    for name in ends:
        require(name in nodes or name in {value.name for value in graph.output}, f"Unable to find end node: {name}")
    tensors = output_order([tensor for name in ends for tensor in (nodes[name].output if name in nodes else [name])])
    body_nodes = _between(graph, constants | {entry["tensor"] for entry in inputs}, tensors)
    _refuse_dynamo_forms(body_nodes)
    _refuse_unsupported(body_nodes, values)

    for number, entry in enumerate(inputs, 1):
        shape = _shape(values[entry["tensor"]])
        require(shape[0] == 1 and all(shape), f"the input {entry['source']} has the shape {shape}")
        entry |= {"name": f"{net_name}/input_layer{number}", "shape": shape}
    layers = _layers(body_nodes, net_name)
    read = {name for node in body_nodes for name in node.input}
    body = onnx.helper.make_graph(
        body_nodes,
        net_name,
        [values[entry["tensor"]] for entry in inputs],
        [values[tensor] for tensor in tensors],
        [tensor for tensor in graph.initializer if tensor.name in read],
    )
    network = {
        "name": net_name,
        "inputs": inputs,
        "outputs": [{"tensor": tensor, **layers[tensor]} for tensor in tensors],
        "layers": sorted({entry["name"] for entry in (*inputs, *layers.values())}),
    }
    return onnx.helper.make_model(body, opset_imports=model.opset_import, ir_version=model.ir_version), network


def _between(graph, given, wanted):
    needed, found = set(wanted), []
    for node in reversed(graph.node):
        if needed & set(node.output):
            found.append(node)
            needed = (needed - set(node.output)) | {name for name in node.input if name and name not in given}
    require(not needed, f"the end nodes depend on {sorted(needed)}, which no start node gives")
    return found[::-1]


def _refuse_dynamo_forms(nodes):
    for node in nodes:
        attributes = {attribute.name for attribute in node.attribute}
        is_refused = {
            "Conv": "kernel_shape" not in attributes,
            "ConvTranspose": "kernel_shape" not in attributes,
            "Reshape": "allowzero" in attributes,
            "Resize": len(node.input) > 3,
            "Split": "num_outputs" in attributes,
        }
        require(not is_refused.get(node.op_type), f"cannot read this form of {node.op_type} in {node.name}")


def _refuse_unsupported(nodes, values):
    def is_unsupported(node):
        return node.op_type in REJECTED or (node.output[0] in values and len(_shape(values[node.output[0]])) > 4)

    faults, lost, last = [], set(), []
    producers = {name: node.name for node in nodes for name in node.output}
    for node in nodes:
        if lost & set(node.input) or is_unsupported(node):
            if not lost & set(node.input):
                faults.append(f"UnsupportedOperationError in op {node.name}: {node.op_type} operation is unsupported")
            last += [producers[name] for name in node.input if name in producers and name not in lost]
            lost |= set(node.output)
    if faults:
        lines = ["Parsing failed. The errors found in the graph are:", *(f" {fault}" for fault in faults)]
        lines.append(
            f"Please try to parse the model again, using these end node names: {', '.join(dict.fromkeys(last))}"
        )
        raise ParsingWithRecommendationException("\n".join(lines))


def _layers(nodes, net_name):
    """The layer that gives each tensor."""
    counts, layers = Counter(), {}
    for node in nodes:
        if node.op_type in FUSED_INTO_PRODUCER and node.input[0] in layers:
            before = layers[node.input[0]]
            layer = {"name": before["name"], "original": [*before["original"], node.name]}
        else:
            kind = LAYER_KINDS.get(node.op_type, node.op_type.lower())
            counts[kind] += 1
            layer = {"name": f"{net_name}/{kind}{counts[kind]}", "original": [node.name]}
        layers |= dict.fromkeys(node.output, layer)
    return layers


def _shape(value):
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim]
