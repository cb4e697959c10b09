"""The first step of the targets that quantize: cuts the model, runs the recipe, and sets up the proof."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from stages.lib.convert.decoder import BuiltInDecoder
from stages.lib.convert.pixels import PixelInputs
from stages.lib.convert.proof import FLOAT_SAMPLES, Proof
from stages.lib.convert.reference import cut_model, prove_graph, reference, runner
from stages.lib.declare.target import PrecisionSettings
from stages.lib.graph.nodes import elements
from stages.lib.graph.prepared import Prepared
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.quantize import Quantized, quantize
from stages.lib.int8.recipe import Backend, Recipe
from stages.lib.samples.preprocessing import image_inputs
from stages.lib.step.console import say
from stages.lib.step.files import write_json
from stages.lib.step.job import Job

# An INT8 file's error is a matter of chance, so it is judged on about this many values, from this many samples.
_VALUES, _FEWEST_SAMPLES, _MOST_SAMPLES = 1 << 21, 4, 16


def pixel_inputs(job: Job, prepared: Prepared, body: ir.Model) -> PixelInputs:
    if job.settings["input"] == "tensor":
        return PixelInputs({})
    return PixelInputs.of(image_inputs(prepared.interface, job.preprocess), body.graph)


def built_in_decoder(job: Job, prepared: Prepared, body: ir.Model, proof: Proof) -> BuiltInDecoder | None:
    if not job.settings["nms"]:
        return None
    return BuiltInDecoder(job, body.graph, prepared.interface, proof.expected[:FLOAT_SAMPLES])


def wrapping_record(pixels: PixelInputs, decoder: BuiltInDecoder | None) -> dict[str, Any]:
    """The entries of provenance.json by which a predictor knows of them."""
    record = {"rgb_inputs": list(pixels.images), "decodes": decoder and {"size": decoder.size, "rows": decoder.rows}}
    return {key: value for key, value in record.items() if value}


def body_proof(body: ir.Model, calibration: Calibration, quantized: bool, pixels: PixelInputs) -> Proof:
    """On the last calibration samples, which are those that no weight is rounded on."""
    count = min(max(_VALUES // sum(map(elements, body.graph.outputs)), _FEWEST_SAMPLES), _MOST_SAMPLES)
    samples = map(pixels.rounded, map(calibration.inputs, reversed(range(len(calibration.samples)))))
    return reference(body, samples, count if quantized else FLOAT_SAMPLES, synthetic=calibration.samples.synthetic)


def prove_recipe(proof: Proof, result: Quantized) -> None:
    """Proves the float graph that was quantized, and records the simulation that the saved file will be held to."""
    prove_graph(proof, "the graph that was quantized", result.float_model, result.replay)
    proof.simulated = [*map(dict, map(runner(result.simulation), proof.inputs))]


def integer_summary(explanation: Mapping[str, Any]) -> str:
    rows, share = explanation["layers"], explanation["integer_share"]
    count = sum(row["precision"] == "int8" for row in rows)
    return f"{count} of {len(rows)} layers in integers, {share:.0%} of the arithmetic"


class Conversion:
    """For a target whose file is written in a toolchain of its own. `stages.lib.convert.proof` is the second step."""

    def __init__(self, job: Job, settings: PrecisionSettings) -> None:
        self._job, self._settings, self.prepared = job, settings, Prepared.load(job.graph_folder)
        self.parts = cut_model(self.prepared, settings.cut)
        self.calibration = Calibration.of(job, self.parts)
        self.pixels = pixel_inputs(job, self.prepared, self.parts.body)
        self.proof = body_proof(self.parts.body, self.calibration, settings.precision == "int8", self.pixels)
        self.decoder = built_in_decoder(job, self.prepared, self.parts.body, self.proof)

    def quantize(self, backend: Backend) -> Quantized:
        kept = self.prepared.match_nodes(self._settings.keep_float or [], "keep_float")
        recipe = Recipe(kept=frozenset(kept), loss_budget=self._settings.loss_budget)
        result = quantize(self.parts.body, recipe, self.calibration, backend)
        prove_recipe(self.proof, result)
        return result

    def hand_over(self, explanation: Mapping[str, Any] | None) -> None:
        job, folder = self._job, self._job.out_folder(self._job.artifact_folder)
        if explanation:
            write_json(folder / "layers.json", explanation)
            say(f"{job.name}: {integer_summary(explanation)}")
        if self.decoder:
            self.parts.tail = None
        self.parts.save_ends(folder)
        replace(self.proof, inputs=[*map(self.pixels.as_pixels, self.proof.inputs)]).save(job.work)
        write_json(job.work / "cut.json", self.parts.describe() if self._settings.cut else None)
        write_json(job.work / "wrapping.json", wrapping_record(self.pixels, self.decoder))
