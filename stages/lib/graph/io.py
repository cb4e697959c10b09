"""Loads and saves ONNX files as onnx-ir models, and says what a file really is when it is not ONNX."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from stages.lib.declare.errors import UserError

# Protobuf stops at 2 GiB; the margin is for the graph itself.
MAX_EMBEDDED_BYTES = 1_900_000_000
# From here on, a copy of the weights is a notable part of a stage's memory.
HEAVY_BYTES = 32_000_000
# The version that goes with opset 13. Older ones also require every weight to be listed as an input.
LOWEST_IR_VERSION = 7
_EXPORT = "Export it to ONNX first."
_SIGNATURES = (
    (0, b"version https://git-lfs", "it is a Git LFS pointer. Run `git lfs pull`."),
    (0, b"PK\x03\x04", f"it is a zip archive, as PyTorch (.pt) and Keras checkpoints are. {_EXPORT}"),
    (0, b"\x80\x02", f"it looks like a Python pickle, as older PyTorch checkpoints are. {_EXPORT}"),
    (0, b"\x80\x04", f"it looks like a Python pickle. {_EXPORT}"),
    (0, b"\x89HDF", f"it is an HDF5 file, as Keras models are. {_EXPORT}"),
    (4, b"TFL3", "it is a TensorFlow Lite model. Convert it with tf2onnx first."),
    (4, b"ORTM", "it is in ONNX Runtime's own .ort format. Use the .onnx file that it was made from."),
    (8, b'{"', f"it looks like safetensors, which hold weights but no graph. {_EXPORT}"),
    (0, b"GGUF", f"it is a GGUF file. {_EXPORT}"),
    (0, b"\x01HEF", "it is a compiled HEF. Use the .onnx file that it was made from."),
    (0, b"\x1f\x8b", "it is a gzip archive. Unpack it first."),
    (0, b"\x89PNG", "it is a PNG image."),
    (0, b"\xff\xd8\xff", "it is a JPEG image."),
    (0, b"<", "it looks like a web page or XML. If it was downloaded, download the file itself."),
    (0, b"\x08", "it starts like one, but is damaged or cut short. Copy or export it again."),
)


def load(path: Path) -> ir.Model:
    """The model with all its weights. External data is read here, since onnx refuses the links of a DVC cache."""
    proto = read_proto(path)
    for tensor in _external_tensors(proto):
        _embed(tensor, path)
    try:
        model = ir.from_proto(proto)
        # A protobuf gives a new copy of a tensor each time that it is read, and arrays can be shared.
        for value in model.graph.initializers.values() if weight_bytes(model) > HEAVY_BYTES else ():
            if (stored := value.const_value) is not None and stored.dtype != ir.DataType.STRING:
                value.const_value = ir.Tensor(stored.numpy(), stored.dtype, name=stored.name)
    except (ir.serde.SerdeError, ValueError) as error:
        raise UserError(f"{path} is not a valid ONNX graph: {error.__cause__ or error}") from None
    return model


def save(model: ir.Model, path: Path) -> None:
    """Writes one file, or a second for the weights if they exceed protobuf's limit."""
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if is_large(model) else None)
    for file in (path, path.with_name(f"{path.name}.data")):
        if file.exists():
            file.chmod(0o644)


def lowest_ir_version(model: ir.Model) -> int:
    """The oldest IR version that allows the model's opsets. An old runtime refuses a newer one, whatever the graph."""
    first_with = onnx.helper.OP_SET_ID_VERSION_MAP
    needed = [
        first_with.get((domain or "ai.onnx", version), model.ir_version)
        for domain, version in model.opset_imports.items()
        if domain in ("", "ai.onnx.ml")
    ]
    return min(model.ir_version, max([LOWEST_IR_VERSION, *needed]))


def is_large(model: ir.Model) -> bool:
    return weight_bytes(model) > MAX_EMBEDDED_BYTES


def weight_bytes(model: ir.Model) -> int:
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(tensor.nbytes for tensor in weights if tensor is not None)


def external_files(path: Path) -> list[Path]:
    return sorted({_sidecar(tensor, path) for tensor in _external_tensors(read_proto(path))})


def size_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *external_files(path)))


def read_proto(path: Path) -> onnx.ModelProto:
    """The file alone, without its external data."""
    if not path.is_file():
        raise UserError(f"{path} {'is a folder, not an ONNX file' if path.is_dir() else 'does not exist'}.")
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes()) if path.stat().st_size < 1 << 31 else None
    except DecodeError:
        proto = None
    if proto is None or not (proto.ir_version and proto.graph.output and proto.opset_import):
        raise UserError(f"{path} is not an ONNX model: {looks_like(path)}")
    return proto


def _external_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    tensors = [*proto.graph.initializer]
    nodes = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    while nodes:
        for attribute in nodes.pop().attribute:
            tensors += [attribute.t, *attribute.tensors]
            for graph in (attribute.g, *attribute.graphs):
                tensors += graph.initializer
                nodes += graph.node
    return (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL)


def _sidecar(tensor: onnx.TensorProto, model_path: Path) -> Path:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    relative = PurePosixPath(location.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts or not relative.parts or "\0" in location:
        raise UserError(
            f"{model_path} keeps {tensor.name!r} in {location!r}, which is outside the model's folder. "
            "Save the model again with its data beside it."
        )
    file = model_path.parent / relative
    if not file.is_file():
        raise UserError(f"{model_path} keeps its weights in {file}, which is missing. Copy it beside the model.")
    return file


def _embed(tensor: onnx.TensorProto, model_path: Path) -> None:
    file = _sidecar(tensor, model_path)
    span = {entry.key: int(entry.value) for entry in tensor.external_data if entry.value.isdecimal()}
    offset, length = span.get("offset", 0), ir.serde.TensorProtoTensor(tensor).nbytes
    if offset + length > file.stat().st_size:
        raise UserError(f"{file} is cut short: it ends before {tensor.name!r} of {model_path} does. Copy it again.")
    with file.open("rb") as stream:
        stream.seek(offset)
        tensor.raw_data = stream.read(length)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def looks_like(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        return "it is empty. Copy or export it again."
    for offset, signature, description in _SIGNATURES:
        if start.startswith(signature, offset):
            return description
    kind = "text" if start.isascii() and 0 not in start else "another format"
    return f"it looks like {kind}. {_EXPORT}"
