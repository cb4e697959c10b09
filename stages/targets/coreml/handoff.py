"""The files that pass from the onnx toolchain to the converter, in the job's `work` folder."""

from pathlib import Path

from stages.lib.scoring.store import SampleStore
from stages.lib.step.files import read_json, write_json
from stages.targets.coreml.features import Features


class Handoff(SampleStore):
    @property
    def graph(self) -> Path:
        return self.folder / "adapted.onnx"

    @property
    def cut(self) -> Path:
        return self.folder / "cut.json"

    @property
    def metadata(self) -> Path:
        return self.folder / "metadata.json"

    def write_features(self, features: Features) -> None:
        write_json(self.folder / "features.json", features.to_json())

    def read_features(self) -> Features:
        return Features.from_json(read_json(self.folder / "features.json"))
