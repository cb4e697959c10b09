"""The `quantize` section."""

from stages.lib.declare.settings import DataPath, KeyProblem
from stages.lib.declare.target import WrappingSettings
from stages.lib.int8.settings import RecipeSettings


class QuantizeSettings(RecipeSettings, WrappingSettings):
    from_: DataPath | None = None
    """Score and time an ONNX file made elsewhere, in place of building one."""

    def validate(self) -> None:
        if self.is_static and self.symmetric and self.weights == "uint8":
            raise KeyProblem("weights", "uint8 weights cannot have a zero point of 0. Remove this or `symmetric`.")
        if self.is_static and (self.activations, self.weights) == ("int8", "uint8"):
            raise KeyProblem("weights", "ONNX Runtime has no kernels for uint8 weights with int8 activations.")
        if self.from_ and (self.nms or self.input == "image"):
            raise KeyProblem("nms" if self.nms else "input", "`from` copies a file as it is. Remove one of the two.")
        if self.reach and not self.is_static:
            raise KeyProblem("reach", "this needs `mode: static`, and no `from`.")
        if self.reach and not self.automatic:
            raise KeyProblem("reach", "this chooses what stays float, so add `auto` to the list in `keep_float`.")

    @property
    def is_static(self) -> bool:
        """Whether edgekiln builds static INT8, which calibrates."""
        return self.mode == "static" and not self.from_
