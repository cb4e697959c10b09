"""`litert`, first step: cuts, quantizes and converts the graph, and hands the programs to the litert toolchain."""

from stages.lib.core.console import say, warn
from stages.lib.core.errors import listing
from stages.lib.core.files import write_json
from stages.lib.core.job import Job, run
from stages.lib.graph.cut import cut_model
from stages.lib.graph.prepared import Prepared
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.recipe import Recipe
from stages.lib.scoring.reference import write_reference
from stages.targets.litert.conversion import Converter
from stages.targets.litert.finish import with_half_weights
from stages.targets.litert.handoff import Handoff
from stages.targets.litert.int8 import to_int8
from stages.targets.litert.settings import LitertSettings


def main(job: Job) -> None:
    settings, prepared = LitertSettings.of(job), Prepared.load(job.graph_folder)
    parts, folder = cut_model(prepared, settings.cut), job.out_folder(job.artifact_folder)
    layouts = {image["name"]: image["layout"] for image in prepared.interface["images"]}
    converter = Converter(prepared.model.graph, layouts)
    plain, calibration = converter.to_float(parts.body), Calibration.of(job, parts)
    artifact, rewritten = plain, None
    if settings.precision == "fp16":
        artifact, too_large = with_half_weights(plain)
        if too_large:
            warn(f"the weights of {listing(too_large)} do not fit float16, and are stored in float32.")
    elif settings.precision == "int8":
        recipe = Recipe(kept=frozenset(prepared.match_nodes(settings.keep_float or [], "keep_float")))
        result = to_int8(parts.body, plain, converter, recipe, calibration, settings.is_integer_only)
        artifact, rewritten, layers = result.program, result.rewritten, result.explanation["layers"]
        write_json(folder / "layers.json", result.explanation)
        count, share = sum(row["precision"] == "int8" for row in layers), result.explanation["integer_share"]
        say(f"{job.name}: {count} of {len(layers)} layers in integers, {share:.0%} of the arithmetic")
    parts.save_ends(folder)
    write_reference(job.work, parts, calibration.samples)
    Handoff(artifact, plain, rewritten, parts.describe() if settings.cut else None).save(job.work)


if __name__ == "__main__":
    run(main)
