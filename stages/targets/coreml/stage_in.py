"""`coreml`, first step: cuts and rewrites the graph, and hands it over with samples and the source's outputs."""

from collections.abc import Iterable
from functools import partial

import onnx_ir as ir

from stages.lib.convert.reference import cut_model
from stages.lib.declare.preprocess import Preprocess
from stages.lib.graph import io
from stages.lib.graph.prepared import Prepared
from stages.lib.samples.samples import Samples
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.targets.coreml.adapt import WIDE_FLOATS, adapt, finish, retype
from stages.targets.coreml.features import Arrays, Features
from stages.targets.coreml.handoff import Handoff
from stages.targets.coreml.inputs import package_inputs
from stages.targets.coreml.naming import choose_features, read_classes
from stages.targets.coreml.nms_inputs import append_decoder
from stages.targets.coreml.reference import start_proof
from stages.targets.coreml.settings import CoremlSettings
from stages.targets.coreml.support import check_support, warn_of_computed_weights

PARITY_SAMPLES = 2
# `keep_fp32: auto` runs every op twice on each.
SURVEY_SAMPLES = 8


def main(job: Job) -> None:
    settings, handoff = CoremlSettings.of(job), Handoff(job.work)
    prepared = Prepared.load(job.graph_folder)
    parts = cut_model(prepared, settings.cut)
    write_json(handoff.cut, parts.describe() if settings.cut else None)
    write_json(handoff.metadata, dict(prepared.model.metadata_props))
    samples = Samples.of(job, "calibration", SURVEY_SAMPLES if settings.surveys_fp16 else PARITY_SAMPLES)
    chain, classes = parts.chain(optimize=False), read_classes(job)
    if settings.nms:
        examples = [chain.before(samples.load(index).feeds) for index in range(min(len(samples), PARITY_SAMPLES))]
        classes = append_decoder(job, parts.body, prepared.interface, examples, classes or job.task.classes)
        parts.tail = None
    parts.save_ends(job.out_folder(job.artifact_folder))

    features = choose_features(job, parts.body.graph, prepared.interface, classes)
    adapted = rewrite(parts.body, prepared.model.graph, features, job.preprocess, settings)
    fed = (package_inputs(sample, samples, chain, features) for sample in samples)
    hand_over(handoff, parts.body, adapted, features, fed, job.preprocess, samples.synthetic)


def rewrite(
    body: ir.Model, source: ir.Graph, features: Features, preprocess: Preprocess, settings: CoremlSettings
) -> ir.Model:
    """Widens a half-precision body in place, so that its own rounding does not count as a conversion error."""
    retype(body.graph, WIDE_FLOATS)
    adapted = adapt(body, features, preprocess)
    check_support(adapted.graph, source, settings.toolchain)
    warn_of_computed_weights(adapted.graph)
    finish(adapted, features)
    return adapted


def hand_over(
    handoff: Handoff,
    body: ir.Model,
    adapted: ir.Model,
    features: Features,
    samples: Iterable[tuple[Arrays, Arrays]],
    preprocess: Preprocess,
    synthetic: bool,
) -> None:
    """Each sample is a pair: the body's inputs, and the package's."""
    checked = []
    for index, (tensors, inputs) in enumerate(samples):
        handoff.write("inputs", index, inputs)
        if index < PARITY_SAMPLES:
            checked.append((tensors, inputs))
    start_proof(body, adapted, features, checked, partial(adapt, body, features, preprocess), synthetic).save(
        handoff.folder
    )
    handoff.write_features(features)
    io.save(adapted, handoff.graph)
