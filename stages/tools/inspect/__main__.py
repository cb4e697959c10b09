from collections import Counter
from pathlib import Path
from typing import Any

import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import target_module, target_names
from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.settings import KeyProblem
from stages.lib.declare.target import Cut
from stages.lib.graph import io
from stages.lib.graph.cut import Parts, split
from stages.lib.graph.nodes import shape_of
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.runtime import RuntimeRefusal
from stages.lib.samples.picking import find_samples
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.prepare.canonical import prepare
from stages.prepare.settings import PrepareSettings
from stages.tools.inspect.guessing import Given, Guess, find_meaning
from stages.tools.inspect.scaling import UNIT


def main(job: Job) -> None:
    """A model that cannot be built from still gets its facts, with the reason as `problem`."""
    path = Path(job.settings["onnx"])
    model, guess = io.load(path), Guess(preprocess=_stated(job.settings.get("preprocess") or {}))
    found, metadata = _facts(model, path), dict(model.metadata_props)
    images = Path(job.settings["images"]) if job.settings.get("images") else None
    try:
        guess.feed(model.graph, job.settings.get("size"), images)
        settings = PrepareSettings.for_model(Preprocess(**guess.preprocess), guess.inputs, list(guess.subfolders))
        prepared = prepare(model, settings, path.name)
        parts = split(prepared, Cut(inputs="auto", outputs="auto"))
        found |= _proposal(prepared, parts, guess) | {"problem": None}
    except UserError as error:
        problem = str(error)
        if isinstance(error, RuntimeRefusal) and "preprocess.size" in guess.notes:
            problem += f". The size {guess.preprocess['size']} was a guess: give yours with `--size HEIGHT WIDTH`."
        found |= {"image": None, "cut": None, "problem": problem} | _preflights(None, guess, None)
    else:
        folder = job.settings.get("calibration")
        count = len(find_samples(Path(folder), "--images")) // max(len(guess.subfolders), 1) if folder else None
        found |= _preflights(parts.body, guess, count)
        found |= find_meaning(guess, prepared, metadata, Given(images, job.settings.get("labels"), job.work))
    write_json(job.out_file("inspect.json"), found | {"guess": vars(guess) | {"unconfirmed": guess.unconfirmed}})


def _stated(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys of `preprocess` that options give. `mean` and `std` go together, each with its default."""
    try:
        Preprocess(**keys).validate()
    except KeyProblem as problem:
        raise UserError(f"--{problem.key[0]}: {problem}") from None
    return UNIT | keys if keys.keys() & UNIT.keys() else keys


def _facts(model: ir.Model, path: Path) -> dict[str, Any]:
    ops = Counter(node.op_type for node in model.graph.all_nodes())
    return {
        "inputs": [_declared(value) for value in model.graph.inputs if not value.is_initializer()],
        "outputs": [_declared(value) for value in model.graph.outputs],
        "opset": model.opset_imports.get(""),
        "ir_version": model.ir_version,
        "size_bytes": io.size_bytes(path),
        "nodes": ops.total(),
        "ops": dict(sorted(ops.items(), key=lambda item: (-item[1], item[0]))),
    }


def _declared(value: ir.Value) -> dict[str, Any]:
    sides = [side if isinstance(side, int) else side.value for side in value.shape or ()]
    dtype = value.dtype.numpy().name if value.dtype else "unknown"
    return {"name": value.name, "dtype": dtype, "shape": None if value.shape is None else sides}


def _proposal(prepared: Prepared, parts: Parts, guess: Guess) -> dict[str, Any]:
    cut = parts.describe()
    cut["output_shapes"] = [shape_of(value) for value in parts.body.graph.outputs]
    guess.cut = {"outputs": "auto"} if cut["tail_nodes"] else None
    return {
        "image": prepared.interface["image"],
        "cut": cut if cut["head_nodes"] or cut["tail_nodes"] else None,
    }


def _preflights(body: ir.Model | None, guess: Guess, images: int | None) -> dict[str, Any]:
    """What stands in the way of each target that has a `preflight` module, under the name of its section."""
    found: dict[str, Any] = {"preflights": {}}
    for section in target_names():
        if module := target_module(section, "preflight"):
            errors, warnings = module.findings(body, "preprocess.size" in guess.notes, images) if body else ([], [])
            found["preflights"][section] = target_module(section, "declaration").TARGET.title
            found[section] = {"errors": errors, "warnings": warnings}
    return found
