"""How an export describes a HEF."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stages.lib.declare.deployment import Deployment, Port, reordered

DETECTIONS = (
    "HailoRT's NMS by class: for each class, rows of top, left, bottom and right, as fractions of the input, and the "
    "score. It is the HEF's only output."
)
CONVERTED = "HailoRT converts between this type and the chip's integers, with scales that it reads from the HEF."


class HailoDeployment(Deployment):
    runtime = "HailoRT"
    system_packages = ("hailort",)
    highest_sqnr_db = 20.0
    pins_below_python = "3.13"

    def inputs(self, tensors: list[Port]) -> list[Port]:
        return self._ports("inputs", tensors)

    def outputs(self, tensors: list[Port]) -> list[Port]:
        if self.provenance["hailo"]["nms"]:
            return [Port(name="", tensor=None, dtype="float32", shape=[None, None, 5], note=DETECTIONS)]
        return self._ports("outputs", tensors)

    def notes(self) -> list[str]:
        record = self.provenance["hailo"]
        version = record["hailort_version"]
        # Each major version serves other chips: HailoRT 5 does not support Hailo-8.
        return [
            f"This needs a {record['arch']} and HailoRT {version} or a later {version.partition('.')[0]}.x, with its "
            "Python package, which pip cannot fetch.",
            "run.py's calls of HailoRT follow its public source, and have not been run on a device.",
        ]

    def pins(self) -> Mapping[str, str]:
        """HailoRT requires numpy 1 on each Python that numpy 1 runs on, and this is the last OpenCV that takes it."""
        return {"numpy": "1.26.4", "opencv-python-headless": "4.11.0.86"}

    def _ports(self, side: str, tensors: list[Port]) -> list[Port]:
        by_name = {tensor.name: tensor for tensor in tensors}
        return [self._port(each, by_name[each["tensor"]]) for each in self.provenance["hailo"][side]]

    def _port(self, record: Mapping[str, Any], tensor: Port) -> Port:
        pixels, layout = tensor.name in self.provenance["pixel_inputs"], reordered(tensor.layout, record["axes"])
        return replace(
            tensor,
            name=record["layer"],
            dtype="uint8" if pixels else "float32",
            shape=record["chip_shape"],
            layout=layout and layout.removeprefix("n"),
            axes=record["axes"],
            pixels=pixels,
            note=CONVERTED,
        )


DEPLOYMENT = HailoDeployment
