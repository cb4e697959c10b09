"""An artifact's head, body and tail, run in turn."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stages.lib.declare.plugins import target_module
from stages.lib.step.files import read_json
from stages.lib.step.predictor import Arrays, Predictor

if TYPE_CHECKING:
    from stages.lib.graph.session import Chain


@dataclass(frozen=True)
class Network:
    """ONNX Runtime is imported only where it is used, so that an artifact with no cut needs just its own runtime."""

    predictor: Predictor
    chain: "Chain | None" = None

    @classmethod
    def of_export(cls, manifest: Mapping[str, Any], folder: Path, threads: int) -> "Network":
        chain = None
        if ends := {part["role"]: part["files"][0] for part in manifest["parts"] if part["role"] != "body"}:
            from stages.lib.graph.session import Chain, FileSession

            chain = Chain(**{role: FileSession(folder / file, threads) for role, file in ends.items()})
        predictor = target_module(manifest["target"]["section"], "predictor").PREDICTOR
        return cls(predictor(folder, read_json(folder / "provenance.json"), threads), chain)

    def in_float(self, folder: Path, is_body: bool) -> "Network":
        """From a float body for the same runtime, or else from the whole source model."""
        threads = self.predictor.threads
        if is_body:
            return Network(type(self.predictor)(folder, read_json(folder / "provenance.json"), threads), self.chain)
        from stages.lib.graph.session import OnnxPredictor

        return Network(OnnxPredictor(folder, {}, threads))

    def run(self, feeds: Arrays, pixels: Arrays) -> Arrays:
        """The source's outputs, or the results that the artifact has decoded itself."""
        return self.run_tail(feeds, self.run_body(feeds, pixels))

    def run_body(self, feeds: Arrays, pixels: Arrays) -> Arrays:
        """Runs the head too."""
        return self.predictor.predict((self.chain.before(feeds) if self.chain else feeds) | pixels)

    def run_tail(self, feeds: Arrays, body_outputs: Arrays) -> Arrays:
        return self.chain.after(feeds, body_outputs) if self.chain else body_outputs
