"""`from:`: a file made elsewhere, copied as it is once it is known to fit."""

import shutil
from pathlib import Path

import onnx_ir as ir

from stages.lib.declare.errors import UserError, listing
from stages.lib.graph import io
from stages.lib.graph.nodes import name_of

RESERVED = ("model.onnx", "head.onnx", "tail.onnx", "provenance.json", "layers.json")


def copy_model(path: Path, body: ir.Model, folder: Path) -> None:
    _check_interface(path, io.load(path).graph, body.graph)
    shutil.copyfile(path, folder / "model.onnx")
    for file in io.external_files(path):
        location = file.relative_to(path.parent)
        if str(location) in RESERVED:
            raise UserError(f"{path} keeps its weights in {location}, a name that the artifact needs. Rename it.")
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / location)


def _check_interface(path: Path, theirs: ir.Graph, ours: ir.Graph) -> None:
    advice = "`from` takes a file with the inputs and outputs of `model`, or of the body that `cut` names."
    inputs = [value for value in theirs.inputs if not value.is_initializer()]
    for what, needed, offered, lacking in (
        ("input", inputs, ours.inputs, "the float model"),
        ("output", ours.outputs, theirs.outputs, str(path)),
    ):
        by_name = {name_of(value): value for value in offered}
        for value in needed:
            other = by_name.get(name_of(value))
            if other is None:
                raise UserError(f"{lacking} has no {what} {value.name!r}, only {listing(map(repr, by_name))}. {advice}")
            if value.dtype != other.dtype or not _shapes_fit(value.shape, other.shape):
                forms = f"{value.dtype} {value.shape} in one and {other.dtype} {other.shape} in the other"
                raise UserError(f"{path} does not fit the float model: {what} {value.name!r} is {forms}. {advice}")


def _shapes_fit(first: ir.Shape | None, second: ir.Shape | None) -> bool:
    if first is None or second is None:
        return True
    pairs = [pair for pair in zip(first, second, strict=False) if all(isinstance(n, int) and n > 0 for n in pair)]
    return len(first) == len(second) and all(one == other for one, other in pairs)
