"""quantize@NAME: builds the file, or copies one that `from` names, and proves it in ONNX Runtime."""

import shutil
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from stages.lib.convert.conversion import body_proof, built_in_decoder, pixel_inputs, prove_recipe, wrapping_record
from stages.lib.convert.decoder import BuiltInDecoder
from stages.lib.convert.decoder import main as check_boxes
from stages.lib.convert.pixels import PixelInputs
from stages.lib.convert.proof import (
    AS_SIMULATED,
    HALF,
    LOSSY,
    UNDECODED,
    DecodedRuns,
    Proof,
    Standard,
    checks_folder,
    undecoded_folder,
)
from stages.lib.convert.reference import cut_model, first_fault
from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.declare.notices import optimizer_message
from stages.lib.graph import io
from stages.lib.graph.nodes import name_of
from stages.lib.graph.prepared import Prepared, check_other_size, open_axes_record, restore_axis_names
from stages.lib.graph.runtime import RuntimeRefusal, Session
from stages.lib.graph.session import OnnxPredictor
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.quantize import Quantized
from stages.lib.int8.recipe import Recipe
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import say, warn
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.lib.step.provenance import write_provenance
from stages.targets.quantize.modes import build
from stages.targets.quantize.optimizer_check import gross_difference
from stages.targets.quantize.settings import QuantizeSettings

MODEL = "model.onnx"
RESERVED = ("model.onnx", "head.onnx", "tail.onnx", "provenance.json", "layers.json")


def main(job: Job) -> None:
    settings = QuantizeSettings.of(job)
    prepared = Prepared.load_open(job.graph_folder)
    parts = cut_model(prepared, settings.cut)
    folder = job.out_folder(job.artifact_folder)
    calibration = Calibration.of(job, parts)
    pixels = pixel_inputs(job, prepared, parts.body)
    is_own_recipe = settings.is_static and settings.automatic
    proof = body_proof(parts.body, calibration, is_own_recipe, pixels)
    decoder = built_in_decoder(job, prepared, parts.body, proof)
    chosen, calibrated = None, False
    if (path := job.file("from")) is not None:
        copy_model(path, parts.body, folder)
    else:
        result = build(parts.body.clone(), read_recipe(job, prepared, parts.body), calibration)
        restore_axis_names(result.model, prepared.interface)
        io.save(result.model, folder / MODEL)
        write_json(folder / "layers.json", result.explanation)
        say(f"{job.name}: {result.summary}")
        chosen, calibrated = result.chosen, result.calibrated
        del result
    label = settings.from_ or MODEL
    try:
        saved = Session(folder / MODEL)
        standard = prove_saved(saved, label, settings, proof, chosen)
        check_other_size(partial(calibration.chain.run, saved), prepared, label)
    except RuntimeRefusal as error:
        raise UserError(str(error).replace(str(folder / MODEL), label)) from None
    del saved, chosen
    if settings.from_ or settings.mode != "fp16":
        check_optimizer(job, folder / MODEL, parts.body, calibration)
    if pixels.images or decoder:
        restore_axis_names(source := parts.body.clone(), prepared.interface)
        wrap(job, source, proof, standard, pixels, decoder)
        parts.tail = None if decoder else parts.tail
    proof.publish(label, job.out_folder(checks_folder(job)))
    for end in (parts.head, parts.tail):
        restore_axis_names(end, prepared.interface)
    parts.save_ends(folder)
    cut = parts.describe() if settings.cut else None
    more = open_axes_record(prepared.interface) | wrapping_record(pixels, decoder)
    write_provenance(job, folder, calibrated=calibrated, cut=cut, **more)


def read_recipe(job: Job, prepared: Prepared, body: ir.Model) -> Recipe:
    settings = QuantizeSettings.of(job)
    present = {node.op_type for node in body.graph.all_nodes()}
    for op_type in settings.op_types or []:
        if op_type not in present and not onnx.defs.has(op_type):
            raise UserError(f"op_types: ONNX has no operator {op_type!r}.{suggest(op_type, present)}")
    listed = settings.keep_float
    patterns = [] if listed == "auto" else [pattern for pattern in listed if pattern != "auto"]
    kept = prepared.match_nodes(patterns, "keep_float")
    if kept and not kept & {node.name for node in body.graph.all_nodes()}:
        warn("keep_float names only nodes outside the cut, which stay float anyway.")
    return Recipe.from_settings(settings, kept)


def prove_saved(
    saved: Session, label: str, settings: QuantizeSettings, proof: Proof, chosen: Quantized | None
) -> Standard:
    """`saved` runs the file as a stock ONNX Runtime does. Only the default recipe has a simulation to hold it to."""
    if chosen is None:
        standard = HALF if settings.mode == "fp16" and not settings.from_ else LOSSY
        proof.require(label, saved.run, standard, "List the nodes that overflow or lose most in `keep_float`.")
        return standard

    def blame() -> str:
        optimizer = "It is right with ONNX Runtime's optimizer off, so the runtime fuses some of its nodes wrongly."
        return first_fault(proof, AS_SIMULATED, chosen.finished) or optimizer

    prove_recipe(proof, chosen)
    proof.require(label, saved.run, AS_SIMULATED, "List the nodes concerned in `keep_float`, after `auto`.", blame)
    return AS_SIMULATED


def wrap(
    job: Job, source: ir.Model, proof: Proof, standard: Standard, pixels: PixelInputs, decoder: BuiltInDecoder | None
) -> None:
    """Adds `input: image` and `nms` to the saved file and proves it again. The float twin gets them too."""
    folder, checks = job.out_folder(job.artifact_folder), job.out_folder(checks_folder(job))
    record, proof.inputs = wrapping_record(pixels, decoder), [*map(pixels.as_pixels, proof.inputs)]
    # Large weights are read from their file only when they are needed, so it must stay until the new one is saved.
    (plain := job.work / "plain").mkdir()
    for file in folder.glob(f"{MODEL}*"):
        shutil.move(file, plain)
    model, source = pixels.added_to(io.load(plain / MODEL)), pixels.added_to(source)
    io.save(model, path := (undecoded_folder(job) if decoder else folder) / MODEL)
    undecoded = Session(path)
    proof.require(MODEL, undecoded.run, standard, "Use `input: tensor`.")
    io.save(decoder.added_to(source) if decoder else source, job.out_file(checks_folder(job) / "float" / MODEL))
    write_json(checks / "float/provenance.json", record)
    SampleStore(checks).write("inputs", 0, proof.inputs[0])
    if decoder:
        io.save(decoder.added_to(model), folder / MODEL)
        for label, run in ((UNDECODED, undecoded.run), (MODEL, OnnxPredictor(folder, record).predict)):
            DecodedRuns(job.work).add(label, map(run, proof.inputs))
        check_boxes(job)


def check_optimizer(job: Job, path: Path, body: ir.Model, calibration: Calibration) -> None:
    """edgekiln's own recipe must mean the same with and without the optimizer. Other files are only called out."""
    samples = (calibration.inputs(index) for index in range(len(calibration.samples)))
    if (found := gross_difference(io.load(path), body, samples)) is None:
        return
    settings, message = QuantizeSettings.of(job), optimizer_message(*found)
    if settings.is_static and settings.automatic:
        raise UserError(message)
    warn(f"{job.name}: {message}")


def copy_model(path: Path, body: ir.Model, folder: Path) -> None:
    _check_interface(path, io.load(path).graph, body.graph)
    shutil.copyfile(path, folder / "model.onnx")
    for file in io.external_files(path):
        location = file.relative_to(path.parent)
        if str(location) in RESERVED:
            raise UserError(f"{path} keeps its weights in {location}, a name that the artifact needs. Rename it.")
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / location)


def _check_interface(path: Path, theirs: ir.Graph, ours: ir.Graph) -> None:
    advice = "`from` takes a file with the inputs and outputs of `model`, or of the body that `cut` names."
    inputs = [value for value in theirs.inputs if not value.is_initializer()]
    for what, needed, offered, lacking in (
        ("input", inputs, ours.inputs, "the float model"),
        ("output", ours.outputs, theirs.outputs, str(path)),
    ):
        by_name = {name_of(value): value for value in offered}
        for value in needed:
            other = by_name.get(name_of(value))
            if other is None:
                raise UserError(f"{lacking} has no {what} {value.name!r}, only {listing(map(repr, by_name))}. {advice}")
            if value.dtype != other.dtype or not _shapes_fit(value.shape, other.shape):
                forms = f"{value.dtype} {value.shape} in one and {other.dtype} {other.shape} in the other"
                raise UserError(f"{path} does not fit the float model: {what} {value.name!r} is {forms}. {advice}")


def _shapes_fit(first: ir.Shape | None, second: ir.Shape | None) -> bool:
    if first is None or second is None:
        return True
    pairs = [pair for pair in zip(first, second, strict=False) if all(isinstance(n, int) and n > 0 for n in pair)]
    return len(first) == len(second) and all(one == other for one, other in pairs)
