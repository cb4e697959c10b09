"""`runs_on: [micro]`: runs the saved file in TFLite Micro. With `npu`: runs the operators that Vela left to the CPU."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tflite_micro import runtime

from stages.lib.convert.proof import AS_SIMULATED, Proof
from stages.lib.declare.errors import UserError, listing
from stages.lib.step.console import say
from stages.lib.step.files import read_json
from stages.lib.step.isolated import Outcome, isolated
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays
from stages.targets.litert.parts import operator_name, part_of
from stages.targets.litert.ports import COMPILED, MODEL, file_inputs, results_of
from stages.targets.litert.runs import NODES, record_run, replaying
from stages.targets.litert.settings import LitertSettings

schema = runtime.schema_fb
NPU_OPERATOR = "ethos-u"
_CUT = "Nothing was built. Leave that out with a `cut`."


def main(job: Job) -> None:
    settings, folder = LitertSettings.of(job), job.out_folder(job.artifact_folder)
    model = runtime.convert_bytearray_to_object((folder / (COMPILED if settings.npu else MODEL)).read_bytes())
    operators = sorted({operator_name(schema, model, each) for each in model.subgraphs[0].operators})
    if settings.npu:
        _check_cpu_operators(job, model)
    metrics = {} if settings.npu else {"arena_bytes": _arena_of_sound_run(job)}
    record_run(folder, "micro", {"operators": operators, "metrics": metrics})


def _arena_of_sound_run(job: Job) -> int:
    folder, proof = job.out_folder(job.artifact_folder), Proof.load(job.work)
    content, provenance = (folder / MODEL).read_bytes(), read_json(folder / "provenance.json")
    outcome = isolated(run, content, provenance, proof.inputs)
    if outcome.result is None:
        _check_cpu_operators(job, runtime.convert_bytearray_to_object(content))
        raise UserError(f"TFLite Micro cannot run {MODEL}: {_reason(outcome)} {_CUT}")
    advice = "A `cut` before the operator at fault gets past it."
    proof.require(f"{MODEL} in TFLite Micro", replaying(outcome.result), AS_SIMULATED, advice)
    arena = int(re.findall(r"Arena allocation total (\d+)", outcome.log)[-1])
    say(f"{job.name}: TFLite Micro runs it in an arena of {arena:,} bytes, with its reference kernels on x86-64")
    return arena


def run(content: bytes, provenance: Mapping[str, Any], samples: Sequence[Arrays]) -> list[Arrays]:
    interpreter, results = _loaded(content), []
    for sample in samples:
        for index, array in enumerate(file_inputs(sample, provenance)):
            interpreter.set_input(array, index)
        interpreter.invoke()
        outputs = (np.array(interpreter.get_output(index)) for index in range(len(provenance["tensors"]["outputs"])))
        results.append(results_of(outputs, provenance))
    interpreter.print_allocations()
    return results


def _loaded(content: bytes) -> Any:
    tensors = runtime.convert_bytearray_to_object(content).subgraphs[0].tensors
    # No plan needs more than a kernel's scratch beside the largest tensors, and a record for each tensor.
    largest = sorted(math.prod(() if each.shape is None else each.shape.tolist()) for each in tensors)[-32:]
    return runtime.Interpreter.from_bytes(content, arena_size=8 * sum(largest) + len(content) + 4096 * len(tensors))


def _try_each(parts: Sequence[bytes]) -> bool:
    for index, content in enumerate(parts):
        print(f"part {index}", flush=True)
        interpreter = _loaded(content)
        for place in range(len(runtime.convert_bytearray_to_object(content).subgraphs[0].inputs)):
            details = interpreter.get_input_details(place)
            interpreter.set_input(np.zeros(details["shape"], details["dtype"]), place)
        interpreter.invoke()
    return True


def _check_cpu_operators(job: Job, model: Any) -> None:
    """Each runs as a model of its own."""
    graph = model.subgraphs[0]
    operators = [each for each in graph.operators if operator_name(schema, model, each) != NPU_OPERATOR]
    if not operators or (outcome := isolated(_try_each, [part_of(schema, model, [each]) for each in operators])).result:
        return
    culprit = operators[int(re.findall(r"^part (\d+)$", outcome.log, re.MULTILINE)[-1])]
    tensor = graph.tensors[culprit.outputs[0]].name.decode()
    node, why = read_json(job.work / NODES).get(tensor, tensor), _reason(outcome)
    raise UserError(f"TFLite Micro cannot run the {operator_name(schema, model, culprit)} of {node!r}: {why} {_CUT}")


def _reason(outcome: Outcome[Any]) -> str:
    """Micro's own lines come before Python's traceback."""
    lines = re.split(r"^part \d+$", outcome.log, flags=re.MULTILINE)[-1].partition("Traceback")[0].splitlines()
    said = [re.sub(r"^\S+\.(cc|h):\d+ ", "", line.strip()).rstrip(".") for line in lines if line.strip()]
    return f"{listing(said, 2, '; ') or 'it stops with no message'}."
