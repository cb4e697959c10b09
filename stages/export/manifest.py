"""The entries of manifest.json that say how to feed the model, run its parts and read its outputs.

manifest.schema.json describes each.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from stages.lib.declare.deployment import Deployment, Port
from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.stage import METRICS, PRIVATE
from stages.lib.graph.session import Chain
from stages.lib.samples.functions import load_function
from stages.lib.samples.preprocessing import image_inputs
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays, Decoded

ONNX_RUNTIME: dict[str, Any] = {
    "name": "ONNX Runtime",
    "packages": ["onnxruntime"],
    "system_packages": False,
    "min_runtime_version": None,
    "notes": [],
}


def processing_entries(job: Job) -> dict[str, Any]:
    """All that `Processing` reads."""
    interface, holdout = read_json(job.graph_folder / "interface.json"), read_json(job.plan_folder / "holdout.json")
    source = read_json(job.graph_folder / "source.json")
    return {
        "source": {"path": source["path"], "sha256": source["sha256"], **interface},
        "preprocess": {"settings": job.preprocess.to_json()},
        "decoding": {"settings": job.task.shipped(read_json(Path(METRICS.format(name=job.name))))},
        "classes": job.task.names_or((holdout.get("labels") or {}).get("names")),
        "functions": exported_functions(job),
    }


def exported_functions(job: Job) -> dict[str, Any]:
    """The manifest's `functions`."""
    used = {spec.rpartition(":")[0] for spec in (job.preprocess.function, job.task.function) if spec}
    planned, private = read_json(job.plan_folder / "holdout.json")["functions"], _private(job)
    return {
        file: entry | {"external": [each for each in entry["external"] if each["path"] not in private]}
        for file, entry in planned.items()
        if file in used
    }


def load_exported(job: Job, spec: str) -> Callable[..., Any]:
    """It is stopped if it reads a file that the export leaves out, since it would then fail on a device."""
    refusals = {
        path: f"which is {nature}. Samples and labels are never exported, so put what the function needs in a file "
        "of its own."
        for path, nature in _private(job).items()
    }
    return load_function(spec, exported_functions(job), refusals=refusals)


def _private(job: Job) -> dict[str, str]:
    return read_json(Path(PRIVATE.format(model=job.model)))


def describe_parts(
    folder: Path,
    interface: Mapping[str, Any],
    preprocess: Preprocess,
    deployment: Deployment,
    body_files: list[str],
    feeds: Arrays,
    body_outputs: Arrays,
) -> list[dict[str, Any]]:
    """Shapes and types are those of a real run, but for the sides that the source leaves to the data."""
    chain, cut = Chain.load(folder), deployment.provenance.get("cut") or {}
    inputs = chain.before(feeds)
    tensors = inputs | chain.after(feeds, body_outputs) | body_outputs
    declared = {each["name"]: each["shape"] for each in interface["outputs"] if each["shape"] is not None}
    images = image_inputs(interface, preprocess)

    def ports(names: Iterable[str]) -> list[Port]:
        return [
            Port(
                name=name,
                tensor=name,
                dtype=tensors[name].dtype.name,
                shape=declared.get(name, list(tensors[name].shape)),
                layout=images[name].layout if name in images else None,
                color=images[name].color if name in images else None,
            )
            for name in names
        ]

    def part(role: str, files: list[str], ins: list[Port], outs: list[Port], needed: bool) -> dict[str, Any]:
        sides = {"inputs": [port.to_json() for port in ins], "outputs": [port.to_json() for port in outs]}
        return {"role": role, "files": files, "needed": needed, **sides}

    body_inputs = deployment.inputs(ports(cut.get("inputs") or (chain.head.outputs if chain.head else feeds)))
    parts = [part("body", body_files, body_inputs, deployment.outputs(ports(body_outputs)), True)]
    for place, role, session in ((0, "head", chain.head), (2, "tail", chain.tail)):
        if session and not (role == "tail" and isinstance(body_outputs, Decoded)):
            needed = bool(cut.get(f"{role}_nodes", 1))
            parts.insert(place, part(role, [f"{role}.onnx"], ports(session.inputs), ports(session.outputs), needed))
    return parts
