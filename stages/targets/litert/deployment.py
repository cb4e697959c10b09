"""How an export describes a .tflite file."""

from dataclasses import replace
from typing import Any

from stages.lib.declare.deployment import Deployment, Port, reordered


class LitertDeployment(Deployment):
    def inputs(self, tensors: list[Port]) -> list[Port]:
        return _ports(self.provenance["tensors"]["inputs"], tensors)

    def outputs(self, tensors: list[Port]) -> list[Port]:
        return _ports(self.provenance["tensors"]["outputs"], tensors)

    def notes(self) -> list[str]:
        if not self.provenance.get("npu"):
            return []
        return ["run.py runs model.tflite on the CPU. model_vela.tflite is for the NPU, and has the same tensors."]


def _ports(records: list[dict[str, Any]], tensors: list[Port]) -> list[Port]:
    by_name = {tensor.name: tensor for tensor in tensors}
    return [
        replace(
            by_name[each["name"]],
            layout=reordered(by_name[each["name"]].layout, each["axes"]),
            **{key: each[key] for key in ("dtype", "shape", "axes", "scale", "zero_point")},
        )
        for each in records
    ]


DEPLOYMENT = LitertDeployment
