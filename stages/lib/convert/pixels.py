"""`input: image`: the artifact takes resized RGB pixels as uint8 [1, height, width, 3], and prepares them itself."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.nodes import name_of
from stages.lib.samples.preprocessing import GRAY_WEIGHTS, ImageInput
from stages.lib.step.predictor import Arrays

_TYPES_FOR_PIXELS = ("float16", "float32", "float64", "uint8", "int32", "int64")


@dataclass(frozen=True)
class PixelInputs:
    images: Mapping[str, ImageInput]
    """Empty with `input: tensor`."""

    @classmethod
    def of(cls, images: Mapping[str, ImageInput], body: ir.Graph) -> "PixelInputs":
        if not (read := {name: each for name, each in images.items() if name in map(name_of, body.inputs)}):
            raise UserError("`input: image`: no input of this model is an image. Use `input: tensor`.")
        for name, image in read.items():
            if len(image.shape) == 4 and image.shape[0] != 1:
                raise UserError(
                    f"`input: image` takes one image at a time, and {name!r} has the shape {image.shape}. "
                    "Export the model with a batch of 1, or use `input: tensor`."
                )
            if image.dtype not in _TYPES_FOR_PIXELS:
                raise UserError(
                    f"`input: image` gives 8-bit pixels, and {name!r} is {image.dtype}. Use `input: tensor`."
                )
        return cls(read)

    def rounded(self, feeds: Arrays) -> Arrays:
        """The body's inputs, as 8-bit pixels can give them."""
        return feeds | {name: image.normalise(image.pixels_in(feeds[name])) for name, image in self.images.items()}

    def as_pixels(self, feeds: Arrays) -> Arrays:
        """The artifact's inputs, from the body's."""
        return feeds | {name: image.as_rgb(image.pixels_in(feeds[name])) for name, image in self.images.items()}

    def added_to(self, model: ir.Model) -> ir.Model:
        """Changes the model. Each input keeps its name."""
        editor = Editor(model)
        for position, old in enumerate(list(model.graph.inputs)):
            if (image := self.images.get(name_of(old))) is None:
                continue
            assert old.shape is not None
            sides = dict(zip(image.layout, old.shape, strict=True))
            dims = ir.Shape([sides.get("n", 1), sides["h"], sides["w"], 3])
            old.name = editor.fresh(f"{image.name}/tensor")
            pixels = ir.Value(name=image.name, type=ir.TensorType(ir.DataType.UINT8), shape=dims)
            build = Builder(editor, next(iter(model.graph), None), image.name)
            old.replace_all_uses_with(_prepared(pixels, image, build), replace_graph_outputs=True)
            model.graph.inputs[position] = pixels
        return model


def _prepared(pixels: ir.Value, image: ImageInput, build: Builder) -> ir.Value:
    """With the same arithmetic as `ImageInput.normalise`, but for the rounding of gray."""
    value, channel_axis = pixels, 3
    if image.color == "gray":
        value = build("MatMul", build.cast(value, np.float32), np.array(GRAY_WEIGHTS, np.float32)[:, None])
        value = value if image.is_float else build("Round", value)
    if image.channels_first:
        value, channel_axis = build.transpose(value, [0, 3, 1, 2]), 1
    if image.color == "bgr":
        value = build("Gather", value, [2, 1, 0], axis=channel_axis)
    if image.is_float:
        value = build.cast(value, np.float32)
        for op_type, numbers, neutral in (("Sub", image.preprocess.mean, 0), ("Div", image.preprocess.std, 1)):
            each = np.array(numbers, np.float32).reshape(-1, *[1] * (3 - channel_axis))
            if (each != neutral).any():
                value = build(op_type, value, each.flat[0] if (each == each.flat[0]).all() else each)
    value = build.cast(value, np.dtype(image.dtype))
    return value if len(image.shape) == 4 else build("Squeeze", value, [0])
