"""`litert`, second step: writes each program as a .tflite file, proves it in LiteRT, and runs Vela."""

import pickle
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from flatbuffers import flexbuffers

from stages.lib.convert.proof import Form, IsRight, Proof, save_and_prove
from stages.lib.declare.errors import UserError, listing
from stages.lib.step.console import say, warn
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.lib.step.provenance import write_provenance
from stages.targets.litert.metadata import Meaning, describe
from stages.targets.litert.ports import MODEL
from stages.targets.litert.predictor import LitertPredictor
from stages.targets.litert.program import DETECTION_OPERATOR, PROGRAMS, Operator, Port, Program, Tensor
from stages.targets.litert.runs import NODES
from stages.targets.litert.settings import LitertSettings
from stages.targets.litert.vela import compile_for_npu
from stages.targets.litert.versions import oldest_runtime, version
from stages.targets.litert.wrapping import Wrapping

SCHEMA_VERSION = 3
SIGNATURE = "serving_default"
# LiteRT for Microcontrollers and Ethos-U read weights in place.
ALIGNMENT = 16
LARGEST_WEIGHTS = 2_000_000_000

# The options' table, where its name is not the operator's in camel case.
_TABLES = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
}
_ENUMS = {
    "padding": schema.Padding,
    "fusedActivationFunction": schema.ActivationFunctionType,
    "mode": schema.MirrorPadMode,
    "outputType": schema.TensorType,
}


class WithoutXnnpack(LitertPredictor):
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def main(job: Job) -> None:
    settings, folder = LitertSettings.of(job), job.out_folder(job.artifact_folder)
    with (job.work / PROGRAMS).open("rb") as file:
        handed: tuple[dict[Form, Program], Wrapping, Meaning] = pickle.load(file)
    (programs, wrapping, meaning), record = handed, read_json(job.work / "wrapping.json")

    def save_form(form: Form, folder: Path, decodes: bool) -> LitertPredictor:
        program = wrapping.around(programs[form], decodes)
        known = {key: value for key, value in record.items() if decodes or key != "decodes"}
        return save(program, folder, meaning=meaning, **known)

    try:
        predictor = save_and_prove(
            job,
            settings,
            Proof.load(job.work),
            save_form,
            lambda form, is_right: blame(programs[form], wrapping, is_right),
        )
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise UserError(f"LiteRT cannot run the converted model: {reason} Cut before that operator.") from None
    artifact, left = wrapping.around(programs["artifact"], bool(settings.nms)), predictor.outside_xnnpack()
    kinds, total = listing(f"{code} ({count})" for code, count in left.most_common()), len(artifact.operators)
    rest = f" LiteRT's own kernels run {kinds}." if left else ""
    say(f"{job.name}: XNNPACK takes {total - left.total()} of {total} operators.{rest}")
    say(f"{job.name}: its operators need TensorFlow Lite {(oldest := oldest_runtime(artifact))} or later")

    write_json(job.work / NODES, nodes := nodes_by_tensor(artifact))
    npu = compile_for_npu(job, settings, folder, nodes) if settings.npu else None
    more = {"cut": _cut_record(job), "npu": npu, "min_runtime_version": oldest, **predictor.provenance}
    write_provenance(job, folder, calibrated=settings.precision == "int8", **more)


def _cut_record(job: Job) -> dict[str, Any] | None:
    cut = read_json(job.work / "cut.json")
    if not (ends := [f"{end}.onnx" for end in ("head", "tail") if cut and cut[f"{end}_nodes"]]):
        return cut
    message = (
        f"{MODEL} is only the body. An application must also do the work of {' and '.join(ends)}, in its own code or "
        "with ONNX Runtime. For one file that gives a detector's boxes, use `nms` in place of `cut`."
    )
    warn(f"{job.name}: {message}")
    return cut | {"metrics": {"cut_warning": message}}


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(ALIGNMENT, len(self.data))
        return super().Pack(builder)


def save(
    program: Program,
    folder: Path,
    load: type[LitertPredictor] = LitertPredictor,
    meaning: Meaning | None = None,
    **provenance: Any,
) -> LitertPredictor:
    metadata, archive = describe(program, meaning or Meaning())
    (folder / MODEL).write_bytes(serialize(program, metadata) + archive)
    return load(folder, {"tensors": program.describe(), **provenance})


def blame(program: Program, wrapping: Wrapping, is_right: IsRight) -> str:
    """Saves and runs what each pass gave. Those over the ONNX graph were proven in the first step."""

    def is_sound(each: Program, load: type[LitertPredictor] = LitertPredictor) -> bool:
        with tempfile.TemporaryDirectory() as folder, suppress(RuntimeError, UserError):
            return is_right(save(wrapping.around(each, False), Path(folder), load).predict)
        return False

    if is_sound(program, WithoutXnnpack):
        return "Every pass is sound: LiteRT's own kernels run the file correctly, and XNNPACK does not."
    while program.before is not None and not is_sound(program.before):
        program = program.before
    return (
        f"The outputs first differ after the pass {program.made_by}. "
        "The fault is there, or in how the writer or LiteRT handles the operators that it gives."
    )


def serialize(program: Program, metadata: bytes) -> bytes:
    names = _names(program)
    index = {tensor: position for position, tensor in enumerate(names)}
    buffers: dict[bytes, int] = {}
    tensors = [_tensor(tensor, name, buffers) for tensor, name in names.items()]
    size = sum(map(len, buffers))
    if size > LARGEST_WEIGHTS:
        raise UserError(f"the weights take {size / 1e9:.1f} GB, and a .tflite holds 2 GB. Use `precision: int8`.")
    codes: dict[tuple[str, int], int] = {}
    operators = [_operator(operator, index, codes) for operator in program.operators]

    def listed(ports: list[Port]) -> list[Any]:
        return [schema.TensorMapT(name=port.name, tensorIndex=index[port.tensor]) for port in ports]

    inputs, outputs = listed(program.inputs), listed(program.outputs)
    graph = schema.SubGraphT(
        name="main",
        tensors=tensors,
        operators=operators,
        inputs=[each.tensorIndex for each in inputs],
        outputs=[each.tensorIndex for each in outputs],
    )
    # Runtimes read the version from a buffer of 16 bytes.
    records = {"min_runtime_version": oldest_runtime(program).encode().ljust(16, b"\0"), "TFLITE_METADATA": metadata}
    entries = [schema.MetadataT(name, buffers.setdefault(data, len(buffers) + 1)) for name, data in records.items()]
    model = schema.ModelT(
        metadata=entries,
        version=SCHEMA_VERSION,
        description="edgekiln",
        subgraphs=[graph],
        operatorCodes=[_operator_code(*code) for code in codes],
        buffers=[schema.BufferT(), *(_AlignedBuffer(data=np.frombuffer(data, np.uint8)) for data in buffers)],
        signatureDefs=[schema.SignatureDefT(inputs=inputs, outputs=outputs, signatureKey=SIGNATURE)],
    )
    builder = flatbuffers.Builder(min(size + (1 << 20), LARGEST_WEIGHTS))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def nodes_by_tensor(program: Program) -> dict[str, str]:
    """For each computed tensor's name in the file, the ONNX node that writes it."""
    names = _names(program)
    return {names[tensor]: operator.node for operator in program.operators for tensor in operator.outputs}


def _names(program: Program) -> dict[Tensor, str]:
    """Every tensor, in order. A computed one is named after its ONNX node."""
    names = {port.tensor: port.name for port in (*program.inputs, *program.outputs)}
    taken = set(names.values())
    for operator in program.operators:
        for tensor in (*operator.outputs, *operator.inputs):
            if tensor not in names:
                free = operator.node not in taken and tensor.data is None
                names[tensor] = operator.node if free else f"{operator.node};{len(names)}"
                taken.add(names[tensor])
    return names


def _tensor(tensor: Tensor, name: str, buffers: dict[bytes, int]) -> Any:
    kind = getattr(schema.TensorType, tensor.dtype.name.upper())
    result = schema.TensorT(name=name, shape=list(tensor.shape), type=kind, hasRank=True)
    if tensor.data is not None and tensor.data.size:
        result.buffer = buffers.setdefault(tensor.data.tobytes(), len(buffers) + 1)
    if (quantization := tensor.quantization) is not None:
        result.quantization = schema.QuantizationParametersT(
            scale=np.array(quantization.scales, np.float32),
            zeroPoint=np.full(len(quantization.scales), quantization.zero_point, np.int64),
            quantizedDimension=quantization.axis,
        )
    return result


def _operator(operator: Operator, index: dict[Tensor, int], codes: dict[tuple[str, int], int]) -> Any:
    result = schema.OperatorT(
        opcodeIndex=codes.setdefault((operator.code, version(operator)), len(codes)),
        inputs=[index[tensor] for tensor in operator.inputs],
        outputs=[index[tensor] for tensor in operator.outputs],
    )
    if operator.code == DETECTION_OPERATOR:
        result.customOptions = np.frombuffer(flexbuffers.Dumps(operator.options), np.uint8)
    elif operator.options:
        table = _TABLES.get(operator.code, operator.code.title().replace("_", "")) + "Options"
        fields = {key: getattr(_ENUMS[key], item) if key in _ENUMS else item for key, item in operator.options.items()}
        result.builtinOptionsType = getattr(schema.BuiltinOptions, table)
        result.builtinOptions = getattr(schema, f"{table}T")(**fields)
    return result


def _operator_code(name: str, number: int) -> Any:
    custom = name if name == DETECTION_OPERATOR else None
    code = getattr(schema.BuiltinOperator, "CUSTOM" if custom else name)
    short = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=short, version=number, customCode=custom)
