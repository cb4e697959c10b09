"""Tells the user what a file really is, when it turns out not to be ONNX."""

from pathlib import Path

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
