"""`coreml`, first step: cuts and rewrites the graph, and hands it over with samples and the source's outputs."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import onnx_ir as ir

from stages.lib.convert.proof import SAME, Proof, Run
from stages.lib.convert.reference import REPORT, Replay, cut_model, first_fault, is_stepped
from stages.lib.declare.preprocess import Preprocess
from stages.lib.graph import io
from stages.lib.graph.nodes import attribute, dtype, name_of, shape, source
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.runtime import Session
from stages.lib.graph.session import Chain
from stages.lib.samples.samples import Sample, Samples
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.targets.coreml.adapt import WIDE_FLOATS, adapt, finish, retype
from stages.targets.coreml.features import Arrays, Features
from stages.targets.coreml.handoff import PICKED, PICKING_OPS, Handoff, Picks, following
from stages.targets.coreml.naming import append_decoder, choose_features, read_classes
from stages.targets.coreml.rules import check_support, warn_of_computed_weights
from stages.targets.coreml.settings import CoremlSettings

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
        classes = append_decoder(job, parts.body, prepared.interface, examples, classes or job.task.names or None)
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


def package_inputs(sample: Sample, samples: Samples, chain: Chain, features: Features) -> tuple[Arrays, Arrays]:
    """The body's inputs, and the package's. With an image input, both are made of the same 8-bit pixels."""
    tensors = chain.before(sample.feeds)
    pixels: dict[str, np.ndarray] = {name: samples.pixels_of(sample, name) for name in features.pixel_inputs}
    normalised = {name: samples.images[name].normalise(each) for name, each in pixels.items()}
    return tensors | normalised, features.feed(tensors | pixels)


def start_proof(
    body: ir.Model,
    adapted: ir.Model,
    features: Features,
    samples: Iterable[tuple[Arrays, Arrays]],
    replay: Replay,
    synthetic: bool,
) -> Proof:
    """Each sample is a pair: the body's inputs, and the package's."""
    # The rule for `select_last_index` counts from the other end.
    picking = [node for node in body.graph if node.op_type in PICKING_OPS and not attribute(node, "select_last_index")]
    chosen = [name_of(node.outputs[-1]) for node in picking]
    session = Session(body, optimize=False, fetch=[*(output.tensor for output in features.outputs), *chosen])
    proof = Proof([], [], stepped=is_stepped(adapted.graph), synthetic=synthetic)
    for tensors, inputs in samples:
        results = session.run({name: _widened(array) for name, array in tensors.items()})
        proof.inputs.append(inputs | {PICKED + name: results[name] for name in chosen})
        proof.expected.append({each.name: each.from_tensor(results[each.tensor]) for each in features.outputs})

    def run(model: ir.Model) -> Run:
        return following(_TieFollowingSession(model, features).run)

    proof.require("the rewritten ONNX graph", run(adapted), SAME, REPORT, lambda: first_fault(proof, SAME, replay, run))
    return proof


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.kind == "f" else array


class _TieFollowingSession:
    """Runs a graph whose picking nodes follow the source's choice in a tie: one more run for each such node."""

    def __init__(self, model: ir.Model, features: Features) -> None:
        """Its inputs and outputs are those of `features`, in order, whatever their names are so far."""
        model = model.clone()
        graph = model.graph
        self._inputs = {name_of(value): each.name for value, each in zip(graph.inputs, features.inputs, strict=True)}
        self._outputs = dict(zip(features.output_types, map(name_of, graph.outputs), strict=True))
        self._nodes = [node for node in graph if node.op_type in PICKING_OPS]
        self._given = []
        for node in self._nodes:
            own = node.outputs[-1]
            given = ir.Value(name=f"given/{own.name}", shape=own.shape, type=own.type)
            own.replace_all_uses_with(given)
            graph.inputs.append(given)
            self._given.append(given)
        seen = [name_of(value) for node in self._nodes for value in (source(node), node.outputs[-1])]
        self._session = Session(model, optimize=False, fetch=[*self._outputs.values(), *seen])

    def run(self, feeds: Arrays, picks: Picks) -> Arrays:
        feeds = {name: feeds[feature] for name, feature in self._inputs.items()}
        feeds |= {name_of(value): np.zeros(shape(value), dtype(value)) for value in self._given}
        for node, given in zip(self._nodes, self._given, strict=True):
            results = self._session.run(feeds)
            scores, own = results[name_of(source(node))], results[name_of(node.outputs[-1])]
            feeds[name_of(given)] = picks.settle(
                scores, own, attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
            )
        results = self._session.run(feeds)
        return {feature: results[name] for feature, name in self._outputs.items()}
