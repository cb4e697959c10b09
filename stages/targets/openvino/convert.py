"""`openvino`, first step: cuts and quantizes the graph, and leaves ONNX files for the openvino toolchain."""

from stages.lib.core.console import say
from stages.lib.core.files import write_json
from stages.lib.core.job import Job, run
from stages.lib.graph import io
from stages.lib.graph.cut import cut_model
from stages.lib.graph.prepared import Prepared
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.quantize import quantize
from stages.lib.int8.recipe import Recipe
from stages.lib.scoring.reference import write_reference
from stages.targets.openvino.backend import OPENVINO, add_quantizers
from stages.targets.openvino.settings import OpenvinoSettings


def main(job: Job) -> None:
    settings, prepared = OpenvinoSettings.of(job), Prepared.load(job.graph_folder)
    parts, folder = cut_model(prepared, settings.cut), job.out_folder(job.artifact_folder)
    calibration = Calibration.of(job, parts)
    io.save(parts.body, job.work / "float.onnx")
    if settings.precision == "int8":
        recipe = Recipe(kept=frozenset(prepared.match_nodes(settings.keep_float or [], "keep_float")))
        result = quantize(parts.body, recipe, calibration, OPENVINO)
        io.save(result.float_model, job.work / "rewritten.onnx")
        add_quantizers(result.float_model, result.plan)
        io.save(result.float_model, job.work / "int8.onnx")
        write_json(folder / "layers.json", result.explanation)
        layers = result.explanation["layers"]
        count, share = sum(row["precision"] == "int8" for row in layers), result.explanation["integer_share"]
        say(f"{job.name}: {count} of {len(layers)} layers in integers, {share:.0%} of the arithmetic")
    parts.save_ends(folder)
    write_reference(job.work, parts, calibration.samples)
    tensors = {"inputs": parts.inputs, "outputs": parts.outputs}
    write_json(job.work / "body.json", {"tensors": tensors, "cut": parts.describe() if settings.cut else None})


if __name__ == "__main__":
    run(main)
