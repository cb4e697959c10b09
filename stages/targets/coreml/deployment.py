"""How an export describes a package."""

from dataclasses import replace

from stages.lib.declare.deployment import Deployment, Port
from stages.targets.coreml.features import CLASS_LABEL, CLASS_PROBABILITIES, CONFIDENCE, COORDINATES, Feature, Features

SCORES = "A row for each box, with its score in the column of its class, and 0 elsewhere."
BOXES = "A row for each box: centre x, centre y, width and height, as fractions of the input."


class CoremlDeployment(Deployment):
    # The Neural Engine and the GPU also keep their sums in 16 bits, which the interpreter does not.
    highest_sqnr_db = 25.0
    pythons = ("3.11", "3.13")

    @property
    def features(self) -> Features:
        return Features.from_json(self.provenance["features"])

    def inputs(self, tensors: list[Port]) -> list[Port]:
        return _ports(self.features.inputs, tensors)

    def outputs(self, tensors: list[Port]) -> list[Port]:
        if self.features.nms:
            columns = self.features.outputs[0].shape[1]
            return [
                Port(name=CONFIDENCE, tensor=None, dtype="float32", shape=[None, columns], note=SCORES),
                Port(name=COORDINATES, tensor=None, dtype="float32", shape=[None, 4], note=BOXES),
            ]
        ports = _ports(self.features.outputs, tensors)
        if not self.features.scores:
            return ports
        return [
            *ports,
            Port(name=CLASS_LABEL, tensor=None, dtype="string", shape=[], note="The best class's name."),
            Port(name=CLASS_PROBABILITIES, tensor=None, dtype="dictionary", shape=[], note="Each class's probability."),
        ]

    def notes(self) -> list[str]:
        return [
            "Core ML runs only on macOS, and chooses its own threads and processor.",
            "run.py's calls of coremltools follow its public source, and have not been run on a Mac.",
            *([self._for_vision()] if any(each.color for each in self.features.inputs) else []),
        ]

    def _for_vision(self) -> str:
        preprocess = self.provenance["preprocess"]
        if preprocess["resize"] == "stretch":
            return "With Vision, set imageCropAndScaleOption to .scaleFill, since the scores are of stretched images."
        if preprocess["resize"] == "letterbox":
            return (
                "With Vision, set imageCropAndScaleOption to .scaleFit. Vision pads in its own way, so to get what was "
                "scored, letterbox the image yourself as `preprocess.steps` says."
            )
        if preprocess["short_side"] in (None, min(preprocess["size"])):
            return "With Vision, set imageCropAndScaleOption to .centerCrop, since the scores are of cropped images."
        return (
            "With Vision, set imageCropAndScaleOption to .centerCrop. That keeps more of the image than was scored, so "
            "first crop it as `preprocess.steps` says."
        )

    def class_names(self) -> list[str]:
        return self.features.classes or []


def _ports(features: list[Feature], tensors: list[Port]) -> list[Port]:
    by_name = {tensor.name: tensor for tensor in tensors}
    return [_port(each, by_name[each.tensor]) for each in features]


def _port(feature: Feature, tensor: Port) -> Port:
    if not feature.color:
        return replace(tensor, name=feature.name, dtype=feature.dtype, shape=list(feature.shape))
    channels, height, width = feature.shape[-3:]
    color = "gray" if feature.color == "gray" else "rgb"
    note = "An image feature, such as a CVPixelBuffer. Core ML orders its channels."
    shape: list[int | None] = [height, width, channels]
    return replace(
        tensor, name=feature.name, dtype="uint8", shape=shape, layout="hwc", color=color, pixels=True, note=note
    )


DEPLOYMENT = CoremlDeployment
