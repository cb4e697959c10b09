"""Checks a source model, and turns it into the prepared graph that every target starts from."""

from dataclasses import dataclass, field, replace
from typing import cast

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import (
    ClearMetadataAndDocStringPass,
    RemoveInitializersFromInputsPass,
    RemoveUnusedOpsetsPass,
    TopologicalSortPass,
)

from stages.lib.convert.proof import HALF, UNCHANGED, Run
from stages.lib.convert.reference import picked_outputs, probes, prove_graph, reference, runner
from stages.lib.declare.errors import UserError, listing
from stages.lib.graph.builder import Watch
from stages.lib.graph.interface import Interface, OutputSpec, probe_feeds
from stages.lib.graph.io import LOWEST_IR_VERSION, lowest_ir_version
from stages.lib.graph.nodes import name_of
from stages.lib.graph.prepared import Prepared, SourceScales
from stages.lib.rewrite.passes import Pass, run_passes
from stages.lib.step.console import say, warn
from stages.prepare.composite import expand_composites
from stages.prepare.folding import annotate, fix_input_shapes, fold_constants
from stages.prepare.interface import (
    OPEN_AXES,
    build_in,
    check_open_in_source,
    declared_axis_names,
    describe,
    fit_states,
    mark_open_dims,
    other_input_shapes,
    resolve_inputs,
    roles_of_open_axes,
)
from stages.prepare.naming import Aliases, chained, inline_functions, name_nodes, surviving
from stages.prepare.opset import correct_spatial_flags, raise_opset, upcast
from stages.prepare.quantizers import ADVICE, has_quantizers, remove_quantizers
from stages.prepare.resizing import resize
from stages.prepare.settings import PrepareSettings

# The source itself rounds to float16 after every node.
_WIDENED = replace(HALF, least_db=20, doubtful_db=20)
# What the pinned ONNX Runtime runs.
OLDEST_OPSET, NEWEST_OPSET = 7, 28

_RUNTIME_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}
_QUANTIZED = (
    "DynamicQuantize",
    "QLinear",
    "QGemm",
    "ConvInteger",
    "MatMulInteger",
    "MatMulNBits",
    "MatMulBnb4",
    "MatMulFpQ4",
    "QAttention",
    "QMoE",
)
# One of ONNX Runtime's own operators multiplies matrices if its name has one of these words.
_LAYER_WORDS = ("Conv", "Gemm", "MatMul", "Attention", "LSTM", "MoE", "DeltaNet", "Search", "Sampling")
_USE_THE_ORIGINAL = "Use the file as it was exported, before ONNX Runtime's optimizer or tools saved it."


@dataclass
class Preparation:
    """What the passes of `prepare` work on."""

    model: ir.Model
    settings: PrepareSettings
    label: str
    keep_open: bool
    run_source: Run
    aliases: Aliases
    watch: Watch | None = None
    widened: bool = False
    scales: SourceScales | None = None
    interface: Interface = field(init=False)
    open_inputs: list[str] = field(init=False)


def prepare(model: ir.Model, settings: PrepareSettings, label: str, *, keep_open: bool = False) -> Prepared:
    """Nothing is fused, so the tensors and nodes that a viewer shows are still there.

    Every shape is fixed, unless `keep_open` asks for the graph that keeps `settings.open_axes` open.
    """
    aliases = name_nodes(model)
    check_supported(model, label)
    _make_loadable(model, label)
    run_source = runner(model)

    def replay(watch: Watch | None = None) -> Preparation:
        return run_passes(Preparation(model.clone(), settings, label, keep_open, run_source, aliases, watch), PASSES)

    done = replay()
    if done.widened and not keep_open:
        warn(f"{label} is in float16. It is widened to float32, inputs and outputs too, and artifacts start from that.")
    proof = reference(done.model, probes(done.interface), run=done.run_source)
    advice = "A model that draws random numbers cannot be checked; otherwise try a newer export."
    prove_graph(
        proof, f"{label}, once it is prepared,", done.model, replay, _WIDENED if done.widened else UNCHANGED, advice
    )
    source_names = [name_of(node) for node in model.graph.all_nodes()]
    if settings.size and done.interface["image"] and done.interface["image"]["size"] != list(settings.size):
        fit_to_size(done.model, done.interface, settings, label)
    return Prepared(done.model, done.interface, surviving(done.aliases, source_names, done.model), scales=done.scales)


def fit_to_size(model: ir.Model, interface: Interface, settings: PrepareSettings, label: str) -> None:
    """Every image input of the first one's exported size gets `preprocess.size`."""
    exported, size = interface["images"][0]["size"], list(settings.size or ())
    run_exported, samples = runner(model.clone()), probes(interface)
    specs = {spec["name"]: spec for spec in interface["inputs"]}
    images = [image for image in interface["images"] if image["size"] == exported]
    before = {image["name"]: specs[image["name"]]["shape"] for image in images}
    for image in images:
        lengths = dict(zip(image["layout"], before[image["name"]], strict=True)) | dict(zip("hw", size, strict=True))
        image["size"], specs[image["name"]]["shape"] = size, [*lengths.values()]
    interface["image"] = interface["images"][0]
    try:
        if settings.open_axes or any("from" in spec for spec in specs.values()):
            raise UserError("`open_axes` and a state each need the size that was exported.")
        changes = resize(model, {name: specs[name]["shape"] for name in before})
        resize(back := model.clone(), before)
        reference(back, samples, run=run_exported).require(
            "Taken back to that size, the graph", runner(back), UNCHANGED, ""
        )
        runner(model)(probe_feeds(interface))
    except UserError as error:
        raise UserError(
            f"`preprocess.size` is {size}, and {label} was exported at {exported}. It does not fit another size: "
            f"{error} Remove `size`, or export the model at that size."
        ) from None
    interface["outputs"] = [cast(OutputSpec, describe(value)) for value in model.graph.outputs]
    # Ultralytics states the size there.
    model.metadata_props.pop("imgsz", None)
    rewritten = listing(f"{count} {what}{'s' * (count > 1)}" for what, count in changes.items()) or "no constant"
    say(f"{label} was exported at {exported}, and is fitted to {size}, with {rewritten} worked out again.")


def _make_loadable(model: ir.Model, label: str) -> None:
    """Corrects what exporters get wrong and ONNX Runtime refuses. No result changes."""
    model.ir_version = max(model.ir_version, LOWEST_IR_VERSION)
    RemoveInitializersFromInputsPass()(model)
    try:
        TopologicalSortPass()(model)
    except ValueError:
        raise UserError(f"{label} is not a valid ONNX graph: its nodes form a cycle.") from None
    correct_spatial_flags(model)


def inline(state: Preparation) -> None:
    state.aliases = state.aliases | inline_functions(state.model)


def raise_old_opset(state: Preparation) -> None:
    state.model, replaced = raise_opset(state.model)
    state.aliases = chained(state.aliases, replaced)


def widen_halves(state: Preparation) -> None:
    state.widened = upcast(state.model)


def read_interface(state: Preparation) -> None:
    graph, wanted = state.model.graph, state.settings.open_axes
    interface = state.interface = resolve_inputs(graph, state.settings)
    fit_states(graph, interface, run_source := state.run_source)
    fixed = [
        name for name, setting in state.settings.inputs.items() if isinstance(setting, dict) and "fixed" in setting
    ]
    values = build_in(graph, interface, fixed)
    state.run_source = lambda feeds: run_source(feeds | values)
    roles = roles_of_open_axes(graph, interface)
    check_open_in_source(wanted, roles, state.label)
    interface["open_in_source"] = [axis for axis in OPEN_AXES if any(axis in each for each in roles.values())]
    state.open_inputs = [name for name in roles if state.keep_open and set(roles[name]) & set(wanted)]
    if state.keep_open:
        interface["open"] = {
            "axes": wanted,
            "axis_names": declared_axis_names(graph, roles),
            "other_shapes": other_input_shapes(state.run_source, interface, roles, wanted, state.label),
        }


def unround(state: Preparation) -> None:
    """From here on, the source is the graph without its rounding."""
    if not has_quantizers(state.model):
        return
    remove_quantizers(rounding := state.model.clone(), state.label, keep_rounding=True)
    proof = reference(rounding, probes(state.interface), run=state.run_source)
    proof.require(f"{state.label}, with its quantizers written out,", runner(rounding), _WIDENED, ADVICE)
    state.scales = remove_quantizers(state.model, state.label)
    state.run_source, state.watch = runner(state.model), None


def simplify(state: Preparation) -> None:
    """Folds constants, writes composite operators out, and gives each tensor the shape that it has for the samples."""
    model, feeds = state.model, probe_feeds(state.interface)
    fix_input_shapes(model.graph, state.interface)
    # Until the open axes are marked again, the graph cannot run on every probe.
    watch = None if state.keep_open else state.watch
    # One operator's definition may use another composite operator.
    while True:
        fold_constants(model, feeds, state.open_inputs)
        annotate(model, feeds)
        name_nodes(model)
        if watch:
            watch("constants were folded", model)
        if not (expanded := expand_composites(model, watch)):
            break
        state.aliases = chained(state.aliases, expanded)
    check_no_hidden_layers(model, state.label)
    state.interface["outputs"] = [cast(OutputSpec, describe(value)) for value in model.graph.outputs]
    state.interface["picked"] = picked_outputs(model.graph)
    if opened := state.interface["open"]:
        mark_open_dims(model, probe_feeds(state.interface, shapes=opened["other_shapes"]))


def drop_metadata(state: Preparation) -> None:
    """Exporters leave stack traces there, with the paths of the machine that they ran on."""
    RemoveUnusedOpsetsPass()(state.model)
    state.model.ir_version = lowest_ir_version(state.model)
    ClearMetadataAndDocStringPass()(state.model)


PASSES: list[Pass[Preparation]] = [
    inline,  # First, since onnx's converter does not look into functions.
    raise_old_opset,
    widen_halves,
    read_interface,  # Once the inputs have their types, and while they still have the source's shapes.
    unround,  # Before its weights are folded.
    simplify,
    drop_metadata,
]


def check_supported(model: ir.Model, label: str) -> None:
    opset = model.opset_imports.get("", OLDEST_OPSET)
    if model.ir_version > onnx.IR_VERSION or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise UserError(
            f"{label} has IR version {model.ir_version} and opset {opset}. The toolchain reads IR versions up to "
            f"{onnx.IR_VERSION} and opsets {OLDEST_OPSET} to {NEWEST_OPSET}. Export it at opset 17."
        )
    nodes = [*model.graph.all_nodes(), *(node for function in model.functions.values() for node in function)]
    if quantized := next((node for node in nodes if node.op_type.startswith(_QUANTIZED)), None):
        raise UserError(
            f"{label} is already quantized, and holds {quantized.op_type}. Only QDQ models can be a source. {ADVICE}"
        )
    if blocked := next((node for node in nodes if node.domain == "com.microsoft.nchwc"), None):
        raise UserError(
            f"{label} is laid out for one kind of CPU: it holds {blocked.domain}::{blocked.op_type} "
            f"(node {blocked.name!r}). {_USE_THE_ORIGINAL}"
        )
    custom = [n for n in nodes if n.domain not in _RUNTIME_DOMAINS and n.op_identifier() not in model.functions]
    if custom:
        found = listing(f"{node.domain}::{node.op_type} (node {node.name!r})" for node in custom)
        raise UserError(
            f"{label} uses operators that ONNX Runtime lacks: {found}. It cannot be run, so it cannot be checked. "
            "Export it with standard operators, or without that part."
        )


def check_no_hidden_layers(model: ir.Model, label: str) -> None:
    """A layer inside a fused operator would stay in float, and be missing from every count of the arithmetic."""
    fused = [
        f"{node.domain}::{node.op_type} (node {node.name!r})"
        for node in model.graph.all_nodes()
        if node.domain == "com.microsoft" and any(word in node.op_type for word in _LAYER_WORDS)
    ]
    if fused:
        raise UserError(
            f"{label} holds layers in fused operators that edgekiln cannot take apart: {listing(fused)}. "
            f"{_USE_THE_ORIGINAL}"
        )
