"""How an export describes a .tflite file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from stages.lib.declare.deployment import Deployment, Port, reordered
from stages.targets.litert import firmware
from stages.targets.litert.ports import BOXES, CLASSES, COMPILED, COUNT, MODEL, SCORES

_NOTES = {
    BOXES: "A row for each box, best first: top, left, bottom and right, as fractions of the input.",
    CLASSES: "The class of each box.",
    SCORES: "The score of each box.",
    COUNT: "How many of the rows hold a box.",
}


class LitertDeployment(Deployment):
    def inputs(self, tensors: list[Port]) -> list[Port]:
        given = {port.name: port for port in super().inputs(tensors)}
        records = self.provenance["tensors"]["inputs"]
        return [given[each["name"]] if given[each["name"]].pixels else _port(each, tensors) for each in records]

    def outputs(self, tensors: list[Port]) -> list[Port]:
        records = self.provenance["tensors"]["outputs"]
        if not self.provenance.get("decodes"):
            return [_port(each, tensors) for each in records]
        return [
            Port(name=each["name"], tensor=None, dtype=each["dtype"], shape=each["shape"], note=_NOTES[each["name"]])
            for each in records
        ]

    def oldest_version(self) -> str | None:
        return self.provenance.get("min_runtime_version")

    def notes(self) -> list[str]:
        oldest = f" The file itself also loads in TensorFlow Lite and tflite-runtime, from {self.oldest_version()} on."
        on_npu = f"run.py runs {MODEL} on the CPU. {COMPILED} is for the NPU, and has the same tensors."
        in_32_bits = "On a GPU, ask for arithmetic in 32 bits, since the file was checked only so."
        is_fp32_on_gpu = "gpu" in self.provenance and self.provenance["settings"]["precision"] == "fp32"
        return [
            f"run.py needs ai-edge-litert.{oldest}",
            *[on_npu] * bool(self.provenance.get("npu")),
            *[in_32_bits] * is_fp32_on_gpu,
        ]

    def sources(self, folder: Path) -> dict[str, str]:
        if "micro" not in self.provenance:
            return {}
        file = COMPILED if self.provenance.get("npu") else MODEL
        return firmware.sources(self.provenance["name"], file, (folder / file).read_bytes(), self.provenance["micro"])


def _port(record: dict[str, Any], tensors: list[Port]) -> Port:
    tensor = next(each for each in tensors if each.name == record["name"])
    stored = {key: record[key] for key in ("dtype", "shape", "axes", "scale", "zero_point")}
    return replace(tensor, layout=reordered(tensor.layout, record["axes"]), **stored)


DEPLOYMENT = LitertDeployment
