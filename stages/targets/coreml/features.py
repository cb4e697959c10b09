"""A package's inputs and outputs, which Core ML calls features, and the ONNX tensors that they stand for."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from stages.lib.step.predictor import Arrays

PACKAGE = "model.mlpackage"
# A classifier's outputs, as Vision and Xcode expect them.
CLASS_LABEL = "classLabel"
CLASS_PROBABILITIES = "classLabel_probs"
# The tensor that those two are read from.
PROBABILITIES = "classLabel_input"
# A detector's outputs, as Vision expects them, and the tensors that its NMS stage reads.
CONFIDENCE, COORDINATES = "confidence", "coordinates"
RAW_CONFIDENCE, RAW_COORDINATES = "raw_confidence", "raw_coordinates"

RESERVED = frozenset({
    "any", "bool", "program", "func", "tensor", "list", "dict", "tuple", "true", "false", "string", "state",
    "bf16", "fp16", "fp32", "fp64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    CLASS_LABEL, CLASS_PROBABILITIES, PROBABILITIES,
})  # fmt: skip


@dataclass(frozen=True)
class Feature:
    name: str
    shape: list[int]
    dtype: str
    tensor: str
    tensor_shape: list[int]
    tensor_dtype: str
    color: str | None = None
    """For an image: rgb, bgr or gray. The package then takes pixels in 0-255."""
    layout: str | None = None
    """For an image: the order of the ONNX tensor's axes."""

    def from_tensor(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self.dtype).reshape(self.shape)

    def to_tensor(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self.tensor_dtype).reshape(self.tensor_shape)


@dataclass(frozen=True)
class Features:
    inputs: list[Feature]
    outputs: list[Feature]
    classes: list[str] | None = None
    scores: str | None = None
    """For a classifier: the output that has a score for each class."""
    nms: bool = False
    """Whether `outputs` go on to an NMS stage, so that the package gives `confidence` and `coordinates` instead."""

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Features":
        inputs, outputs = ([Feature(**fields) for fields in record[side]] for side in ("inputs", "outputs"))
        return cls(inputs, outputs, record["classes"], record["scores"], record.get("nms", False))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def output_types(self) -> dict[str, str]:
        """The name and type of each output of the graph that is converted, in order."""
        return {output.name: output.dtype for output in self.outputs} | (
            {PROBABILITIES: "float32"} if self.scores else {}
        )

    @property
    def output_names(self) -> list[str]:
        """The outputs that an app sees."""
        if self.nms:
            return [CONFIDENCE, COORDINATES]
        return [output.name for output in self.outputs] + ([CLASS_LABEL, CLASS_PROBABILITIES] if self.scores else [])

    @property
    def pixel_inputs(self) -> list[str]:
        return [feature.tensor for feature in self.inputs if feature.color]

    def feed(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """What the package is given for one sample. An image comes as pixels, with its channels last."""
        return {
            each.name: each.from_tensor(inputs[each.tensor].transpose(2, 0, 1) if each.color else inputs[each.tensor])
            for each in self.inputs
        }


def identifier(name: str) -> str:
    """The nearest name that Core ML takes."""
    text = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")
    return text if text[:1].isalpha() and text not in RESERVED else f"var_{text}"


def unused(name: str, taken: set[str]) -> str:
    """The name, with a number added if it is taken. The result is added to `taken`."""
    result, count = name, 1
    while result in taken:
        count += 1
        result = f"{name}_{count}"
    taken.add(result)
    return result
