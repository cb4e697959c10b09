"""`litert`, first step: cuts, quantizes and converts the graph, and hands the programs to the litert toolchain."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir

from stages.lib.convert.conversion import Conversion
from stages.lib.convert.proof import Form, Proof
from stages.lib.convert.reference import prove_graph, runner
from stages.lib.convert.unsupported import Problems, unsupported
from stages.lib.declare.errors import UserError
from stages.lib.graph.boundary import network_nodes
from stages.lib.graph.builder import Editor, Watch, origin_of
from stages.lib.graph.calibrator import Statistics
from stages.lib.graph.nodes import float_inputs, is_activation, kind, name_of
from stages.lib.graph.session import RuntimeRefusal
from stages.lib.int8.calibration import Calibration
from stages.lib.int8.parameters import QuantParams
from stages.lib.int8.quantize import Quantized
from stages.lib.int8.ranges import choose_range, range_of
from stages.lib.int8.recipe import Backend
from stages.lib.rewrite.passes import run_passes
from stages.lib.step.job import Job
from stages.targets.litert.backend import INTEGER_ONLY, XNNPACK
from stages.targets.litert.finish import FINISHING, fuse_activations, halve_weights
from stages.targets.litert.for_apps import meaning, wrapping
from stages.targets.litert.lowering import lower
from stages.targets.litert.micro import FOR_MICRO, LACKING, look_up_gelus
from stages.targets.litert.program import FLOAT, PROGRAMS, Program, Tensor
from stages.targets.litert.quantizing import ON_THE_INPUTS_SCALE, Choices, has_integer_form
from stages.targets.litert.rules import PASSES
from stages.targets.litert.settings import LitertSettings
from stages.targets.litert.simulation import simulation
from stages.targets.litert.xnnpack import QUICKENING

# A decoder's Concat is refused if one of its inputs would keep fewer of the 256 levels than this.
FEWEST_LEVELS = 8
_REFUSAL = "`integer_only` and `npu` allow only the integer operators of TFLite Micro, which these nodes are not:"


def main(job: Job) -> None:
    settings = LitertSettings.of(job)
    conversion, explanation = Conversion(job, settings), None
    layouts = {image["name"]: image["layout"] for image in conversion.prepared.interface["images"]}
    converter = Converter(conversion.prepared.model.graph, layouts, conversion.proof)
    plain = converter.to_float(conversion.parts.body)
    programs: dict[Form, Program] = {"float": plain, "artifact": plain}
    if settings.precision == "fp16":
        programs["artifact"] = plain.after(halve_weights)
    elif settings.precision == "int8":
        programs["artifact"], programs["rewritten"], explanation = to_int8(
            plain, converter, conversion.quantize, conversion.calibration, settings.is_integer_only, bool(settings.npu)
        )
    around = wrapping(job, conversion, plain, Converter(converter.whole, {}).to_float)
    # A microcontroller cannot read the archive of names, which would only take up its flash.
    meant = meaning(job, conversion, plain, with_names=not settings.is_for_micro)
    conversion.hand_over(explanation)
    with (job.work / PROGRAMS).open("wb") as file:
        pickle.dump((programs, around, meant), file)


@dataclass(frozen=True)
class Converter:
    whole: ir.Graph
    """The model before any cut, in which advice names a cut."""
    image_layouts: Mapping[str, str]
    """The layout of each image input, by name."""
    proof: Proof | None = None

    def lowered(self, model: ir.Model, like: Program | None = None) -> tuple[ir.Model, Program]:
        """The rewritten graph, and its float program, before activations are fused."""

        def rewrite(watch: Watch | None = None) -> ir.Model:
            return run_passes(Editor(model.clone(), watch=watch), PASSES).model

        result, names = rewrite(), [name_of(value) for value in model.graph.outputs]
        refusal = partial(self.refusal, "these nodes cannot be converted for LiteRT:")
        program = lower(result.graph, names, self.image_layouts, refusal, like)
        if self.proof:
            try:
                prove_graph(self.proof, "the graph that was rewritten for LiteRT", result, rewrite)
            except RuntimeRefusal:
                # ONNX Runtime lacks some operators for some types. LiteRT itself runs the result in the next step.
                program.made_by = "decompose or lower"
        return result, program

    def to_float(self, model: ir.Model) -> Program:
        return self.lowered(model)[1].after(*FINISHING)

    def refusal(self, heading: str, problems: Problems) -> UserError:
        return unsupported(heading, problems, self.whole, "the .tflite")


def to_int8(
    plain: Program,
    converter: Converter,
    run_recipe: Callable[[Backend], Quantized],
    calibration: Calibration,
    integer_only: bool,
    for_npu: bool = False,
) -> tuple[Program, Program, dict[str, Any]]:
    """From the body's float program to the int8 one, the same operators in float, and the content of layers.json."""
    if integer_only:
        _refuse_float_operators(plain, converter)
    result = run_recipe(INTEGER_ONLY if integer_only else XNNPACK)
    model, program = converter.lowered(result.float_model, like=plain)
    plan = result.draft.plan(result.floats)
    choices = Choices(
        {name_of(node) for node in plan.integer},
        {name_of(node): rounded for node, rounded in plan.weights.items()},
        {name_of(value): params for value, params in plan.params_of.items()},
        integer_only,
    )
    explanation = result.explanation
    if integer_only:
        _refuse_float_operators(program, converter)
        _refuse_mixed_ranges(model, converter, calibration)
        rows = [row | {"precision": "int8", "reason": None} for row in explanation["layers"]]
        explanation = explanation | {"integer_share": 1.0, "layers": rows, "other_float_nodes": {}}
    choices = replace(choices, params_of={**choices.params_of, **_missing_params(model, program, choices, calibration)})
    if integer_only and (proof := converter.proof):
        rounded = simulation(model, fuse_activations(program), choices)
        proof.simulated = [*map(dict, map(runner(rounded, [*proof.expected[0]]), proof.inputs))]

    def halve_float_layers(program: Program) -> Program:
        return halve_weights(program, result.draft.halved(result.floats))

    last = (*FOR_MICRO, *(() if for_npu else (look_up_gelus,))) if integer_only else (halve_float_layers, *QUICKENING)
    passes = (choices.quantize, *FINISHING, *last)
    return program.after(*passes), program.after(*FINISHING), explanation


def _missing_params(
    model: ir.Model, program: Program, choices: Choices, calibration: Calibration
) -> dict[str, QuantParams]:
    """For the tensors that the recipe has no range for: those that a rule made, and those that it leaves in float."""
    wanted: list[Tensor] = [port.tensor for port in program.inputs if choices.integer_only]
    computed: set[Tensor] = set()
    for operator in filter(choices.is_integer, program.operators):
        wanted += [tensor for tensor in operator.inputs if tensor not in computed]
        wanted += [] if operator.code in ON_THE_INPUTS_SCALE else operator.outputs
        computed.update(operator.outputs)
    wanted += [port.tensor for port in program.outputs if choices.integer_only and port.tensor not in computed]

    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    names = [
        next(name for name in tensor.onnx_names if is_activation(values.get(name)))
        for tensor in wanted
        if tensor.dtype == FLOAT
        and tensor.data is None
        and not any(name in choices.params_of for name in tensor.onnx_names)
    ]
    statistics = calibration.measure(model, dict.fromkeys(names)) if names else Statistics()
    # An output's largest values are the ones that are looked for, so none is clipped.
    results = {name for port in program.outputs for name in port.tensor.onnx_names}
    return {
        name: QuantParams.over(*range_of(values[name], statistics[name], "minmax" if name in results else "auto"))
        for name in names
    }


def _refuse_float_operators(program: Program, converter: Converter) -> None:
    problems = {
        operator.node: (operator.code, f"LiteRT's {operator.code} has no int8 form here")
        for operator in program.operators
        if any(tensor.dtype == FLOAT for tensor in (*operator.inputs, *operator.outputs))
        and not has_integer_form(operator)
    }
    lacking = (operator for operator in program.operators if operator.code in LACKING)
    if problems := {each.node: (each.code, f"TFLite Micro has no {each.code}") for each in lacking} | problems:
        raise converter.refusal(_REFUSAL, problems)


def _refuse_mixed_ranges(model: ir.Model, converter: Converter, calibration: Calibration) -> None:
    """A decoder joins boxes in pixels with scores below 1, and on one scale the scores all round to 0."""
    network = {name_of(node) for node in network_nodes(converter.whole)}
    decoder = {name_of(node) for node in converter.whole} - network
    joins = [node for node in model.graph if kind(node) == "Concat" and origin_of(node) in decoder]
    statistics = calibration.measure(model, (name_of(value) for node in joins for value in float_inputs(node)))
    problems = {}
    for node in joins:
        params_of = [
            QuantParams.over(*choose_range("minmax", statistics[name_of(value)])) for value in float_inputs(node)
        ]
        scales = [params.scale for params in params_of]
        if scales and min(scales) / max(scales) < FEWEST_LEVELS / 256:
            problems[origin_of(node)] = "Concat", "its inputs' ranges are too far apart to share one 8-bit scale"
    if problems:
        raise converter.refusal(_REFUSAL, problems)
