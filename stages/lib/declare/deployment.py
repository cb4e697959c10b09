"""What an export says of a target's files and its runtime.

A target whose file has the ONNX graph's inputs and outputs needs none of this. Any other has a subclass of
`Deployment`, named `DEPLOYMENT`, in stages/targets/NAME/deployment.py, which must import in the onnx toolchain.

A target that is timed beside float in its own runtime keeps that float body in build/SECTION/NAME/float/, with a
provenance.json that its predictor can open. For any other, a device runs float in ONNX Runtime.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from stages.lib.declare.settings import Section

ROWS = "detections"
"""With `nms`, an ONNX graph's one output: rows of left, top, right, bottom, score and class, padded with zeros."""


class Port(Section):
    """An input or an output, as the file itself takes or gives it. stages/export/manifest.schema.json has the keys."""

    name: str
    tensor: str | None
    dtype: str
    shape: list[int | None]
    layout: str | None = None
    color: str | None = None
    axes: list[int] | None = None
    scale: float | None = None
    zero_point: int | None = None
    pixels: bool = False
    note: str = ""


class Deployment:
    runtime: ClassVar[str] = ""
    """Its name. Absent: the target's title."""
    system_packages: ClassVar[Sequence[str]] = ()
    """The runtime's Python packages that pip cannot fetch, so that the device must have them already."""
    highest_sqnr_db: ClassVar[float] = 50.0
    """The closest match that `run.py --check` asks for. It is lower where an emulator gives the known outputs."""
    pythons: ClassVar[tuple[str, str]] = ("3.11", "3.14")
    """The oldest and the newest Python for which all of the export's pinned packages have wheels."""
    pins_below_python: ClassVar[str] = ""
    """The Python from which on `pins` no longer apply, if there is one."""

    def __init__(self, provenance: Mapping[str, Any]) -> None:
        self.provenance = provenance

    def inputs(self, tensors: list[Port]) -> list[Port]:
        """The file's own, from the ONNX tensors that they stand for."""
        return [_as_rgb(each) if each.name in self.provenance.get("rgb_inputs", ()) else each for each in tensors]

    def outputs(self, tensors: list[Port]) -> list[Port]:
        if not (decodes := self.provenance.get("decodes")):
            return tensors
        note = (
            "A row for each box, best first: left, top, right and bottom in the input's pixels, the score and the "
            "class. Rows of padding have a score of 0."
        )
        return [Port(name=ROWS, tensor=None, dtype="float32", shape=[1, decodes["rows"], 6], note=note)]

    def oldest_version(self) -> str | None:
        """Of the runtime, where that is known."""
        return None

    def sources(self, folder: Path) -> dict[str, str]:
        """Further text files for the export, by name. `folder` holds the artifact."""
        return {}

    def notes(self) -> list[str]:
        """What to know before running it."""
        return []

    def class_names(self) -> list[str]:
        """Those that the file holds."""
        return []

    def pins(self) -> Mapping[str, str]:
        """Versions that the runtime needs in place of the toolchains' own."""
        return {}

    def describe(self, title: str, packages: Sequence[str]) -> dict[str, Any]:
        return {
            "name": self.runtime or ("ONNX Runtime" if list(packages) == ["onnxruntime"] else title),
            "packages": [*self.system_packages, *packages],
            "system_packages": bool(self.system_packages),
            "min_runtime_version": self.oldest_version(),
            "notes": self.notes(),
        }


def _as_rgb(tensor: Port) -> Port:
    sides = dict(zip(str(tensor.layout), tensor.shape, strict=True))
    return replace(tensor, dtype="uint8", shape=[1, sides["h"], sides["w"], 3], layout="nhwc", color="rgb", pixels=True)


def reordered(layout: str | None, axes: Sequence[int]) -> str | None:
    """The layout of a tensor after it is transposed."""
    return "".join(layout[axis] for axis in axes) if layout else None
