"""`coreml`, second step: converts, proves each step, compresses, and saves the package with its metadata."""

import json
import shutil
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx

from stages.lib.convert.proof import HALF, LOSSY, SAME, Proof, Standard, checks_folder
from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.declare.preprocess import Preprocess
from stages.lib.graph.interface import ImageSpec
from stages.lib.step.console import say, warn
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.lib.step.provenance import write_provenance
from stages.targets.coreml.backend import compress, to_model
from stages.targets.coreml.features import (
    CLASS_LABEL,
    CLASS_PROBABILITIES,
    CONFIDENCE,
    COORDINATES,
    PACKAGE,
    Feature,
    Features,
)
from stages.targets.coreml.handoff import TIE_IN_FP16, Handoff, following
from stages.targets.coreml.interpreter import Interpreter
from stages.targets.coreml.package import check_platform, read_spec, with_nms, write_spec
from stages.targets.coreml.precision import choose_fp32
from stages.targets.coreml.settings import CoremlSettings
from stages.targets.coreml.tools import Operation, ScopeSource

ASKED = "listed in `keep_fp32`"
SAVED = "the saved package"
_COMPRESSED = replace(LOSSY, doubtful_db=15)
DATE = "com.github.apple.coremltools.conversion_date"
HEAD_NOTE = "head.onnx computes its inputs."
TAIL_NOTE = "tail.onnx computes the source's outputs from its own."
OUTPUT_TEXTS = {
    CLASS_LABEL: "The most likely class.",
    CLASS_PROBABILITIES: "The probability of each class.",
    CONFIDENCE: "A row for each box, with its score in the column of its class, and 0 elsewhere.",
    COORDINATES: "A row for each box: centre x, centre y, width and height, as fractions of the input image.",
}


def main(job: Job) -> None:
    settings = CoremlSettings.of(job)
    handoff, folder = Handoff(job.work), job.out_folder(job.artifact_folder)
    proof, features = Proof.load(handoff.folder), handoff.read_features()

    def seal() -> None:
        spec = read_spec(folder / PACKAGE)
        if settings.nms:
            spec = with_nms(spec, settings.nms, features.classes or ())
        describe(spec.description, features, job, read_json(handoff.metadata))
        write_spec(folder / PACKAGE, spec)

    kept = build_package(handoff, settings, proof, folder / PACKAGE, job.logs, seal)
    proof.publish(SAVED, job.out_folder(checks_folder(job)))
    surveyed = settings.surveys_fp16 and not proof.synthetic
    more = {"features": features.to_json(), "pixel_inputs": features.pixel_inputs, "kept_fp32": kept}
    write_provenance(job, folder, calibrated=surveyed, cut=read_json(handoff.cut), **more)


def build_package(
    handoff: Handoff, settings: CoremlSettings, proof: Proof, package: Path, logs: Path, seal: Callable[[], None]
) -> list[dict[str, str]]:
    """Returns the ops that stay in fp32. `seal` makes the last changes to the package, before its last proof."""
    check_platform()
    features, target, half = handoff.read_features(), settings.deployment_target, settings.precision == "fp16"
    other = f"Try `toolchain: {settings.other_toolchain}`, or a `cut`."
    # Each route imports only in its own toolchain.
    if settings.toolchain == "coreml":
        from stages.targets.coreml.direct import convert
    else:
        from stages.targets.coreml.traced import convert
    with _converter_errors(logs, other):
        program = convert(onnx.load(handoff.graph), features, target, proof)
    interpreter = Interpreter(program)
    proof.require("the MIL program in fp32", following(interpreter.run), SAME, other)
    chosen = _kept_in_fp32(interpreter, handoff, settings, proof.synthetic) if half else {}
    kept = [
        {"op": op.name, "node": _node_of(op), "type": op.op_type, "reason": reason} for op, reason in chosen.items()
    ]
    del interpreter, chosen

    with _converter_errors(logs, other):
        to_model(program, features, target, {row["op"] for row in kept} if half else None).save(str(package))
    del program

    def prove(label: str, standard: Standard, advice: str) -> None:
        run = Interpreter.of_package(package).run
        proof.require(label, following(run) if standard is SAME else following(run, TIE_IN_FP16), standard, advice)

    standard, advice = (HALF, _fp16_advice(settings, proof)) if half else (SAME, other)
    if settings.compress != "none":
        prove("the package before compression", standard, advice)
        with _converter_errors(logs, "Try another `compress`."):
            compressed = compress(package, settings.compress)
        shutil.rmtree(package)
        compressed.save(str(package))
        standard, advice = _COMPRESSED, "Check its metrics, and try a milder `compress`."
    seal()
    prove(SAVED, standard, advice)
    return kept


def _kept_in_fp32(
    interpreter: Interpreter, handoff: Handoff, settings: CoremlSettings, synthetic: bool
) -> dict[Operation, str]:
    samples = [partial(handoff.read, "inputs", index) for index in handoff.indices("inputs")]
    if not settings.surveys_fp16:
        present = sorted({op.op_type for op in interpreter.ops})
        for name in settings.keep_fp32:
            if name not in present:
                raise UserError(
                    f"`keep_fp32`: no op is a {name!r}.{suggest(name, present)} They are {listing(present, 60)}."
                )
        chosen = {op: ASKED for op in interpreter.ops if op.op_type in settings.keep_fp32}
    else:
        if synthetic:
            warn("`keep_fp32: auto` has no samples to find overflows with. Give the model `images`.")
        chosen = choose_fp32(interpreter, [] if synthetic else samples)
        if not chosen and not synthetic:
            say(f"keep_fp32: on {len(samples)} samples, none of the {len(interpreter.ops)} ops needs fp32")
    for reason in dict.fromkeys(chosen.values()):
        ops = [op for op in chosen if chosen[op] == reason]
        kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(op.op_type for op in ops).items())
        share = f"{len(ops)} of {len(interpreter.ops)} ops"
        say(f"keep_fp32: {share} stay in fp32 ({reason}): {kinds}; first {_node_of(ops[0])}")
    return chosen


def _node_of(op: Operation) -> str:
    """A trace numbers its ops, but each lies in a module that is named after the ONNX node."""
    modules = op.scopes.get(ScopeSource.TORCHSCRIPT_MODULE_NAME)
    return str(modules[0] if modules else op.name)


def _fp16_advice(settings: CoremlSettings, proof: Proof) -> str:
    if not settings.surveys_fp16:
        first = "Use `keep_fp32: auto`"
    else:
        first = "Give the model `images`" if proof.synthetic else "List op types in `keep_fp32`"
    return f"In fp32 it is right, so fp16 is the cause. {first}, or set `precision: fp32`."


@contextmanager
def _converter_errors(logs: Path, advice: str) -> Iterator[None]:
    """The converters raise all kinds of error for a graph that they cannot take."""
    try:
        yield
    except (UserError, MemoryError, OSError):
        raise
    except Exception as error:
        (logs / "converter.txt").write_text(traceback.format_exc())
        message = " ".join(str(error).split())[:400]
        raise UserError(f"the converter failed: {message} ({type(error).__name__}). {advice}") from error


def describe(description: Any, features: Features, job: Job, exported: Mapping[str, str]) -> None:
    """Fills in the ModelDescription that Xcode shows. `exported` holds the exporter's fields, such as the stride."""
    settings, source = CoremlSettings.of(job), read_json(job.graph_folder / "source.json")
    given, metadata = settings.metadata, description.metadata
    images = {image["name"]: image for image in read_json(job.graph_folder / "interface.json")["images"]}
    image_texts = {
        each.name: _image_text(each, images[each.tensor], job.preprocess)
        for each in features.inputs
        if each.tensor in images
    }
    tensor_texts = {each.name: f"The ONNX tensor {each.tensor}." for each in (*features.inputs, *features.outputs)}
    texts = OUTPUT_TEXTS | tensor_texts | image_texts
    for feature in (*description.input, *description.output):
        feature.shortDescription = given.descriptions.get(feature.name, texts[feature.name])

    summary = [f"Converted from {PurePosixPath(source['path']).name} (SHA-256 {source['sha256'][:12]})."]
    summary += [f"{name}: {text}" for name, text in image_texts.items()]
    summary += [HEAD_NOTE] if settings.cut and settings.cut.inputs else []
    summary += [TAIL_NOTE] if settings.cut and settings.cut.outputs else []
    metadata.shortDescription = " ".join(summary) if given.description is None else given.description
    metadata.author, metadata.license = given.author or "", given.license or ""
    metadata.versionString = given.version or ""

    fields = {**exported, "edgekiln.source": source["path"], "edgekiln.source_sha256": source["sha256"]}
    for image in list(images.values())[:1]:
        resolved = {"input": image["name"], "layout": image["layout"], "size": image["size"]}
        fields["edgekiln.preprocess"] = json.dumps(job.preprocess.to_json() | resolved)
    if features.classes:
        fields["classes"] = json.dumps(features.classes, ensure_ascii=False)
    metadata.userDefined.pop(DATE, None)
    metadata.userDefined.update(fields | given.user)


def _image_text(feature: Feature, image: ImageSpec, preprocess: Preprocess) -> str:
    if preprocess.function:
        return f"An image, as {preprocess.function} prepares it."
    height, width = image["size"]
    size = f"{width} x {height}"
    scaled = f"to a short side of {preprocess.short_side}" if preprocess.short_side else "to cover the frame"
    fitted = {
        "stretch": f"stretched to {size}",
        "letterbox": f"scaled to fit {size} and padded with {preprocess.pad}, aligned {preprocess.align}",
        "crop": f"scaled {scaled} and centre-cropped to {size}",
    }[preprocess.resize]
    color = "gray" if image["channels"] == 1 else preprocess.color.upper()
    if feature.color:
        return f"A {'gray' if color == 'gray' else 'colour'} image, {fitted}. The package normalises it."
    values = "pixels in 0-255"
    if np.dtype(feature.tensor_dtype).kind == "f":
        values = f"(pixel - {_numbers(preprocess.mean)}) / {_numbers(preprocess.std)}, with {values}"
    return f"An image {fitted}, as {color} in {image['layout'].upper()} order: {values}."


def _numbers(value: float | list[float]) -> str:
    return f"[{', '.join(map(_numbers, value))}]" if isinstance(value, list) else f"{value:g}"
